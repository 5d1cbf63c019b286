//! A mixture of experts: a router sends each token through a few of many MLPs.
//!
//! Under tensor parallelism each rank has a share of every expert's columns, as it has of a dense MLP's. Under
//! expert parallelism it has [only some of the experts](parallel).

mod clamped_gate;
mod dispatch;
mod mixture;
mod mlps;
mod output_bias;
mod parallel;
mod router;

use std::sync::Arc;

pub use self::clamped_gate::ClampedGate;
use self::mixture::Mixture;
pub use self::mlps::ExpertActivation;
use self::router::Router;
pub use self::router::SigmoidRouter;
use crate::graph::{Graph, ParameterId, Value};
use crate::parameter::{CHOICE_BIAS_NAME, Initial, Parameter, ParameterRole};
use crate::routing::ExpertCounts;
use crate::stack::{Stack, StackMember, StackPart};

const GATE_UP: &str = "gate_up_proj";
const UP: &str = "up_proj";
const DOWN: &str = "down_proj";
const GATE_AND_UP: [&str; 2] = ["gate_proj", UP];

/// The settings of a mixture of experts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Experts {
    /// How many there are, and how many each token goes through.
    pub counts: ExpertCounts,
    /// The width within each expert.
    pub intermediate_size: i64,
    /// What lies between an expert's two projections.
    pub activation: ExpertActivation,
    /// Whether the scores of a token's experts are divided by their sum, to give their weights.
    pub renormalises: bool,
    /// The router's settings if it scores each expert by a sigmoid. Otherwise it takes a softmax over all.
    pub sigmoid: Option<SigmoidRouter>,
    /// The module of the router's weight.
    pub router_module: &'static str,
    /// How a checkpoint stores the experts.
    pub storage: ExpertStorage,
    /// Whether a softmax router has a bias, and the experts have `gate_up_proj_bias` and `down_proj_bias`.
    pub has_biases: bool,
}

/// How a checkpoint stores a layer's experts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum ExpertStorage {
    /// As the modules `experts.N.gate_proj`, `experts.N.up_proj` and `experts.N.down_proj`. A checkpoint that stacks them
    /// as `experts.gate_up_proj` and `experts.down_proj` is read too.
    Separate,
    /// As two tensors for all experts, under these names.
    Stacked {
        /// [experts, gates and then ups, hidden size]
        gate_up: &'static str,
        /// [experts, hidden size, intermediate size]
        down: &'static str,
    },
    /// As `experts.gate_up_proj` and `experts.down_proj`, each [experts, inputs, outputs].
    Transposed,
}

impl Experts {
    /// Separate experts whose weights are renormalised, with a softmax router in the module `gate`.
    pub fn new(counts: ExpertCounts, intermediate_size: i64, activation: impl Into<ExpertActivation>) -> Self {
        Self {
            counts,
            intermediate_size,
            activation: activation.into(),
            renormalises: true,
            sigmoid: None,
            router_module: "gate",
            storage: ExpertStorage::Separate,
            has_biases: false,
        }
    }
}

impl Graph {
    /// Routes each token of `input` to some of the `experts` within `module`, and sums their weighted outputs.
    pub fn experts(&mut self, module: &str, input: Value, experts: Experts) -> Value {
        let shape = self.shape(input);
        self.require(!shape.is_split, || format!("`{module}` cannot route a value that ranks split"));
        let Experts { counts, intermediate_size, activation, renormalises, sigmoid, has_biases, .. } = experts;
        self.require(!has_biases || sigmoid.is_none(), || {
            format!("`{module}` cannot have biases and a sigmoid router")
        });
        self.split_evenly(intermediate_size, "columns of an expert");

        let router_name = format!("{module}.{}.weight", experts.router_module);
        let router = self.parameter(Parameter::new(router_name, [counts.total, shape.width], ParameterRole::Router));
        let is_gated = !matches!(activation, ExpertActivation::SquaredRelu);
        let is_transposed = matches!(experts.storage, ExpertStorage::Transposed);
        let up_sections: &[&str] = if is_gated { &GATE_AND_UP } else { &[UP] };
        let sections = match activation {
            // Its gates and ups alternate, so any even share of them all has whole pairs.
            ExpertActivation::Clamped(_) => vec![2 * intermediate_size],
            _ => vec![intermediate_size; up_sections.len()],
        };
        let is_storable = sections.len() == up_sections.len() || !matches!(experts.storage, ExpertStorage::Separate);
        self.require(is_storable, || format!("`{module}` cannot store alternating gates and ups apart"));
        let gate_up = Arc::new(Stack {
            name: if is_gated { GATE_UP } else { UP },
            num_experts: counts.total,
            sections,
            inputs: shape.width,
            splits_outputs: true,
            is_transposed,
            aliases: up_sections,
            wrapped_by: Some(DOWN),
        });
        let down = Arc::new(Stack {
            name: DOWN,
            num_experts: counts.total,
            sections: vec![shape.width],
            inputs: intermediate_size,
            splits_outputs: false,
            is_transposed,
            aliases: &[],
            wrapped_by: None,
        });
        let [up_members, down_members] = match experts.storage {
            ExpertStorage::Separate => [matrices(module, up_sections, &gate_up), matrices(module, &[DOWN], &down)],
            ExpertStorage::Stacked { gate_up: gate_up_name, down: down_name } => {
                [vec![one_tensor(module, gate_up_name, &gate_up)], vec![one_tensor(module, down_name, &down)]]
            }
            ExpertStorage::Transposed => {
                [&gate_up, &down].map(|stack| vec![one_tensor(module, &format!("experts.{}", stack.name), stack)])
            }
        };
        let mut parameters =
            vec![router, self.stack(module, gate_up.name, up_members), self.stack(module, down.name, down_members)];
        if sigmoid.is_some() {
            let name = format!("{module}.{}.{CHOICE_BIAS_NAME}", experts.router_module);
            parameters.push(self.parameter(Parameter::new(name, [counts.total], ParameterRole::ChoiceBias)));
        }
        if has_biases {
            let all = biases(module, experts.router_module, [&gate_up, &down]);
            parameters.extend(all.map(|bias| self.parameter(bias)));
        }
        let router = Router { counts, renormalises, sigmoid };
        let mixture = Mixture { router, intermediate_size, activation, is_transposed, has_biases };
        self.apply(mixture, &[input], &parameters)
    }

    /// Adds the `members` of the stack that transformers, and so PEFT, calls `name`.
    fn stack(&mut self, module: &str, name: &str, members: Vec<Parameter>) -> ParameterId {
        let adaptable_module = self.adapter_name(&format!("{module}.experts.{name}"));
        let adaptable =
            |member| Parameter { adaptable_module: adaptable_module.clone(), is_quantisable: true, ..member };
        self.expert_shard(members.into_iter().map(adaptable))
    }
}

/// The parameter that holds all of `stack`.
fn one_tensor(module: &str, name: &str, stack: &Arc<Stack>) -> Parameter {
    let [output_axis, input_axis] = if stack.is_transposed { [2, 1] } else { [1, 2] };
    let mut shape = [stack.num_experts; 3];
    shape[output_axis] = stack.outputs();
    shape[input_axis] = stack.inputs;
    let mut whole = Parameter::new(format!("{module}.{name}"), shape, ParameterRole::Expert);
    whole.stack_member = Some(StackMember { stack: stack.clone(), part: None });
    if stack.splits_outputs {
        whole.split_in_sections(output_axis, stack.sections.clone())
    } else {
        whole.split_along(input_axis)
    }
}

/// Those of the router and of both stacks. They are small, so they lie with the rest of the layer.
fn biases(module: &str, router_module: &str, [up, down]: [&Stack; 2]) -> [Parameter; 3] {
    let of_router = Parameter::new(format!("{module}.{router_module}.bias"), [up.num_experts], ParameterRole::Router);
    let of_stack = |stack: &Stack| {
        let name = format!("{module}.experts.{}_bias", stack.name);
        Parameter::new(name, [stack.num_experts, stack.outputs()], ParameterRole::Bias)
    };
    [
        of_router.starting_as(Initial::Constant(0.0)),
        of_stack(up).split_in_sections(1, up.sections.clone()),
        of_stack(down),
    ]
}

/// A parameter for each section of each expert of `stack`, in the order in which they lie in it.
fn matrices(module: &str, section_names: &[&str], stack: &Arc<Stack>) -> Vec<Parameter> {
    let mut all = Vec::new();
    for expert in 0..stack.num_experts {
        for (section, (name, &outputs)) in section_names.iter().zip(&stack.sections).enumerate() {
            let name = format!("{module}.experts.{expert}.{name}.weight");
            let mut matrix = Parameter::new(name, [outputs, stack.inputs], ParameterRole::Expert);
            matrix.stack_member = Some(StackMember { stack: stack.clone(), part: Some(StackPart { expert, section }) });
            all.push(matrix.split_along(if stack.splits_outputs { 0 } else { 1 }));
        }
    }
    all
}

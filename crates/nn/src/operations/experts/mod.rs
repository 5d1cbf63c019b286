//! A mixture of experts: a router sends each token through a few of many gated MLPs.
//!
//! Under tensor parallelism each rank has a share of every expert's columns, as it has of a dense MLP's.

mod dispatch;
mod mixture;
mod router;

use std::sync::Arc;

use tidepool_torch::Activation;

use self::mixture::Mixture;
use self::router::Router;
use crate::graph::{Graph, ParameterId, Value};
use crate::parameter::{Parameter, ParameterRole};
use crate::routing::ExpertCounts;
use crate::stack::{Stack, StackMember, StackPart};

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";
const GATE_AND_UP: [&str; 2] = ["gate_proj", "up_proj"];

/// The settings of a mixture of experts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Experts {
    /// How many there are, and how many each token goes through.
    pub counts: ExpertCounts,
    /// The width of each expert's gate.
    pub intermediate_size: i64,
    /// What is applied to the gate.
    pub activation: Activation,
    /// Whether the weights of a token's experts sum to 1. Otherwise they are their shares of a softmax over all.
    pub renormalises: bool,
    /// The module of the router's weight.
    pub router_module: &'static str,
    /// How a checkpoint stores the experts.
    pub storage: ExpertStorage,
}

/// How a checkpoint stores a layer's experts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum ExpertStorage {
    /// As the modules `experts.N.gate_proj`, `experts.N.up_proj` and `experts.N.down_proj`.
    Separate,
    /// As two tensors for all experts, under these names.
    Stacked {
        /// [experts, gates and then ups, hidden size]
        gate_up: &'static str,
        /// [experts, hidden size, intermediate size]
        down: &'static str,
    },
}

impl Experts {
    /// Separate experts whose weights are renormalised, with a router in the module `gate`.
    pub fn new(counts: ExpertCounts, intermediate_size: i64, activation: Activation) -> Self {
        Self {
            counts,
            intermediate_size,
            activation,
            renormalises: true,
            router_module: "gate",
            storage: ExpertStorage::Separate,
        }
    }
}

impl Graph {
    /// Routes each token of `input` to some of the `experts` within `module`, and sums their weighted outputs.
    pub fn experts(&mut self, module: &str, input: Value, experts: Experts) -> Value {
        let shape = self.shape(input);
        self.require(!shape.is_split, || format!("`{module}` cannot route a value that ranks split"));
        let Experts { counts, intermediate_size, activation, renormalises, .. } = experts;
        self.split_evenly(intermediate_size, "columns of an expert");

        let router_name = format!("{module}.{}.weight", experts.router_module);
        let router = self.parameter(Parameter::new(router_name, [counts.total, shape.width], ParameterRole::Router));
        let gate_up = Arc::new(Stack {
            num_experts: counts.total,
            sections: vec![intermediate_size; 2],
            inputs: shape.width,
            splits_outputs: true,
            aliases: &GATE_AND_UP,
            wrapped_by: Some(DOWN),
        });
        let down = Arc::new(Stack {
            num_experts: counts.total,
            sections: vec![shape.width],
            inputs: intermediate_size,
            splits_outputs: false,
            aliases: &[],
            wrapped_by: None,
        });
        let [gate_up, down] = match experts.storage {
            ExpertStorage::Separate => [matrices(module, &GATE_AND_UP, &gate_up), matrices(module, &[DOWN], &down)],
            ExpertStorage::Stacked { gate_up: gate_up_name, down: down_name } => {
                [vec![one_tensor(module, gate_up_name, &gate_up)], vec![one_tensor(module, down_name, &down)]]
            }
        };
        let gate_up = self.stack(module, GATE_UP, gate_up);
        let down = self.stack(module, DOWN, down);
        let mixture = Mixture { router: Router { counts, renormalises }, intermediate_size, activation };
        self.apply(mixture, &[input], &[router, gate_up, down])
    }

    /// Adds the `members` of the stack that transformers, and so PEFT, calls `name`.
    fn stack(&mut self, module: &str, name: &str, members: Vec<Parameter>) -> ParameterId {
        let adaptable_module = self.adapter_name(&format!("{module}.experts.{name}"));
        let adaptable = |member| Parameter { adaptable_module: adaptable_module.clone(), ..member };
        self.joined_parameters(members.into_iter().map(adaptable))
    }
}

/// The parameter that holds all of `stack`.
fn one_tensor(module: &str, name: &str, stack: &Arc<Stack>) -> Parameter {
    let shape = [stack.num_experts, stack.outputs(), stack.inputs];
    let mut whole = Parameter::new(format!("{module}.{name}"), shape, ParameterRole::Expert);
    whole.stack_member = Some(StackMember { stack: stack.clone(), part: None });
    if stack.splits_outputs { whole.split_in_sections(1, stack.sections.clone()) } else { whole.split_along(2) }
}

/// A parameter for each section of each expert of `stack`, in the order in which they lie in it.
fn matrices(module: &str, section_names: &[&str], stack: &Arc<Stack>) -> Vec<Parameter> {
    let mut all = Vec::new();
    for expert in 0..stack.num_experts {
        for (section, name) in section_names.iter().enumerate() {
            let name = format!("{module}.experts.{expert}.{name}.weight");
            let mut matrix = Parameter::new(name, [stack.sections[section], stack.inputs], ParameterRole::Expert);
            matrix.stack_member = Some(StackMember { stack: stack.clone(), part: Some(StackPart { expert, section }) });
            all.push(matrix.split_along(if stack.splits_outputs { 0 } else { 1 }));
        }
    }
    all
}

//! Both passes through a mixture of experts.
//!
//! Shapes: N tokens, K experts for each token, H hidden size.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_kernels::Kernel;
use tidepool_torch::{WeightFormat, matmul};

use super::clamped_gate::ClampedGate;
use super::dispatch::Dispatch;
use super::mlps::{ExpertActivation, Mlps, StackGradient, Stacked};
use super::output_bias::OutputBias;
use super::parallel::Gathered;
use super::router::Router;
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Keeps, Operation, Precision, Shape};
use crate::routing::{ExpertCounts, ExpertLoader};
use crate::stack_adapter::StackAdapter;

/// The places of its parameters. After the stacks comes the bias of a sigmoid router, or else any other biases.
const ROUTER: usize = 0;
const STACKS: [usize; 2] = [1, 2];
const CHOICE_BIAS: usize = 3;
const ROUTER_BIAS: usize = 3;
const UP_BIAS: usize = 4;
const OUTPUT_BIAS: usize = 5;

const INDEX_BYTES: u64 = size_of::<i64>() as u64;

#[derive(Debug)]
pub(super) struct Mixture {
    pub router: Router,
    /// On all ranks together.
    pub intermediate_size: i64,
    pub activation: ExpertActivation,
    pub is_transposed: bool,
    pub has_biases: bool,
}

impl Operation for Mixture {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape::new(inputs[0].width, Precision::Summed)
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let routing = call.context.routing;
        let input = call.inputs[0].to_kind(call.compute.kind);
        let (chosen, weights) = if has_rows(&input) {
            let logits = self.logits(call, &input);
            let chosen = self.router.choose(&logits, call.parameters.get(CHOICE_BIAS), routing);
            let weights = self.router.weights(&logits, &chosen);
            (chosen, weights)
        } else {
            self.no_routes(&input)
        };

        if let Some(ExpertLoader(load)) = routing.loader {
            load(&chosen)?;
        }
        let own_adapters = self.own_adapters(call);
        let mlps = self.mlps(call, &own_adapters);
        let (mut output, projected) = if let Some(peers) = routing.peers {
            Gathered::new(peers, &self.own_experts(call), &input, &chosen, &weights)?.forward(&mlps)?
        } else {
            let dispatch = Dispatch::new(&chosen, self.router.counts.total, routing.is_decoding);
            let projected = mlps.project_up(dispatch.copy_to_rows(&input), &dispatch.groups);
            let rows = mlps.finish(&projected, &dispatch.pairs_to_rows(&weights), &dispatch.groups);
            (dispatch.sum_by_token(mlps.kernels, rows), projected)
        };
        if let Some(bias) = self.output_bias(call, &chosen, &weights) {
            output += bias.forward();
        }
        call.saved = vec![chosen, projected];
        call.compute.process_group.sum("add up the experts", output)
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let Compute { kernels, kind, .. } = *call.compute;
        let input = call.inputs[0].to_kind(kind);
        if !has_rows(&input) {
            let (chosen, weights) = self.no_routes(&input);
            return Ok(vec![self.through_experts(call, gradients, &input, &chosen, &weights)?.0]);
        }
        let chosen = &call.saved[0];
        let logits = self.logits(call, &input);
        let weights = self.router.weights(&logits, chosen);
        let (mut d_input, mut d_weights) = self.through_experts(call, gradients, &input, chosen, &weights)?;
        if let Some(bias) = self.output_bias(call, chosen, &weights) {
            d_weights += bias.backward(gradients.parameters[OUTPUT_BIAS].take(), &gradients.output);
        }

        let mut d_logits = self.router.backward(&logits, chosen, &weights, &d_weights);
        // The ranks that split the experts' columns sum their gradients, so only one of them adds this.
        if let Some(balance) = call.context.routing.balance.filter(|_| call.compute.process_group.index() == 0) {
            d_logits += self.router.balance_gradient(&logits, balance);
        }
        if self.has_biases
            && let Some(d_bias) = &mut gradients.parameters[ROUTER_BIAS]
        {
            *d_bias += d_logits.sum_dim_intlist(0, false, Kind::Float);
        }
        let d_logits = d_logits.to_kind(kind);
        if let Some(d_router) = &mut gradients.parameters[ROUTER] {
            kernels.add_product(d_router, &d_logits.tr(), &input);
        }
        d_input += matmul(&d_logits, &call.parameters[ROUTER]);
        Ok(vec![d_input])
    }

    fn keeps(&self) -> Keeps {
        Keeps { saved: 2, ..Keeps::INPUTS }
    }

    fn splits_within(&self) -> bool {
        true
    }

    fn expert_counts(&self) -> Option<ExpertCounts> {
        Some(self.router.counts)
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let num_experts = self.router.counts.total as u64;
        let per_token = self.router.counts.per_token as u64;
        let hidden = inputs[0].width as u64;
        let inner = self.intermediate_size as u64 / compute.process_group.size() as u64;
        let rank = compute.adapter_rank as u64;
        let element_bytes = compute.element_bytes();

        // The router's logits with their gradient's terms, the sorted indices, and rounded copies of a token's vectors.
        let routing_bytes = 9 * num_experts * F32_BYTES + 12 * per_token * INDEX_BYTES + 2 * hidden * F32_BYTES;
        // The gate may work in f32. An adapter's output, or a piece of a quantised product, is a second copy of a row.
        let is_clamped = matches!(self.activation, ExpertActivation::Clamped(_));
        let gate_bytes = if is_clamped { ClampedGate::TEMPORARIES } else { 2 } * inner * F32_BYTES;
        let has_copy = rank > 0 || compute.is_quantised;
        let adapter_bytes = if has_copy { (hidden.max(2 * inner) + 2 * rank) * element_bytes } else { 0 };
        // Under expert parallelism a row is widened to f32 before it is summed, and may be projected again.
        let row_bytes = hidden * (element_bytes + F32_BYTES);
        let forward_row = row_bytes + gate_bytes + adapter_bytes;
        let through_down = (hidden + 4 * inner) * element_bytes + gate_bytes;
        let through_gate_up = row_bytes + 2 * inner * (element_bytes + u64::from(self.has_biases) * F32_BYTES);
        let backward_row = through_down.max(through_gate_up) + adapter_bytes;

        let mut cost =
            Cost::per_token(routing_bytes + per_token * forward_row, routing_bytes + per_token * backward_row);
        cost.saved_bytes = per_token * (INDEX_BYTES + 2 * inner * element_bytes);
        let holds_all_products = compute.kind == Kind::BFloat16 && compute.kernels.has(Kernel::GroupedProducts);
        // Under LoRA the stacks have no gradient.
        if holds_all_products && rank == 0 {
            cost.fixed_backward_bytes = num_experts * 2 * inner * hidden * element_bytes;
        }
        cost
    }
}

impl Mixture {
    /// The router's f32 logits for `input`.
    fn logits(&self, call: &Call<'_>, input: &Tensor) -> Tensor {
        let mut logits = call.compute.kernels.wide_linear(input, &call.parameters[ROUTER]);
        if self.has_biases {
            logits += &call.parameters[ROUTER_BIAS];
        }
        logits
    }

    /// None also on all but the first of the ranks that split the experts' columns, since they sum their outputs.
    fn output_bias<'a>(&self, call: &Call<'a>, chosen: &'a Tensor, weights: &'a Tensor) -> Option<OutputBias<'a>> {
        let adds_it = self.has_biases && call.compute.process_group.index() == 0 && has_rows(chosen);
        adds_it.then(|| OutputBias { biases: &call.parameters[OUTPUT_BIAS], chosen, weights })
    }

    /// Adds to the gradients of the experts. It returns the f32 gradients of `input` [N, H] and of `weights` [N, K].
    fn through_experts(
        &self,
        call: &Call<'_>,
        gradients: &mut Gradients,
        input: &Tensor,
        chosen: &Tensor,
        weights: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let own_experts = self.own_experts(call);
        let own_adapters = self.own_adapters(call);
        let mlps = self.mlps(call, &own_adapters);
        let mut d_stacks = STACKS.map(|index| StackGradient {
            weights: gradients.parameters[index].take(),
            bias: None,
            adapter: gradients.adapters[index].of_stack.as_ref().map(|all| all.of_experts(&own_experts)),
        });
        let d_up_bias = gradients.parameters.get_mut(UP_BIAS).and_then(Option::take);
        d_stacks[0].bias = d_up_bias.map(|all| all.slice(0, own_experts.start, own_experts.end, 1));
        let projected = &call.saved[1];
        let d_output = gradients.output.to_kind(input.kind());
        if let Some(peers) = call.context.routing.peers {
            let gathered = Gathered::new(peers, &own_experts, input, chosen, weights)?;
            return gathered.backward(&mlps, &mut d_stacks, projected, &d_output);
        }

        let [d_up, d_down] = &mut d_stacks;
        let dispatch = Dispatch::new(chosen, self.router.counts.total, false);
        let groups = &dispatch.groups;
        let row_weights = dispatch.pairs_to_rows(weights);
        let (d_projected, d_row_weights) =
            mlps.finish_backward(d_down, projected, &row_weights, dispatch.copy_to_rows(&d_output), groups);
        let d_rows = mlps.project_up_backward(d_up, dispatch.copy_to_rows(input), d_projected, groups);
        let d_input = dispatch.sum_by_token(mlps.kernels, d_rows).to_kind(Kind::Float);
        Ok((d_input, dispatch.rows_to_pairs(&d_row_weights)))
    }

    /// The experts whose weights this rank has in this pass.
    fn own_experts(&self, call: &Call<'_>) -> Range<i64> {
        let total = self.router.counts.total;
        call.context.routing.peers.map_or(0..total, |peers| peers.process_group.share(total))
    }

    /// Their part of each stack's adapter, if they are not all the experts. Every rank has the adapters whole.
    fn own_adapters(&self, call: &Call<'_>) -> [Option<StackAdapter>; 2] {
        let whole = |index: usize| call.context.routing.peers.and(call.adapters[index].of_stack.as_ref());
        STACKS.map(|index| Some(whole(index)?.of_experts(&self.own_experts(call))))
    }

    fn mlps<'a>(&self, call: &Call<'a>, own_adapters: &'a [Option<StackAdapter>; 2]) -> Mlps<'a> {
        let own_experts = self.own_experts(call);
        let num_experts = own_experts.end - own_experts.start;
        let hidden_size = call.parameters[ROUTER].size()[1];
        let stacked = |place: usize, [outputs, inputs]: [i64; 2], bias| {
            let weights = &call.parameters[STACKS[place]];
            let shape = match WeightFormat::of(weights) {
                Some(_) => [num_experts, -1, weights.size()[1]],
                None if self.is_transposed => [num_experts, inputs, outputs],
                None => [num_experts, outputs, inputs],
            };
            Stacked {
                weights: weights.view(shape),
                is_transposed: self.is_transposed,
                bias,
                adapter: own_adapters[place].as_ref().or(call.adapters[STACKS[place]].of_stack.as_ref()),
            }
        };
        let up_bias = call.parameters.get(UP_BIAS).map(|all| all.slice(0, own_experts.start, own_experts.end, 1));
        Mlps {
            kernels: call.compute.kernels,
            activation: self.activation,
            up: stacked(0, [-1, hidden_size], up_bias),
            down: stacked(1, [hidden_size, -1], None),
        }
    }

    /// The chosen experts and their weights, for an `input` with no rows.
    fn no_routes(&self, input: &Tensor) -> (Tensor, Tensor) {
        let empty = |kind| Tensor::empty([0, self.router.counts.per_token], (kind, input.device()));
        (empty(Kind::Int64), empty(Kind::Float))
    }
}

/// Under expert parallelism a rank with no tokens still serves the others.
fn has_rows(input: &Tensor) -> bool {
    input.numel() > 0
}

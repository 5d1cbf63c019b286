//! Both passes through a mixture of experts.
//!
//! An expert's weight scales its gated activation, and not its output. That is the same product, and the backward pass
//! then needs no expert's output.
//!
//! Shapes: N tokens, E experts, K experts for each token, M = N K rows, H hidden size, I intermediate size.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_kernels::{Kernel, RowGroups};
use tidepool_torch::{Activation, matmul};

use super::dispatch::Dispatch;
use super::router::Router;
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Keeps, Operation, Precision, Shape};
use crate::routing::ExpertCounts;

/// The places of its parameters.
const ROUTER: usize = 0;
const GATE_UP: usize = 1;
const DOWN: usize = 2;

const INDEX_BYTES: u64 = size_of::<i64>() as u64;

#[derive(Debug)]
pub(super) struct Mixture {
    pub router: Router,
    /// On all ranks together.
    pub intermediate_size: i64,
    pub activation: Activation,
}

impl Operation for Mixture {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape::new(inputs[0].width, Precision::Summed)
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let kernels = call.compute.kernels;
        let routing = call.context.routing;
        let input = call.inputs[0].to_kind(call.compute.kind);
        let logits = kernels.wide_linear(&input, &call.parameters[ROUTER]);
        let chosen = self.router.choose(&logits, routing);
        let dispatch = Dispatch::new(&chosen, self.router.counts.total, routing.is_decoding);

        let gate_up = self.project(call, GATE_UP, dispatch.copy_to_rows(&input), &dispatch.groups);
        let mut gated = kernels.gate(&gate_up, self.activation);
        gated *= dispatch.pairs_to_rows(&self.router.weights(&logits, &chosen));
        let output = dispatch.sum_by_token(self.project(call, DOWN, gated, &dispatch.groups));

        call.saved = vec![chosen, gate_up];
        call.compute.process_group.sum("add up the experts", output)
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let Compute { kernels, kind, .. } = *call.compute;
        let [chosen, gate_up] = &call.saved[..] else { unreachable!("the forward pass saves two tensors") };
        let input = call.inputs[0].to_kind(kind);
        let logits = kernels.wide_linear(&input, &call.parameters[ROUTER]);
        let weights = self.router.weights(&logits, chosen);
        let dispatch = Dispatch::new(chosen, self.router.counts.total, false);
        let row_weights = dispatch.pairs_to_rows(&weights);

        let gated = kernels.gate(gate_up, self.activation);
        let mut weighted = gated.copy();
        weighted *= &row_weights;
        let d_rows = dispatch.copy_to_rows(&gradients.output.to_kind(kind));
        let mut d_gated = self.project_back(call, gradients, DOWN, weighted, d_rows, &dispatch.groups);
        let d_row_weights = (gated.to_kind(Kind::Float) * &d_gated).sum_dim_intlist(1, false, Kind::Float);
        d_gated *= &row_weights;
        let d_gate_up = kernels.gate_backward(gate_up, &d_gated, self.activation);
        drop((gated, d_gated));

        let rows = dispatch.copy_to_rows(&input);
        let d_rows = self.project_back(call, gradients, GATE_UP, rows, d_gate_up, &dispatch.groups);
        let mut d_input = dispatch.sum_by_token(d_rows).to_kind(Kind::Float);

        let d_weights = dispatch.rows_to_pairs(&d_row_weights);
        let d_logits = self.router.backward(&logits, chosen, &weights, &d_weights).to_kind(kind);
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
        let routing_bytes = 6 * num_experts * F32_BYTES + 12 * per_token * INDEX_BYTES + 2 * hidden * F32_BYTES;
        // The gate may work in f32. An adapter's output is a second copy of the one that it adds to.
        let gate_bytes = 2 * inner * F32_BYTES;
        let adapter_bytes = if rank > 0 { (hidden.max(2 * inner) + 2 * rank) * element_bytes } else { 0 };
        let forward_row = 2 * hidden * element_bytes + gate_bytes + adapter_bytes;
        let through_down = (hidden + 4 * inner) * element_bytes + gate_bytes;
        let through_gate_up = 2 * (hidden + inner) * element_bytes;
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
    /// Takes `rows` through each one's expert in the stack that is parameter `index`.
    fn project(&self, call: &Call<'_>, index: usize, rows: Tensor, groups: &RowGroups) -> Tensor {
        let kernels = call.compute.kernels;
        let mut output = kernels.grouped_linear(&rows, &self.by_expert(&call.parameters[index]), groups);
        if let Some(adapter) = &call.adapters[index].of_stack {
            adapter.forward(kernels, groups, &rows, &mut output);
        }
        output
    }

    /// The backward pass of [`project`](Self::project). It returns the gradient of `rows`.
    fn project_back(
        &self,
        call: &Call<'_>,
        gradients: &mut Gradients,
        index: usize,
        rows: Tensor,
        d_output: Tensor,
        groups: &RowGroups,
    ) -> Tensor {
        let kernels = call.compute.kernels;
        if let Some(d_stack) = &gradients.parameters[index] {
            kernels.add_grouped_products(&mut self.by_expert(d_stack), &d_output, &rows, groups);
        }
        let mut d_rows = kernels.grouped_matmul(&d_output, &self.by_expert(&call.parameters[index]), groups);
        if let Some(adapter) = &call.adapters[index].of_stack {
            d_rows += adapter.backward(kernels, groups, &rows, &d_output, gradients.adapters[index].of_stack.as_mut());
        }
        d_rows
    }

    /// A `stack` as [E, outputs, inputs], however its parameters were joined.
    fn by_expert(&self, stack: &Tensor) -> Tensor {
        stack.view([self.router.counts.total, -1, stack.size()[stack.dim() - 1]])
    }
}

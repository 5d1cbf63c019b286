//! The experts themselves, on rows that are sorted by expert.
//!
//! An expert's weight scales its activation, and not its output. That is the same product, and the backward pass then
//! needs no expert's output.
//!
//! Shapes: M rows, E experts, H hidden size.

use tch::{Kind, Tensor};
use tidepool_kernels::{Kernels, RowGroups};
use tidepool_torch::{Activation, WeightFormat};

use super::clamped_gate::ClampedGate;
use crate::operations::squared_relu::{squared_relu, squared_relu_backward};
use crate::stack_adapter::StackAdapter;

/// What lies between the two projections of an expert.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum ExpertActivation {
    /// A function of a gate, times a second projection.
    Gated(Activation),
    /// The square of a ReLU, with no gate.
    SquaredRelu,
    /// The gate of gpt-oss.
    Clamped(ClampedGate),
}

impl From<Activation> for ExpertActivation {
    fn from(activation: Activation) -> Self {
        Self::Gated(activation)
    }
}

/// One projection of the experts that this rank computes.
pub(super) struct Stacked<'a> {
    /// [E, outputs, inputs], or its transpose. Quantised weights are [E, outputs, bytes] however they were stored.
    pub weights: Tensor,
    pub is_transposed: bool,
    /// [E, outputs]
    pub bias: Option<Tensor>,
    pub adapter: Option<&'a StackAdapter>,
}

/// The f32 gradients of a [`Stacked`], as far as it is trained.
pub(super) struct StackGradient {
    pub weights: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub adapter: Option<StackAdapter>,
}

pub(super) struct Mlps<'a> {
    pub kernels: Kernels,
    pub activation: ExpertActivation,
    pub up: Stacked<'a>,
    pub down: Stacked<'a>,
}

impl Mlps<'_> {
    /// The first projection of `rows` [M, H], which the backward pass needs too.
    pub fn project_up(&self, rows: Tensor, groups: &RowGroups) -> Tensor {
        self.up.forward(self.kernels, rows, groups)
    }

    /// The outputs [M, H] of the rows with this first projection, each scaled by its one of `row_weights` [M, 1].
    pub fn finish(&self, projected: &Tensor, row_weights: &Tensor, groups: &RowGroups) -> Tensor {
        self.down.forward(self.kernels, self.activate(projected).g_mul_(row_weights), groups)
    }

    /// The backward pass of [`finish`](Self::finish). It returns the gradients of `projected` and of the weights \[M\].
    pub fn finish_backward(
        &self,
        gradient: &mut StackGradient,
        projected: &Tensor,
        row_weights: &Tensor,
        d_rows: Tensor,
        groups: &RowGroups,
    ) -> (Tensor, Tensor) {
        let activated = self.activate(projected);
        let weighted = activated.copy().g_mul_(row_weights);
        let mut d_activated = self.down.backward(self.kernels, gradient, weighted, d_rows, groups);
        let d_row_weights = (activated.to_kind(Kind::Float) * &d_activated).sum_dim_intlist(1, false, Kind::Float);
        d_activated *= row_weights;
        let d_projected = match self.activation {
            ExpertActivation::Gated(activation) => self.kernels.gate_backward(projected, &d_activated, activation),
            ExpertActivation::SquaredRelu => squared_relu_backward(projected, &d_activated),
            ExpertActivation::Clamped(gate) => gate.backward(projected, &d_activated),
        };
        (d_projected, d_row_weights)
    }

    /// The backward pass of [`project_up`](Self::project_up). It returns the gradient of `rows`.
    pub fn project_up_backward(
        &self,
        gradient: &mut StackGradient,
        rows: Tensor,
        d_projected: Tensor,
        groups: &RowGroups,
    ) -> Tensor {
        self.up.backward(self.kernels, gradient, rows, d_projected, groups)
    }

    fn activate(&self, projected: &Tensor) -> Tensor {
        match self.activation {
            ExpertActivation::Gated(activation) => self.kernels.gate(projected, activation),
            ExpertActivation::SquaredRelu => squared_relu(projected),
            ExpertActivation::Clamped(gate) => gate.forward(projected),
        }
    }
}

impl Stacked<'_> {
    fn forward(&self, kernels: Kernels, rows: Tensor, groups: &RowGroups) -> Tensor {
        let product = match WeightFormat::of(&self.weights) {
            Some(_) => Kernels::quantised_grouped_linear,
            None if self.is_transposed => Kernels::grouped_matmul,
            None => Kernels::grouped_linear,
        };
        let mut output = product(kernels, &rows, &self.weights, groups);
        if let Some(bias) = &self.bias {
            output += bias.index_select(0, &groups.group_of_each(&rows));
        }
        if let Some(adapter) = self.adapter {
            adapter.forward(kernels, groups, &rows, &mut output);
        }
        output
    }

    fn backward(
        &self,
        kernels: Kernels,
        gradient: &mut StackGradient,
        rows: Tensor,
        d_output: Tensor,
        groups: &RowGroups,
    ) -> Tensor {
        if let Some(d_weights) = &gradient.weights {
            let [left, right] = if self.is_transposed { [&rows, &d_output] } else { [&d_output, &rows] };
            kernels.add_grouped_products(&mut d_weights.view_as(&self.weights), left, right, groups);
        }
        if let Some(d_bias) = &mut gradient.bias {
            let _ = d_bias.index_add_(0, &groups.group_of_each(&rows), &d_output.to_kind(Kind::Float));
        }
        let product = match WeightFormat::of(&self.weights) {
            Some(_) => Kernels::quantised_grouped_matmul,
            None if self.is_transposed => Kernels::grouped_linear,
            None => Kernels::grouped_matmul,
        };
        let mut d_rows = product(kernels, &d_output, &self.weights, groups);
        if let Some(adapter) = self.adapter {
            d_rows += adapter.backward(kernels, groups, &rows, &d_output, gradient.adapter.as_mut());
        }
        d_rows
    }
}

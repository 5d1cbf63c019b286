//! The gate of gpt-oss's experts. It works in f32.
//!
//! Shapes: M rows, I the width within an expert.

use tch::{Kind, Tensor};

/// A SwiGLU whose inputs are clamped, and whose up projection has 1 added. Gates and ups alternate in its input.
#[derive(Debug, Clone, Copy)]
pub struct ClampedGate {
    slope: f64,
    limit: f64,
}

impl ClampedGate {
    /// How many f32 tensors [M, I] it holds at most, in either direction.
    pub(super) const TEMPORARIES: u64 = 10;

    /// `slope` is the factor within the sigmoid. A gate is at most `limit`, and an up projection within that of 0.
    pub fn new(slope: f64, limit: f64) -> Self {
        Self { slope, limit }
    }

    /// From [M, 2 I] to [M, I], in the same type.
    pub(super) fn forward(&self, projected: &Tensor) -> Tensor {
        let [gate, up] = self.clamped(projected);
        ((&gate * self.slope).sigmoid_().g_mul_(&gate).g_mul_(&up)).to_kind(projected.kind())
    }

    /// The gradient of `projected`, given that of the output.
    pub(super) fn backward(&self, projected: &Tensor, d_output: &Tensor) -> Tensor {
        let [gate, up] = self.clamped(projected);
        let [raw_gate, raw_up] = gates_and_ups(projected);
        let sigmoid = (&gate * self.slope).sigmoid_();
        let d_up = (&gate * &sigmoid).g_mul_(d_output).masked_fill_(&raw_up.abs().gt(self.limit), 0);
        // The derivative of x sigmoid(s x) is sigmoid(s x) (1 + s x (1 - sigmoid(s x))).
        let derivative = ((1.0_f64 - &sigmoid) * gate * self.slope + 1.0) * sigmoid;
        let d_gate = (derivative * up).g_mul_(d_output).masked_fill_(&raw_gate.gt(self.limit), 0);
        Tensor::stack(&[d_gate, d_up].map(|part| part.to_kind(projected.kind())), 2).flatten(1, 2)
    }

    /// The clamped gates, and the clamped ups plus 1.
    fn clamped(&self, projected: &Tensor) -> [Tensor; 2] {
        let [gate, up] = gates_and_ups(projected).map(|part| part.to_kind(Kind::Float));
        [gate.clamp_max(self.limit), up.clamp(-self.limit, self.limit).g_add_scalar_(1.0)]
    }
}

fn gates_and_ups(projected: &Tensor) -> [Tensor; 2] {
    [0, 1].map(|first| projected.slice(1, first, None, 2))
}

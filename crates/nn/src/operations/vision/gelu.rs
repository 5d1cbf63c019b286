//! GELU, and the MLP of two projections around it.

use anyhow::Result;
use tch::Tensor;

use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Shape};

/// The two forms of GELU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gelu {
    /// By the error function.
    Exact,
    /// Approximated with tanh.
    Tanh,
}

impl Gelu {
    /// libtorch's name for it.
    fn approximation(self) -> &'static str {
        match self {
            Self::Exact => "none",
            Self::Tanh => "tanh",
        }
    }
}

impl Graph {
    /// Computes `second(gelu(first(input)))`, where `modules` name those two projections and `widths` are what each
    /// gives. Both have a bias.
    pub fn gelu_mlp(&mut self, modules: [&str; 2], input: Value, widths: [i64; 2], gelu: Gelu) -> Value {
        let projected = self.linear(modules[0], input, widths[0], true);
        let activated = self.apply(gelu, &[projected], &[]);
        self.linear(modules[1], activated, widths[1], true)
    }
}

impl Operation for Gelu {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(call.inputs[0].gelu(self.approximation()))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let input = &call.inputs[0];
        Ok(vec![input.gelu_backward(&gradients.output.to_kind(input.kind()), self.approximation())])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        Cost::per_token(0, inputs[0].own_width(compute) * F32_BYTES)
    }
}

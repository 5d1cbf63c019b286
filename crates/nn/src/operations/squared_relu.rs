//! The MLP that has no gate, and squares a ReLU.

use anyhow::Result;
use tch::Tensor;

use super::linear::Projection;
use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Shape};

impl Graph {
    /// Computes `down(relu(up(input))²)`, with the modules `up_proj` and `down_proj` within `module`.
    pub fn squared_relu_mlp(&mut self, module: &str, input: Value, intermediate_size: i64, has_bias: bool) -> Value {
        self.split_evenly(intermediate_size, "MLP columns");
        let up = self.split_linear(&[Projection::new(format!("{module}.up_proj"), intermediate_size)], input, has_bias);
        let activated = self.apply(SquaredRelu, &[up], &[]);
        self.linear(&format!("{module}.down_proj"), activated, self.shape(input).width, has_bias)
    }
}

pub(super) fn squared_relu(input: &Tensor) -> Tensor {
    input.relu().square_()
}

pub(super) fn squared_relu_backward(input: &Tensor, d_output: &Tensor) -> Tensor {
    input.relu().g_mul_(d_output).g_mul_scalar_(2.0)
}

#[derive(Debug)]
struct SquaredRelu;

impl Operation for SquaredRelu {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(squared_relu(&call.inputs[0]))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        Ok(vec![squared_relu_backward(&call.inputs[0], &gradients.output)])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        Cost::per_token(0, inputs[0].own_width(compute) * F32_BYTES)
    }
}

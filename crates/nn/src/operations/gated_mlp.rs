//! The gated MLP: SwiGLU or GeGLU.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_torch::Activation;

use super::linear::Projection;
use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Precision, Shape};

/// The settings of a gated MLP, whose modules are `gate_proj`, `up_proj` and `down_proj`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct GatedMlp {
    /// The width of the gate.
    pub intermediate_size: i64,
    /// What is applied to the gate.
    pub activation: Activation,
    /// Whether its projections have biases.
    pub has_bias: bool,
    /// Whether the checkpoint has one `gate_up_proj` in place of the first two modules.
    pub is_fused: bool,
}

impl GatedMlp {
    /// One with no biases.
    pub fn new(intermediate_size: i64, activation: Activation) -> Self {
        Self { intermediate_size, activation, has_bias: false, is_fused: false }
    }
}

impl Graph {
    /// Computes `down(activation(gate(input)) * up(input))`, with the modules within `module`.
    pub fn gated_mlp(&mut self, module: &str, input: Value, mlp: GatedMlp) -> Value {
        let width = mlp.intermediate_size;
        let projections = if mlp.is_fused {
            vec![Projection::fused(format!("{module}.gate_up_proj"), [width, width])]
        } else {
            ["gate_proj", "up_proj"].map(|name| Projection::new(format!("{module}.{name}"), width)).into()
        };
        self.split_evenly(width, "MLP columns");
        let gate_up = self.split_linear(&projections, input, mlp.has_bias);
        let gated = self.apply(Gate(mlp.activation), &[gate_up], &[]);
        self.linear(&format!("{module}.down_proj"), gated, self.shape(input).width, mlp.has_bias)
    }
}

/// Multiplies the activation of the first half of its input by the second half.
#[derive(Debug)]
struct Gate(Activation);

impl Operation for Gate {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape { width: inputs[0].width / 2, precision: Precision::Compute, ..inputs[0] }
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(call.compute.kernels.gate(&call.inputs[0], self.0))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        Ok(vec![call.compute.kernels.gate_backward(&call.inputs[0], &gradients.output, self.0)])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        // libtorch's operators take one more row going backward, which the CPU's own kernel does without.
        let has_cpu_kernel = compute.kind == Kind::Float && !compute.is_on_gpu;
        let row_bytes = self.output(inputs).own_width(compute) * F32_BYTES;
        Cost::per_token(0, if has_cpu_kernel { 0 } else { row_bytes })
    }
}

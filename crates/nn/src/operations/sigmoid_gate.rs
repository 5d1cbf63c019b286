//! Scales a value by the sigmoid of another.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Shape};

impl Graph {
    /// Multiplies `input` by the sigmoid of `gate`, which has the same columns, or one column for them all.
    pub fn sigmoid_gate(&mut self, input: Value, gate: Value) -> Value {
        let shape = self.shape(input);
        let gate_shape = self.shape(gate);
        let are_alike = gate_shape.is_split == shape.is_split && [1, shape.width].contains(&gate_shape.width);
        self.require(are_alike, || format!("{gate_shape:?} cannot be the gate of {shape:?}"));
        self.apply(SigmoidGate, &[input, gate], &[])
    }
}

#[derive(Debug)]
struct SigmoidGate;

impl Operation for SigmoidGate {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(&call.inputs[0] * call.inputs[1].sigmoid())
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let shares = call.inputs[1].to_kind(Kind::Float).sigmoid();
        let d_shares = (gradients.output.to_kind(Kind::Float) * &call.inputs[0]).sum_to_size(shares.size());
        let d_gate = Tensor::sigmoid_backward(&d_shares, &shares);
        Ok(vec![&gradients.output * shares, d_gate])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let row_bytes = inputs[0].own_width(compute) * F32_BYTES;
        Cost::per_token(2 * row_bytes, 3 * row_bytes)
    }
}

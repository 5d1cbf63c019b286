//! Multiplication by a constant.

use anyhow::Result;
use tch::Tensor;

use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, Gradients, Keeps, Operation, Shape};

impl Graph {
    /// Multiplies `input` by `factor`.
    pub fn scale(&mut self, input: Value, factor: f64) -> Value {
        if factor == 1.0 { input } else { self.apply(Scale(factor), &[input], &[]) }
    }
}

#[derive(Debug)]
struct Scale(f64);

impl Operation for Scale {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(&call.inputs[0] * self.0)
    }

    fn backward(&self, _call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        Ok(vec![&gradients.output * self.0])
    }

    fn keeps(&self) -> Keeps {
        Keeps::NOTHING
    }

    fn cost(&self, _inputs: &[Shape], _compute: &Compute) -> Cost {
        Cost::default()
    }
}

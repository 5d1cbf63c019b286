//! RMS normalisation.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Precision, Shape};
use crate::parameter::{Initial, Parameter, ParameterRole};

/// The settings of an RMS norm.
#[derive(Debug, Clone, Copy)]
pub struct Norm {
    pub(super) eps: f64,
    /// Whether it scales by one plus its weight.
    adds_one: bool,
}

impl Norm {
    /// A norm that scales by its weight.
    pub fn new(eps: f64) -> Self {
        Self { eps, adds_one: false }
    }

    /// Has it scale by one plus its weight, as Gemma's do.
    #[must_use]
    pub fn adding_one(self) -> Self {
        Self { adds_one: true, ..self }
    }

    /// The weight of `module`, which starts so that it scales by 1.
    pub(super) fn weight(self, module: &str, width: i64) -> Parameter {
        let initial = Initial::Constant(if self.adds_one { 0.0 } else { 1.0 });
        Parameter::new(format!("{module}.weight"), [width], ParameterRole::Norm).starting_as(initial)
    }

    /// Turns stored weights into the scales themselves, so that the same kernels serve both kinds of norm.
    pub(super) fn prepare(self, weights: &mut [Tensor]) {
        if self.adds_one {
            weights.iter_mut().for_each(|weight| *weight = &*weight + 1.0);
        }
    }

    /// What [`prepare`](Self::prepare) makes of weights with so many `elements`.
    pub(super) fn prepared_bytes(self, elements: u64, compute: &Compute) -> u64 {
        if self.adds_one { elements * compute.element_bytes() } else { 0 }
    }
}

impl Graph {
    /// Normalises `input`, and scales it by the weight of `module`.
    pub fn rms_norm(&mut self, module: &str, input: Value, norm: Norm) -> Value {
        let shape = self.shape(input);
        self.require(!shape.is_split, || format!("`{module}` cannot normalise a value that ranks split"));
        let weight = self.parameter(norm.weight(module, shape.width));
        self.apply(RmsNorm(norm), &[input], &[weight])
    }
}

#[derive(Debug)]
struct RmsNorm(Norm);

impl Operation for RmsNorm {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape::new(inputs[0].width, Precision::Compute)
    }

    fn prepare(&self, parameters: &mut [Tensor]) {
        self.0.prepare(parameters);
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(call.compute.kernels.rms_norm(&call.inputs[0].to_kind(Kind::Float), &call.parameters[0], self.0.eps))
    }

    fn forward_with_add(&self, call: &Call<'_>, stream: &Tensor, update: &Tensor) -> Option<(Tensor, Tensor)> {
        Some(call.compute.kernels.add_rms_norm(stream, update, &call.parameters[0], self.0.eps))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let kernels = call.compute.kernels;
        let input = &call.inputs[0].to_kind(Kind::Float);
        let weight = &call.parameters[0];
        let d_weight = gradients.parameters[0].take();
        let d_input = match gradients.running_total.take() {
            Some(mut total) => {
                kernels.add_rms_norm_gradient(input, weight, self.0.eps, &gradients.output, &mut total, d_weight);
                total
            }
            None => kernels.rms_norm_gradient(input, weight, self.0.eps, &gradients.output, d_weight),
        };
        Ok(vec![d_input])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn takes_partial_gradient(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let width = inputs[0].width as u64;
        let widened_rows = u64::from(inputs[0].kind(compute) != Kind::Float);
        // The generic form has the most temporaries: the squares and the scaled input, and three more going backward.
        let mut cost = Cost::per_token((2 + widened_rows) * width * F32_BYTES, (3 + widened_rows) * width * F32_BYTES);
        cost.prepared_bytes = self.0.prepared_bytes(width, compute);
        cost
    }
}

//! The norms of an encoder. They take each patch alone, even where a row has several side by side.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Operation, Precision, Shape};
use crate::parameter::{Parameter, ParameterRole};

/// The settings of a norm over each run of `width` columns.
#[derive(Debug, Clone, Copy)]
pub struct PatchNorm {
    width: i64,
    eps: f64,
    /// Whether it takes the mean away and has a bias.
    is_centred: bool,
}

impl PatchNorm {
    /// A layer norm.
    pub fn layer(width: i64, eps: f64) -> Self {
        Self { width, eps, is_centred: true }
    }

    /// An RMS norm.
    pub fn rms(width: i64, eps: f64) -> Self {
        Self { width, eps, is_centred: false }
    }
}

impl Graph {
    /// Normalises `input` with the weight, and any bias, of `module`.
    pub fn patch_norm(&mut self, module: &str, input: Value, norm: PatchNorm) -> Value {
        let shape = self.shape(input);
        let suits = !shape.is_split && shape.width % norm.width == 0;
        self.require(suits, || format!("`{module}` cannot normalise {shape:?} in runs of {}", norm.width));
        let weight = Parameter::new(format!("{module}.weight"), [norm.width], ParameterRole::Norm);
        let mut parameters = vec![self.parameter(weight)];
        if norm.is_centred {
            parameters.push(self.parameter(Parameter::new(
                format!("{module}.bias"),
                [norm.width],
                ParameterRole::Bias,
            )));
        }
        self.apply(norm, &[input], &parameters)
    }
}

impl Operation for PatchNorm {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape::new(inputs[0].width, Precision::Compute)
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let patches = call.inputs[0].to_kind(Kind::Float).view([-1, self.width]);
        let weight = call.parameters[0].to_kind(Kind::Float);
        let normed = if self.is_centred {
            let bias = call.parameters[1].to_kind(Kind::Float);
            patches.layer_norm([self.width], Some(&weight), Some(&bias), self.eps, false)
        } else {
            let mean_squares = patches.square().mean_dim(-1, true, Kind::Float);
            patches * (mean_squares + self.eps).rsqrt() * weight
        };
        Ok(normed.view_as(&call.inputs[0]))
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let row_bytes = inputs[0].own_width(compute) * F32_BYTES;
        Cost::per_token(3 * row_bytes, 8 * row_bytes)
    }
}

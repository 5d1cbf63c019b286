//! Attention among patches. It has no direction and no cache: a patch sees all of its tile or of its window.
//!
//! Shapes: N patches, Q heads, D head size, S segments, L the patches in a segment.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::patches_of;
use crate::encoder::PatchContext;
use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Operation, Precision, Shape};

/// The settings of attention among patches.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct PatchAttention {
    /// The number of heads.
    pub heads: i64,
    /// The base of a rope that turns half of each head with a patch's row, and half with its column. None for no rope.
    pub rope_theta: Option<f64>,
}

impl PatchAttention {
    /// Attention with no rope.
    pub fn new(heads: i64) -> Self {
        Self { heads, rope_theta: None }
    }
}

impl Graph {
    /// Attends among patches. `projected` has their queries, keys and values side by side.
    pub fn patch_attention(&mut self, projected: Value, attention: PatchAttention) -> Value {
        let width = self.shape(projected).width;
        let multiple = 3 * attention.heads * if attention.rope_theta.is_some() { 4 } else { 1 };
        self.require(width % multiple == 0, || format!("{attention:?} cannot take {width} columns"));
        self.apply(attention, &[projected], &[])
    }
}

impl Operation for PatchAttention {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape { width: inputs[0].width / 3, precision: Precision::Compute, ..inputs[0] }
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let patches = patches_of(call)?;
        let projected = call.inputs[0].unflatten(1, [3, self.heads, -1]);
        let mut queries_and_keys = projected.narrow(1, 0, 2);
        if let Some(theta) = self.rope_theta {
            queries_and_keys = rotated(&queries_and_keys, patches, theta);
        }
        let inputs = [queries_and_keys.select(1, 0), queries_and_keys.select(1, 1), projected.select(1, 2)];

        let mut outputs = Vec::new();
        let mut first_row = 0;
        for like_segments in patches.segments.chunk_by(|own, next| own == next) {
            let num_rows = like_segments.iter().sum();
            // [S, Q, L, D]
            let [queries, keys, values] = inputs
                .each_ref()
                .map(|heads| heads.narrow(0, first_row, num_rows).unflatten(0, [-1, like_segments[0]]).transpose(1, 2));
            let no_mask = None::<Tensor>;
            let output =
                Tensor::scaled_dot_product_attention(&queries, &keys, &values, no_mask, 0.0, false, None, false);
            outputs.push(output.transpose(1, 2).reshape([num_rows, -1]));
            first_row += num_rows;
        }
        Ok(if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(&outputs, 0) })
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let row_bytes = inputs[0].own_width(compute) * F32_BYTES;
        let rope_rows = if self.rope_theta.is_some() { 3 } else { 0 };
        Cost::per_token((1 + rope_rows) * row_bytes, (6 + rope_rows) * row_bytes)
    }
}

/// Queries and keys [N, 2, Q, D], turned in f32 by their patches' rows and columns.
fn rotated(heads: &Tensor, patches: &PatchContext, theta: f64) -> Tensor {
    let half = heads.size()[3] / 2;
    let exponents = Tensor::arange_start_step(0, half, 2, (Kind::Float, heads.device())) / half as f64;
    let frequencies = Tensor::pow_scalar(theta, &exponents).reciprocal();
    let angles = (patches.coordinates.unsqueeze(2) * frequencies).reshape([-1, 1, 1, half]);
    let (cos, sin) = (angles.cos(), angles.sin());
    let (first, second) = (heads.narrow(3, 0, half), heads.narrow(3, half, half));
    Tensor::cat(&[&first * &cos - &second * &sin, &second * &cos + &first * &sin], 3).to_kind(heads.kind())
}

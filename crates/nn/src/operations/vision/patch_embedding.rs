//! From the pixels of patches to an encoder's stream.
//!
//! Shapes: N patches, H the width of the stream.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::patches_of;
use crate::encoder::{CHANNELS, EncoderOutline};
use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Operation, Precision, Shape};
use crate::parameter::{Parameter, ParameterRole};

impl Graph {
    /// Projects each patch's `pixels` by the convolution `module`, whose stride is its size.
    ///
    /// Its weight has an axis for time unless the encoder of `outline` has square tiles, which are never frames.
    pub fn patch_embedding(&mut self, module: &str, pixels: Value, outline: &EncoderOutline, has_bias: bool) -> Value {
        let mut shape = vec![outline.hidden_size, CHANNELS];
        shape.extend(outline.tile_size.is_none().then_some(outline.temporal_patch_size));
        shape.extend([outline.patch_size; 2]);
        let weight = Parameter::new(format!("{module}.weight"), shape, ParameterRole::Convolution);
        let mut parameters = vec![self.parameter(weight)];
        if has_bias {
            let bias = Parameter::new(format!("{module}.bias"), [outline.hidden_size], ParameterRole::Bias);
            parameters.push(self.parameter(bias));
        }
        self.apply(PatchEmbedding { hidden_size: outline.hidden_size }, &[pixels], &parameters)
    }

    /// Adds to the `stream` the position embeddings of `module`, which has a row for each point of a square grid with
    /// `side` points on a side. That grid is stretched over each tile, with bilinear interpolation.
    pub fn add_patch_positions(&mut self, module: &str, stream: Value, side: i64) -> Value {
        let shape = [side * side, self.shape(stream).width];
        let table = self.parameter(Parameter::new(format!("{module}.weight"), shape, ParameterRole::Embedding));
        self.apply(PatchPositions { side }, &[stream], &[table])
    }
}

#[derive(Debug)]
struct PatchEmbedding {
    hidden_size: i64,
}

impl Operation for PatchEmbedding {
    fn output(&self, _inputs: &[Shape]) -> Shape {
        Shape::new(self.hidden_size, Precision::Float)
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let weight = call.parameters[0].flatten(1, -1);
        Ok(call.inputs[0].to_kind(call.compute.kind).linear(&weight, call.parameters.get(1)))
    }

    fn cost(&self, inputs: &[Shape], _compute: &Compute) -> Cost {
        let row_bytes = (inputs[0].width + self.hidden_size) as u64 * F32_BYTES;
        let mut cost = Cost::per_token(row_bytes, 4 * row_bytes);
        cost.fixed_backward_bytes = 2 * (inputs[0].width * self.hidden_size) as u64 * F32_BYTES;
        cost
    }
}

#[derive(Debug)]
struct PatchPositions {
    side: i64,
}

impl Operation for PatchPositions {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let patches = patches_of(call)?;
        let last = (self.side - 1) as f64;
        // [N, 2]: where each patch lies on the table's grid. The corners of a tile are the corners of the grid.
        let places = &patches.coordinates * last / (&patches.extents - 1.0).clamp_min(1.0);
        let before = places.floor();
        let share_of_after = places - &before;
        let share_of_before = 1.0 - &share_of_after;
        let neighbours = [((&before + 1.0).clamp_max(last), share_of_after), (before, share_of_before)];

        let mut stream = call.inputs[0].shallow_clone();
        for (rows, row_shares) in &neighbours {
            for (columns, column_shares) in &neighbours {
                let entries = (rows.select(1, 0) * self.side + columns.select(1, 1)).to_kind(Kind::Int64);
                let shares = row_shares.narrow(1, 0, 1) * column_shares.narrow(1, 1, 1);
                // Adding in place would change the operation's input.
                stream = &stream + call.parameters[0].index_select(0, &entries) * shares;
            }
        }
        Ok(stream)
    }

    fn cost(&self, inputs: &[Shape], _compute: &Compute) -> Cost {
        let row_bytes = inputs[0].width as u64 * F32_BYTES;
        let mut cost = Cost::per_token(5 * row_bytes, 8 * row_bytes);
        cost.fixed_backward_bytes = 3 * (self.side * self.side) as u64 * row_bytes;
        cost
    }
}

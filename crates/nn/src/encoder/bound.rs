//! Runs an encoder one part at a time, so that only that part's weights have to be on the device.
//!
//! Shapes: N patches, T tokens, H the width of the encoder's stream, F the features of a token.

use anyhow::{Context, Result};
use tch::{Device, Tensor};

use super::patches::{PatchBatch, PatchContext};
use super::{AttentionScope, Encoder, PartKind};
use crate::graph::{BoundGraph, Residual, ShardView};
use crate::layout::{Buffers, Shard};
use crate::mixer::Mixing;
use crate::network::Network;
use crate::routing::LayerContext;

/// What one part of an encoder hands to the next.
#[derive(Debug)]
pub struct EncoderState {
    /// The input of the next part: the patches' pixels at first, and the stream [N, H] after the stem.
    pub stream: Tensor,
    /// [T, F] in the order of the text. Each merger fills its own columns.
    pub features: Tensor,
}

impl EncoderState {
    /// The state before the stem. This decodes and resizes the images of `batch`.
    pub fn start(network: &Network, batch: &PatchBatch, device: Device) -> Result<Self> {
        let encoder = network.require_encoder()?;
        let processor = network.image_processor.as_ref().context("the model has no image processor")?;
        Ok(Self {
            stream: batch.pixels(&encoder.outline, processor, device)?,
            features: Tensor::empty([batch.num_tokens() as i64, encoder.feature_width()], (network.kind, device)),
        })
    }
}

/// One part of an encoder, with its weights.
#[derive(Debug)]
pub struct EncoderPart<'a> {
    encoder: &'a Encoder,
    index: usize,
    graph: BoundGraph<'a>,
}

impl<'a> EncoderPart<'a> {
    /// Views the part `index` in `weights`.
    pub fn view(network: &'a Network, index: usize, weights: &Buffers) -> Result<Self> {
        Ok(Self { encoder: network.require_encoder()?, index, graph: network.bind(Shard::Encoder(index), weights) })
    }

    /// Takes `state` through this part. The stream that it had is left unchanged, for any backward pass to keep.
    pub fn forward(&self, batch: &PatchBatch, state: &mut EncoderState) -> Result<()> {
        let device = state.stream.device();
        let patches = self.patches(batch, device);
        let input = Residual::new(self.input(batch, &state.stream));
        let output = self.graph.forward(input, context_of(&patches))?.into_sum();
        if self.kind() == PartKind::Merger {
            let mut own_features = self.own_columns(&state.features);
            let _ = own_features.index_copy_(0, &batch.token_places(device), &output.to_kind(state.features.kind()));
        } else {
            state.stream = output;
        }
        Ok(())
    }

    /// Adds to this part's `gradients`, and returns the gradient of the `stream` that it was given going forward.
    ///
    /// `d_stream` is the gradient from the later parts, and `d_features` [T, F] is that of all the features. The part
    /// runs forward again first, since an encoder's activations are many times those of the tokens that it makes.
    pub fn backward(
        &self,
        batch: &PatchBatch,
        gradients: &ShardView<'_>,
        stream: &Tensor,
        d_stream: Tensor,
        d_features: &Tensor,
    ) -> Result<Tensor> {
        let patches = self.patches(batch, stream.device());
        let (_, activations) = self.graph.forward_keeping(self.input(batch, stream), context_of(&patches))?;
        if self.kind() != PartKind::Merger {
            return self.graph.backward(gradients, activations, context_of(&patches), d_stream);
        }
        let d_output = self.own_columns(d_features).index_select(0, &batch.token_places(stream.device()));
        let d_input = self.graph.backward(gradients, activations, context_of(&patches), d_output)?;
        Ok(d_stream + d_input.view_as(stream))
    }

    fn kind(&self) -> PartKind {
        self.encoder.part(self.index).kind
    }

    /// None for a merger, whose rows are tokens.
    fn patches(&self, batch: &PatchBatch, device: Device) -> Option<PatchContext> {
        match self.kind() {
            PartKind::Stem => Some(batch.context(AttentionScope::Tile, device)),
            PartKind::Block(scope) => Some(batch.context(scope, device)),
            PartKind::Merger => None,
        }
    }

    fn input(&self, batch: &PatchBatch, stream: &Tensor) -> Tensor {
        match self.kind() {
            PartKind::Merger => stream.view([batch.num_tokens() as i64, -1]),
            PartKind::Stem | PartKind::Block(_) => stream.shallow_clone(),
        }
    }

    /// This merger's columns of `features`, or of their gradient.
    fn own_columns(&self, features: &Tensor) -> Tensor {
        features.narrow(1, self.encoder.first_feature_of(self.index), self.encoder.outline.output_size)
    }
}

fn context_of(patches: &Option<PatchContext>) -> LayerContext<'_> {
    LayerContext { mixing: patches.as_ref().map_or(Mixing::None, Mixing::Patches), ..LayerContext::default() }
}

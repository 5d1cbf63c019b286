//! The memory and the arithmetic of an encoder.

use tidepool_image::PlacedImage;

use super::{AttentionScope, Encoder, PartKind};
use crate::layout::Shard;
use crate::network::Network;
use crate::operation::F32_BYTES;

/// A patch's coordinates, and its place in the orders that arrange it.
const INDEX_BYTES_PER_PATCH: u64 = 32;

/// The bytes that one part of an encoder takes, for each token of its images.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct EncoderMemory {
    /// Its input, which is all that it keeps for a backward pass.
    pub input: u64,
    /// What it holds going forward, beside the [state](Network::encoder_state_bytes).
    pub forward_scratch: u64,
    /// What it holds going backward, beside its input and the gradients of the stream and the features.
    pub backward_scratch: u64,
}

/// Each of these is 0 for a model that takes no images.
impl Network {
    /// The size of one token's features.
    pub fn feature_bytes(&self) -> u64 {
        self.architecture.encoder().map_or(0, |encoder| encoder.feature_width() as u64 * self.element_bytes())
    }

    /// The most that an [`EncoderState`](super::EncoderState) takes, for each token.
    pub fn encoder_state_bytes(&self) -> u64 {
        self.encoder_memories().map(|memory| memory.input).max().unwrap_or(0) + self.feature_bytes()
    }

    /// The most that encoding images holds beside the weights, for each of their tokens.
    pub fn encoding_bytes(&self) -> u64 {
        self.encoder_state_bytes() + self.encoder_memories().map(|memory| memory.forward_scratch).max().unwrap_or(0)
    }

    /// The memory of each part of its encoder, in order.
    pub fn encoder_memories(&self) -> impl Iterator<Item = EncoderMemory> + Clone {
        let encoder = self.architecture.encoder().into_iter();
        encoder.flat_map(move |encoder| (0..encoder.num_parts()).map(move |index| self.memory_of_part(encoder, index)))
    }

    fn memory_of_part(&self, encoder: &Encoder, index: usize) -> EncoderMemory {
        let outline = &encoder.outline;
        let cost = self.cost(Shard::Encoder(index));
        let patches = outline.patches_per_token() as u64;
        let (rows, input_width) = match encoder.part(index).kind {
            PartKind::Stem => (patches, outline.patch_width()),
            PartKind::Block(_) => (patches, outline.hidden_size),
            PartKind::Merger => (1, outline.hidden_size),
        };
        let input = patches * input_width as u64 * F32_BYTES;
        // Making the stem's input takes a second copy of it, and so do the sums that end a block or its gradient.
        let beside_graph = input + patches * INDEX_BYTES_PER_PATCH + outline.output_size as u64 * F32_BYTES;
        EncoderMemory {
            input,
            forward_scratch: rows * cost.inference_bytes + beside_graph,
            backward_scratch: rows * (cost.activation_bytes + cost.forward_bytes.max(cost.backward_bytes))
                + beside_graph,
        }
    }
}

impl Encoder {
    /// The arithmetic of a forward pass of `image` through the part `index`.
    pub fn part_flops(&self, index: usize, image: &PlacedImage) -> u64 {
        let outline = &self.outline;
        let part = self.part(index);
        let num_tokens = image.num_tokens() as u64;
        let num_patches = num_tokens * outline.patches_per_token() as u64;
        let tile_tokens = (image.rows * image.columns) as u64;
        let (rows, tokens_seen) = match (part.kind, outline.window_size) {
            (PartKind::Stem, _) => (num_patches, 0),
            (PartKind::Block(AttentionScope::Window), Some(side)) => {
                (num_patches, tile_tokens.min((side * side) as u64))
            }
            (PartKind::Block(_), _) => (num_patches, tile_tokens),
            (PartKind::Merger, _) => (num_tokens, 0),
        };
        let attention = 4 * (outline.hidden_size * outline.patches_per_token()) as u64 * tokens_seen;
        rows * (2 * part.layout.elements as u64 + attention)
    }

    /// The arithmetic of encoding `image`.
    pub fn flops(&self, image: &PlacedImage) -> u64 {
        (0..self.num_parts()).map(|index| self.part_flops(index, image)).sum()
    }
}

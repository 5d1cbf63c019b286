//! The settings of a pass, and the memory that each token takes under them.

use tidepool_collective::Grid;
use tidepool_model::{EncoderUse, ExpertProjection, Head, Network, Shard};

use crate::context::HeadExchange;
use crate::tree_attention::{AttentionKernel, WINDOW_MASK_BYTES_PER_NODE};
use crate::tree_recurrence::SlicedRecurrence;

pub(crate) const F32_BYTES: u64 = size_of::<f32>() as u64;

/// How a pass takes log-probabilities.
#[derive(Debug, Clone, Copy)]
pub struct PassSettings {
    /// The rollout's temperature.
    pub temperature: f64,
    /// How many rows of the output weights are multiplied at once.
    pub vocabulary_slice: usize,
    /// Whether a layer saves only its input, and runs forward again before it runs backward.
    pub recompute: bool,
    /// Whether the head saves its logits, in place of computing them again going backward.
    pub keep_logits: bool,
    /// Whether tokens go through the experts in their samples' routes. Only the model that sampled them may.
    pub replays_routes: bool,
}

/// The bytes that one layer takes in a pass, for each token of a rank's slice.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LayerMemory {
    /// What its forward stage leaves for its backward stage.
    pub saved: u64,
    /// What its forward stage holds beside that.
    pub training_scratch: u64,
    /// What its forward stage holds if no backward stage follows.
    pub scoring_scratch: u64,
    /// What its backward stage holds beside what was saved.
    pub backward_scratch: u64,
}

impl PassSettings {
    /// About how many bytes each token of a training pass takes at its peak, beside weights and gradients, on each
    /// rank of `grid` that has a slice of it.
    pub fn training_bytes_per_token(&self, network: &Network, grid: Grid) -> u64 {
        let ranks = grid.context_parallel;
        let layers = (0..network.architecture.num_layers()).map(|layer| self.layer_memory(network, layer, ranks));
        let saved: u64 = layers.clone().map(|layer| layer.saved).sum();
        let layer_scratch = layers.map(|layer| layer.backward_scratch).max().unwrap_or(0);
        let scratch = (layer_scratch + expert_exchange_bytes(network, grid.expert_parallel))
            .max(self.head_scratch_per_row(network));
        let logits = if self.keep_logits { logit_bytes_per_row(network) } else { 0 };
        let total = saved + scratch + logits + network.rotary_bytes_per_token() + stream_bytes_per_token(network);
        total.div_ceil(ranks as u64) + image_bytes_per_token(network, saved.div_ceil(ranks as u64))
    }

    /// The memory of `layer`, where `ranks` slice the tokens.
    pub(crate) fn layer_memory(&self, network: &Network, layer: usize, ranks: usize) -> LayerMemory {
        let cost = network.cost(Shard::Layer(layer));
        let mut activations = cost.activation_bytes;
        let mut mixer_scratch = 0;
        if let Some(shape) = network.attention(layer) {
            activations += HeadExchange::padding_per_node(shape, ranks);
            mixer_scratch += HeadExchange::scratch_per_node(shape, ranks);
            if shape.window.is_some() && !AttentionKernel::best_for(network, shape).is_flash() {
                mixer_scratch += WINDOW_MASK_BYTES_PER_NODE * ranks as u64;
            }
        }
        mixer_scratch += network.recurrence(layer).map_or(0, |shape| SlicedRecurrence::scratch_per_node(shape, ranks));
        let scoring_scratch = cost.inference_bytes + mixer_scratch;
        if self.recompute {
            let backward_scratch = activations + cost.forward_bytes.max(cost.backward_bytes) + mixer_scratch;
            let saved = stream_bytes_per_token(network);
            LayerMemory { saved, training_scratch: scoring_scratch, scoring_scratch, backward_scratch }
        } else {
            LayerMemory {
                saved: activations,
                training_scratch: cost.forward_bytes + mixer_scratch,
                scoring_scratch,
                backward_scratch: cost.backward_bytes + mixer_scratch,
            }
        }
    }

    pub(crate) fn head_scratch_per_row(&self, network: &Network) -> u64 {
        Head::scratch_per_row(network, self.vocabulary_slice)
    }
}

/// What a token of an image adds to a training pass, in which the text model saves `text_bytes` for each token.
///
/// An encoder runs before those are saved and after they are freed, so only what it needs beyond them counts.
fn image_bytes_per_token(network: &Network, text_bytes: u64) -> u64 {
    let memories = network.encoder_memories();
    if network.architecture.encoder_use() != EncoderUse::Trained {
        return network.feature_bytes() + network.encoding_bytes().saturating_sub(text_bytes);
    }
    let saved: u64 = memories.clone().map(|memory| memory.input).sum();
    let scratch = network.encoder_state_bytes() + memories.map(|memory| memory.backward_scratch).max().unwrap_or(0);
    3 * network.feature_bytes() + saved + scratch.saturating_sub(text_bytes)
}

/// What dividing the experts among `ranks` adds to a layer's scratch, for each token of the rank that has most.
pub(crate) fn expert_exchange_bytes(network: &Network, ranks: usize) -> u64 {
    let architecture = &network.architecture;
    let Some(counts) = architecture.expert_counts.filter(|_| ranks > 1) else { return 0 };
    // A later round has a first projection of its own, beside the one that is kept.
    let stacks =
        architecture.expert_layers.iter().map(|&layer| network.layout(Shard::Experts(layer, ExpertProjection::Up)));
    let projected =
        stacks.map(|stack| stack.elements / counts.total / architecture.outline.hidden_size).max().unwrap_or(0);
    ranks as u64 * counts.gathered_bytes(architecture.outline.hidden_size)
        + (counts.per_token * projected) as u64 * network.element_bytes()
}

/// The size of one token's residual stream, or of its gradient.
pub(crate) fn stream_bytes_per_token(network: &Network) -> u64 {
    network.architecture.outline.hidden_size as u64 * F32_BYTES
}

/// The size of one row's logits, on any one of the ranks that split the vocabulary.
pub(crate) fn logit_bytes_per_row(network: &Network) -> u64 {
    Head::logits_per_row(network) * F32_BYTES
}

//! The memory that generation takes beside the weights and the KV cache.

use tidepool_kernels::{DevicePageTable, Kernel, TileCapacity};
use tidepool_model::{Head, Network, Shard};

use crate::attention::{FlashPrefill, InPlaceAttention};
use crate::cache::{CachePool, kv_bytes_per_layer};
use crate::graphs::DecodeGraphs;
use crate::images::ImageEncoder;
use crate::limits::EngineLimits;
use crate::request::Sampling;

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// What the attention of one pool's layers holds.
struct AttentionBytes {
    /// Within any one layer.
    in_layer: u64,
    /// For the whole pass.
    in_pass: u64,
}

impl EngineLimits {
    /// The most that generation holds beside the weights and the cache, if no sequence has more than `longest` tokens.
    pub fn scratch_bytes(&self, network: &Network, sampling: &Sampling, longest: usize) -> u64 {
        // A pass encodes its images before it starts, and holds their features to its end.
        let feature_bytes = (self.decode_slots + self.prompt_tokens_per_pass) as u64 * network.feature_bytes();
        let pass_bytes = self.pass_bytes(network, sampling, longest) + feature_bytes;
        let mut bytes =
            pass_bytes.max(ImageEncoder::scratch_bytes(network, *self, longest)) + network.workspace_bytes();
        bytes += network.layer_costs().chain([network.cost(Shard::Head)]).map(|cost| cost.prepared_bytes).sum::<u64>();
        if network.is_on_gpu {
            // While a layer's adapters are joined, they take the room of four more.
            let joined = network.layer_costs().map(|cost| cost.joined_adapter_bytes);
            bytes += joined.clone().sum::<u64>() + 4 * joined.max().unwrap_or(0);
        }
        if InPlaceAttention::suits(network) {
            bytes += self.pools(network).len() as u64 * DevicePageTable::bytes(self.decode_slots, longest);
            if DecodeGraphs::suit(network) {
                // The graphs keep the memory of a decode step, and a pass with prompts in it cannot borrow that.
                let only_decoding = Self { prompt_tokens_per_pass: 0, ..*self };
                bytes += only_decoding.pass_bytes(network, &Sampling { alternatives: 0, ..sampling.clone() }, longest);
            }
        }
        bytes
    }

    /// The most that one pass holds.
    fn pass_bytes(&self, network: &Network, sampling: &Sampling, longest: usize) -> u64 {
        let slots = self.decode_slots as u64;
        let rows = slots + self.prompt_tokens_per_pass as u64;
        let stream_bytes = network.architecture.outline.hidden_size as u64 * F32_BYTES;
        let attention =
            Vec::from_iter(self.pools(network).iter().map(|pool| self.attention_bytes(network, pool, longest)));

        // A layer starts with the stream, the update that the layer before has left, and their sum.
        let per_row = 3 * stream_bytes + network.layer_costs().map(|cost| cost.inference_bytes).max().unwrap_or(0);
        let mixer = attention.iter().map(|bytes| bytes.in_layer).fold(slots * copied_state_bytes(network), u64::max);
        let layer = rows * per_row + mixer;

        let logit_bytes = Head::logits_per_row(network).max(network.vocabulary as u64) * F32_BYTES;
        let per_slot =
            logit_copies(network, sampling) * logit_bytes + stream_bytes + network.cost(Shard::Head).inference_bytes;
        let head = slots * per_slot + rows * stream_bytes;

        let chosen_experts = network.architecture.expert_counts.map_or(0, |counts| counts.per_token as u64);
        let routes = rows * network.architecture.expert_layers.len() as u64 * chosen_experts * size_of::<i16>() as u64;
        let rotations = rows * 2 * network.rotary_bytes_per_token();
        layer.max(head) + attention.iter().map(|bytes| bytes.in_pass).sum::<u64>() + rotations + routes
    }

    fn attention_bytes(&self, network: &Network, pool: &CachePool, longest: usize) -> AttentionBytes {
        let rows = self.decode_slots + self.prompt_tokens_per_pass;
        // Keys and values are copied apart, even where the cache has them as one.
        let token_bytes = 2 * kv_bytes_per_layer(network, pool.shape) / pool.shape.cached_parts() as u64;
        // A chunk's context starts with the window of its first token.
        let context = longest.min(pool.shape.window.map_or(longest, |window| window + self.prompt_tokens_per_pass));
        if let Some(tiles) = InPlaceAttention::tile_shape(pool.shape).filter(|_| InPlaceAttention::suits(network)) {
            let copied = FlashPrefill::most_copied(self.prompt_tokens_per_pass, longest) as u64;
            let in_layer = tiles.scratch_bytes(TileCapacity::new(rows, longest)) + copied * token_bytes;
            // Each chunk that is copied lists the pages of its context.
            let page_lists = self.decode_slots.min(self.prompt_tokens_per_pass) * context * size_of::<i64>();
            return AttentionBytes { in_layer, in_pass: page_lists as u64 };
        }
        // A block of prompt tokens copies its context and has a mask. On a GPU each decoded token copies its own too.
        let group = (pool.shape.heads / pool.shape.kv_heads) as usize;
        let copied_contexts = if network.is_on_gpu { self.decode_slots.max(1 + group) } else { 1 };
        let copies = (copied_contexts * context) as u64 * token_bytes;
        let additive_masks = (self.prompt_tokens_per_pass * context) as u64 * F32_BYTES;
        let boolean_masks = (rows * context) as u64;
        if network.is_on_gpu {
            // There the additive masks are made once, and each decoded token has one, with a list of its pages.
            let of_decoding = (self.decode_slots * context) as u64 * (F32_BYTES + size_of::<i64>() as u64);
            AttentionBytes { in_layer: copies, in_pass: boolean_masks + additive_masks + of_decoding }
        } else {
            AttentionBytes { in_layer: copies + additive_masks, in_pass: boolean_masks }
        }
    }
}

/// What a recurrent step holds for each sequence. Only a GPU's generic twin copies states.
fn copied_state_bytes(network: &Network) -> u64 {
    let copies_states = network.is_on_gpu && !network.kernels.has(Kernel::RecurrentStep);
    network.recurrent_shape().filter(|_| copies_states).map_or(0, |shape| shape.state_bytes())
}

/// How many tensors the size of its logits it takes to sample.
fn logit_copies(network: &Network, sampling: &Sampling) -> u64 {
    if network.kernels.has(Kernel::SampleTokens) && sampling.alternatives == 0 {
        // Ranks join their parts, and a product that is not f32 is widened.
        let is_direct = network.element_bytes() == F32_BYTES || network.kernels.widens(network.kind);
        match (network.process_group.is_alone(), is_direct) {
            (true, true) => 1,
            (true, false) => 2,
            (false, _) => 4,
        }
    } else if sampling.filter().keeps_all() {
        // Logits, log-probabilities, probabilities and their sums.
        4
    } else {
        // Filtering adds a sorted copy with its ids and sums.
        10
    }
}

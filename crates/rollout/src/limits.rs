//! The shapes that generation works in, and the memory that they take.

use tidepool_kernels::{DevicePageTable, Kernel, TileCapacity};
use tidepool_model::{Head, Layer, LayerActivations, Network};

use crate::Sampling;
use crate::attention::{FlashPrefill, InPlaceAttention};
use crate::graphs::DecodeGraphs;

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// The shapes that generation works in.
#[derive(Debug, Clone, Copy)]
pub struct EngineLimits {
    /// How many completions are in progress at once.
    pub decode_slots: usize,
    /// How many tokens the KV cache holds.
    pub kv_cache_tokens: usize,
    /// How many prompt tokens one pass takes, beside the tokens being decoded.
    pub prompt_tokens_per_pass: usize,
}

impl EngineLimits {
    /// The size of one token's keys and values.
    pub fn kv_bytes_per_token(network: &Network) -> u64 {
        network.architecture.num_hidden_layers as u64 * kv_bytes_per_layer(network)
    }

    /// The size of a KV cache for `tokens`.
    pub fn cache_bytes(network: &Network, tokens: usize) -> u64 {
        (tokens + spare_pages(network)) as u64 * Self::kv_bytes_per_token(network)
    }

    /// How many tokens a KV cache of `bytes` holds.
    pub fn cache_tokens(network: &Network, bytes: u64) -> usize {
        ((bytes / Self::kv_bytes_per_token(network)) as usize).saturating_sub(spare_pages(network))
    }

    /// The most that generation holds beside the weights and the cache, if no sequence has more than `longest` tokens.
    pub fn scratch_bytes(&self, network: &Network, sampling: &Sampling, longest: usize) -> u64 {
        let mut bytes = self.pass_bytes(network, sampling, longest) + network.workspace_bytes();
        if network.is_on_gpu {
            // While a layer's adapters are joined, they take the room of four more.
            bytes += (network.architecture.num_hidden_layers as u64 + 4) * Layer::joined_adapter_bytes(network);
        }
        if InPlaceAttention::shape_for(network).is_some() {
            bytes += DevicePageTable::bytes(self.decode_slots, longest);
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
        let shape = &network.architecture;
        let slots = self.decode_slots as u64;
        let rows = slots + self.prompt_tokens_per_pass as u64;
        let per_row = LayerActivations::bytes_per_token(network) + Layer::forward_scratch_per_token(network);
        let (attention, masks) = self.attention_bytes(network, longest);
        let layer = rows * per_row + attention;

        let logit_bytes = Head::logits_per_row(network).max(network.vocabulary as u64) * F32_BYTES;
        let head = slots * logit_copies(network, sampling) * logit_bytes
            + (3 * slots + rows) * shape.hidden_size as u64 * F32_BYTES;
        let rotations = rows * 4 * shape.head_dim as u64 * F32_BYTES;
        layer.max(head) + masks + rotations
    }

    /// What attention holds in a layer, and what it keeps for the whole pass.
    fn attention_bytes(&self, network: &Network, longest: usize) -> (u64, u64) {
        let rows = self.decode_slots + self.prompt_tokens_per_pass;
        if let Some(tiles) = InPlaceAttention::shape_for(network) {
            let copied = FlashPrefill::most_copied(self.prompt_tokens_per_pass, longest) as u64;
            let in_layer = tiles.scratch_bytes(TileCapacity::new(rows, longest)) + copied * kv_bytes_per_layer(network);
            // Each chunk that is copied lists the pages of its context.
            let page_lists = self.decode_slots.min(self.prompt_tokens_per_pass) * longest * size_of::<i64>();
            return (in_layer, page_lists as u64);
        }
        // A block of prompt tokens copies its context and has a mask. On a GPU each decoded token copies its own too.
        let group = (network.heads() / network.kv_heads()) as usize;
        let copied_contexts = if network.is_on_gpu { self.decode_slots.max(1 + group) } else { 1 };
        let copies = (copied_contexts * longest) as u64 * kv_bytes_per_layer(network);
        let additive_masks = (self.prompt_tokens_per_pass * longest) as u64 * F32_BYTES;
        let boolean_masks = (rows * longest) as u64;
        if network.is_on_gpu {
            // There the additive masks are made once, and each decoded token has one, with a list of its pages.
            let of_decoding = (self.decode_slots * longest) as u64 * (F32_BYTES + size_of::<i64>() as u64);
            (copies, boolean_masks + additive_masks + of_decoding)
        } else {
            (copies + additive_masks, boolean_masks)
        }
    }
}

/// The pages of a KV cache beyond its tokens. The rows that only pad a CUDA graph write to one.
pub(crate) fn spare_pages(network: &Network) -> usize {
    usize::from(network.is_on_gpu)
}

fn kv_bytes_per_layer(network: &Network) -> u64 {
    2 * (network.kv_heads() * network.architecture.head_dim) as u64 * network.element_bytes()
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

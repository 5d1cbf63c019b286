//! The shapes that generation works in, and the size of its KV cache.

use tidepool_model::{AttentionShape, Network};

use crate::cache::{CachePool, StatePool, kv_bytes_per_layer};

/// Pages are numbered in i32.
const MOST_TOKENS: usize = i32::MAX as usize - 1;
/// For this many decode slots, one more recurrent state is kept for a prefix that later sequences may share.
const SLOTS_PER_SPARE_STATE: usize = 8;

/// The shapes that generation works in.
#[derive(Debug, Clone, Copy)]
pub struct EngineLimits {
    /// How many completions are in progress at once.
    pub decode_slots: usize,
    /// How many tokens those may have in all. Layers with a sliding window hold only a share of them.
    pub kv_cache_tokens: usize,
    /// How many prompt tokens one pass takes, beside the tokens being decoded.
    pub prompt_tokens_per_pass: usize,
    /// The longest sequence that is expected. It decides only that share, and longer ones still run.
    pub usual_longest: usize,
    /// The most that weights, cache and scratch may take together. Weights beyond that are streamed from a lower tier.
    /// With `None`, all of them are on the device.
    pub memory_bytes: Option<u64>,
}

impl EngineLimits {
    /// The size of one token's keys and values in all the layers.
    pub fn kv_bytes_per_token(network: &Network) -> u64 {
        let shapes = network.cached_shapes().into_iter();
        shapes.map(|(shape, layers)| layers as u64 * kv_bytes_per_layer(network, shape)).sum::<u64>().max(1)
    }

    /// The size of the KV cache, with any recurrent states.
    pub fn cache_bytes(&self, network: &Network) -> u64 {
        self.pools(network).iter().map(|pool| pool.bytes(network)).sum::<u64>() + self.state_bytes(network)
    }

    /// The size of the recurrent states. It grows with the decode slots, and not with the tokens.
    pub fn state_bytes(&self, network: &Network) -> u64 {
        self.state_pool(network).map_or(0, |pool| pool.bytes(network))
    }

    /// The recurrent states, if `network` has any.
    pub(crate) fn state_pool(&self, network: &Network) -> Option<StatePool> {
        Some(StatePool {
            shape: network.recurrent_shape()?,
            layers: network.architecture.recurrent_layers.len(),
            slots: self.decode_slots + self.decode_slots.div_ceil(SLOTS_PER_SPARE_STATE),
        })
    }

    /// The most `kv_cache_tokens` whose cache fits in `bytes`, with the other limits as they are.
    pub fn cache_tokens_in(&self, network: &Network, bytes: u64) -> usize {
        let has_full_attention = network.cached_shapes().iter().any(|(shape, _)| shape.window.is_none());
        // Once every window is as large as it can be, more tokens cost nothing, so this bound ends the search.
        let most_in_use = self.decode_slots.saturating_mul(network.architecture.max_positions);
        let mut fitting = 0;
        let mut most = if has_full_attention { MOST_TOKENS } else { most_in_use.min(MOST_TOKENS) };
        while fitting < most {
            let kv_cache_tokens = (fitting + most).div_ceil(2);
            if (Self { kv_cache_tokens, ..*self }).cache_bytes(network) <= bytes {
                fitting = kv_cache_tokens;
            } else {
                most = kv_cache_tokens - 1;
            }
        }
        fitting
    }

    /// The parts of the KV cache.
    pub(crate) fn pools(&self, network: &Network) -> Vec<CachePool> {
        let mut window_indices = 0..;
        let pool = |(shape, layers): (AttentionShape, usize)| CachePool {
            shape,
            layers,
            tokens: shape.window.map_or(self.kv_cache_tokens, |window| self.window_tokens(window)),
            window_index: shape.window.and_then(|_| window_indices.next()),
        };
        network.cached_shapes().into_iter().map(pool).collect()
    }

    /// How many tokens the layers with a sliding `window` hold.
    fn window_tokens(&self, window: usize) -> usize {
        // Sequences in progress are about half as long as they will be, and each needs a whole window.
        let share = 2.0 * window as f64 / self.usual_longest.max(1) as f64;
        let for_one_sequence = window.saturating_add(self.prompt_tokens_per_pass);
        let for_every_slot = self.decode_slots.saturating_mul(window).saturating_add(self.prompt_tokens_per_pass);
        let wanted = (self.kv_cache_tokens as f64 * share) as usize;
        wanted.min(for_every_slot).max(for_one_sequence).min(self.kv_cache_tokens)
    }
}

//! The work of generating a round in which every completion runs to the limit, from its counts alone.

use bevy_ecs::prelude::Component;
use tidepool_model::{AttentionShape, Network, Shard};

use crate::cache::kv_bytes_per_layer;
use crate::demand::Demand;
use crate::limits::EngineLimits;
use crate::streaming::StreamedShards;

/// How a round is expected to go through an engine.
#[derive(Component, Debug, Clone, Copy)]
pub struct DecodeEstimate {
    /// The passes that decode.
    pub passes: f64,
    /// The completions that advance in each, on average.
    pub concurrency: f64,
    /// What keeps that from being higher.
    pub limit: ConcurrencyLimit,
    /// The tokens that go through the layers: prompts, completions, and what is computed again after a preemption.
    pub computed_tokens: f64,
    pub(crate) sampled_tokens: f64,
    /// The mean length of a sequence while it is decoded.
    pub(crate) mean_context: f64,
    /// The tokens of the KV cache that all the passes read together.
    pub(crate) read_tokens: f64,
    pub(crate) limits: EngineLimits,
}

/// What bounds how many completions are decoded at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConcurrencyLimit {
    /// The round has no more.
    Completions,
    /// The decode slots.
    Slots,
    /// The KV cache.
    Cache,
}

impl DecodeEstimate {
    /// For completions of `new_tokens` each.
    pub fn new(demand: Demand, new_tokens: usize, limits: EngineLimits) -> Self {
        let completions = demand.completions.max(1) as f64;
        let slots = (limits.decode_slots as f64).min(completions);
        let cache_tokens = limits.kv_cache_tokens as f64;
        let longest_prompt = demand.longest.saturating_sub(new_tokens) as f64;
        let new_tokens = new_tokens as f64;
        let sampled_tokens = completions * new_tokens;

        // A group holds its prompt once, so each completion has only a part of one.
        let own_prompt = (demand.given_tokens as f64 / completions).min(longest_prompt);
        let read_tokens = sampled_tokens * (own_prompt + new_tokens / 2.0);
        let full_length = own_prompt + new_tokens;
        // Up to this length the cache holds a sequence for every slot.
        let crowded_length = (cache_tokens / slots).clamp(own_prompt, full_length);
        let roomy_passes = (completions / slots).ceil() * (crowded_length - own_prompt);
        // From then on the scheduler keeps the cache full, and each pass reads all of it.
        let crowded_reads = completions * (full_length.powi(2) - crowded_length.powi(2)) / 2.0;
        let passes = (roomy_passes + crowded_reads / cache_tokens).max(1.0);

        // The further the slots' sequences outgrow the cache, the more of them are preempted. Against the scheduler's
        // counts, about half of that overflow is computed again.
        let overflow = 1.0 - crowded_length / full_length;
        let recomputed_share = overflow / 2.0;

        let limit = if overflow > 0.0 {
            ConcurrencyLimit::Cache
        } else if slots < completions {
            ConcurrencyLimit::Slots
        } else {
            ConcurrencyLimit::Completions
        };
        Self {
            passes,
            concurrency: sampled_tokens / passes,
            limit,
            computed_tokens: completions * full_length * (1.0 + recomputed_share),
            sampled_tokens,
            mean_context: longest_prompt + new_tokens / 2.0,
            read_tokens,
            limits,
        }
    }

    /// The arithmetic of the round.
    pub fn flops(&self, network: &Network) -> u64 {
        let mean_position = (self.mean_context as usize).saturating_sub(1);
        let per_token = (network.projection_flops(1) + network.attention_flops([mean_position].into_iter())) as f64;
        let head = self.sampled_tokens * network.forward_flops(Shard::Head, 1) as f64;
        (self.computed_tokens * per_token + head) as u64
    }

    /// The bytes of the `streamed` shards that its passes copy to the device.
    pub(crate) fn streamed_bytes(&self, network: &Network, streamed: &StreamedShards) -> u64 {
        let prompt_tokens_per_pass = self.limits.prompt_tokens_per_pass.max(1) as f64;
        let prompt_passes = ((self.computed_tokens - self.sampled_tokens) / prompt_tokens_per_pass).ceil();
        let of_prompts = prompt_passes * streamed.bytes_per_pass(network, prompt_tokens_per_pass);
        (of_prompts + self.passes * streamed.bytes_per_pass(network, self.concurrency)) as u64
    }

    /// The bytes of weights and of the cache that its passes read. A recurrent state is written as well.
    pub fn read_bytes(&self, network: &Network) -> u64 {
        let layers =
            network.architecture.shards().filter(|shard| matches!(shard, Shard::Layer(_) | Shard::Experts(..)));
        let layer_bytes: f64 = layers.map(|shard| network.bytes_used(shard, self.concurrency)).sum();
        // A token's product with each weight of the head counts as two operations. The embeddings are only looked up.
        let head_bytes = network.forward_flops(Shard::Head, 1) / 2 * network.element_bytes();
        let weight_bytes = self.passes * (layer_bytes + head_bytes as f64);
        let of_layers = |(shape, layers): (AttentionShape, usize)| {
            let within_window = shape.window.map_or(f64::INFINITY, |window| self.sampled_tokens * window as f64);
            self.read_tokens.min(within_window) * (layers as u64 * kv_bytes_per_layer(network, shape)) as f64
        };
        let slot_bytes = self.limits.state_pool(network).map_or(0, |pool| pool.slot_bytes(network));
        let state_bytes = 2.0 * self.sampled_tokens * slot_bytes as f64;
        (weight_bytes + state_bytes + network.cached_shapes().into_iter().map(of_layers).sum::<f64>()) as u64
    }
}

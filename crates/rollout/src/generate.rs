//! The stages of a generation job. The KV cache lives only as long as the job, so it cannot outlive its weights.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity, Name};
use tch::{Kind, Tensor};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{Layer, LayerActivations, Model, Network};
use tidepool_world::{Access, Footprint, ResourceKind, Stage, WeightVersion};

use crate::{Engine, Sampling};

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
        cache_shape(network, 1).iter().product::<i64>() as u64 * network.element_bytes()
    }

    /// The most that a pass holds beside the weights and the cache, if no sequence has more than `longest` tokens.
    pub fn scratch_bytes(&self, network: &Network, sampling: &Sampling, longest: usize) -> u64 {
        let (shape, word) = (&network.architecture, size_of::<f32>() as u64);
        let (slots, prompt_tokens, longest) =
            (self.decode_slots as u64, self.prompt_tokens_per_pass as u64, longest as u64);
        let per_token = LayerActivations::bytes_per_token(network) + Layer::forward_scratch_per_token(network);
        // A block of prompt tokens copies its context and has a mask. On a GPU each decoded token copies its own too.
        let copied_contexts = if network.is_on_gpu {
            slots.max(1 + (shape.num_attention_heads / shape.num_key_value_heads) as u64)
        } else {
            1
        };
        let context_bytes = longest * Self::kv_bytes_per_token(network) / shape.num_hidden_layers as u64;
        let layer =
            (slots + prompt_tokens) * per_token + copied_contexts * context_bytes + prompt_tokens * longest * word;
        // Logits, log-probabilities, probabilities and their sums. Filtering adds a sorted copy with its ids and sums.
        let copies = if sampling.top_k.is_some() || sampling.top_p < 1.0 { 10 } else { 4 };
        let head = slots * copies * network.vocabulary as u64 * word
            + (4 * slots + prompt_tokens) * shape.hidden_size as u64 * word;
        let whole_pass = (slots + prompt_tokens) * (longest + 4 * shape.head_dim as u64 * word);
        layer.max(head) + whole_pass + network.workspace_bytes()
    }
}

/// Feeds an engine until its work is done, and outputs the result. It is called again if its job is retried.
pub type Driver = Arc<dyn Fn(&mut Engine<'_>, &mut StageContext<'_>) -> Result<()> + Send + Sync>;

/// The most that a driver asks of its engine.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    /// All the tokens of all the sequences.
    pub tokens: usize,
    /// Those among them that are given, and not sampled.
    pub given_tokens: usize,
    /// The tokens of the longest sequence, which the cache has room for.
    pub longest: usize,
    /// The sequences.
    pub completions: usize,
}

impl Demand {
    /// That of `group_size` completions of each prompt.
    pub fn of_groups(prompt_lengths: &[usize], group_size: usize, max_new_tokens: usize) -> Self {
        let (given_tokens, completions) = (prompt_lengths.iter().sum(), prompt_lengths.len() * group_size);
        let longest = prompt_lengths.iter().max().unwrap_or(&0) + max_new_tokens;
        Self {
            tokens: completions.saturating_mul(max_new_tokens).saturating_add(given_tokens),
            given_tokens,
            longest,
            completions,
        }
    }
}

/// A job's worth of generation.
#[derive(Clone)]
pub struct Generation {
    /// The model to sample from.
    pub model: Model,
    /// What is generated.
    pub driver: Driver,
    /// How much of it there may be.
    pub demand: Demand,
    /// The way of sampling that takes the most memory.
    pub sampling: Sampling,
    /// The shapes to work in.
    pub limits: EngineLimits,
}

struct AllocateCache {
    cache: Entity,
    shape: [i64; 5],
    kind: Kind,
}

struct Generate {
    generation: Generation,
    cache: Entity,
}

impl Generation {
    /// Spawns a KV cache for weights of `version`, and returns the stages that run the driver.
    pub fn stages(mut self, commands: &mut Commands, version: WeightVersion) -> [Stage; 2] {
        let network = self.model.network.clone();
        let Demand { tokens: most_tokens, given_tokens, longest, completions } = self.demand;
        // Beyond this, pages would only keep what finished sequences left behind.
        let pages = self.limits.kv_cache_tokens.min(most_tokens).min(longest.saturating_mul(self.limits.decode_slots));
        self.limits.kv_cache_tokens = pages;

        let footprint =
            Footprint::new(ResourceKind::KV_CACHE, pages as u64 * EngineLimits::kv_bytes_per_token(&network));
        let cache = commands.spawn((Name::new("KV cache"), footprint, version)).id();
        let flops = network
            .architecture
            .shards()
            .map(|shard| network.forward_flops(shard, most_tokens))
            .fold(0, u64::saturating_add);
        let used = EngineLimits {
            decode_slots: self.limits.decode_slots.min(completions),
            // A sequence that was set aside may have to be computed again in full.
            prompt_tokens_per_pass: self.limits.prompt_tokens_per_pass.min(if pages < most_tokens {
                most_tokens
            } else {
                given_tokens
            }),
            ..self.limits
        };
        let (weights, scratch_bytes) =
            (self.model.all_resources(), used.scratch_bytes(&network, &self.sampling, longest));
        [
            Stage::new(AllocateCache { cache, shape: cache_shape(&network, pages), kind: network.kind })
                .needs(Access::Create, [cache]),
            Stage::new(Generate { generation: self, cache })
                .needs(Access::Read, weights)
                .needs(Access::Consume, [cache])
                .costs(flops, scratch_bytes),
        ]
    }
}

fn cache_shape(network: &Network, pages: usize) -> [i64; 5] {
    let architecture = &network.architecture;
    [architecture.num_hidden_layers as i64, 2, pages as i64, network.kv_heads(), architecture.head_dim]
}

/// Registers the kernels of generation.
pub fn register_kernels(app: &mut App) {
    app.register_kernel(allocate_cache).register_kernel(generate);
}

fn allocate_cache(stage: &AllocateCache, context: &mut StageContext<'_>) -> Result<()> {
    context.create(stage.cache, Tensor::empty(stage.shape, (stage.kind, context.device())))
}

fn generate(Generate { generation, cache }: &Generate, context: &mut StageContext<'_>) -> Result<()> {
    let Generation { model, driver, limits, .. } = generation;
    let mut engine = Engine::new(model, &context.tensor_mut(*cache)?, *limits, context)?;
    driver(&mut engine, context)?;
    context.metrics().add("timing/generate_flops", engine.flops() as f64);
    Ok(())
}

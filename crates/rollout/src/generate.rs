//! The stages of a generation job. The KV cache lives only as long as the job, so it cannot outlive its weights.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity, Name};
use tch::{Kind, Tensor};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{Model, Network};
use tidepool_world::{Access, Footprint, ResourceKind, Stage, WeightVersion};

use crate::limits::spare_pages;
use crate::{DecodeEstimate, Engine, EngineLimits, Sampling};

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
    /// How it would go if every completion ran to the limit.
    pub fn estimate(&self) -> DecodeEstimate {
        DecodeEstimate::new(self.demand, self.sampling.max_new_tokens, self.limits)
    }

    /// Spawns a KV cache for weights of `version`, and returns the stages that run the driver.
    pub fn stages(mut self, commands: &mut Commands, version: WeightVersion) -> [Stage; 2] {
        let network = self.model.network.clone();
        let estimate = self.estimate();
        let Demand { tokens: most_tokens, given_tokens, longest, completions } = self.demand;
        // Beyond this, pages would only keep what finished sequences left behind.
        let pages = self.limits.kv_cache_tokens.min(most_tokens).min(longest.saturating_mul(self.limits.decode_slots));
        self.limits.kv_cache_tokens = pages;
        self.limits.decode_slots = self.limits.decode_slots.min(completions).max(1);

        let footprint = Footprint::new(ResourceKind::KV_CACHE, EngineLimits::cache_bytes(&network, pages));
        let cache = commands.spawn((Name::new("KV cache"), footprint, version)).id();
        let used = EngineLimits {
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
                .costs(estimate.flops(&network), scratch_bytes)
                .rereads(estimate.read_bytes(&network)),
        ]
    }
}

fn cache_shape(network: &Network, tokens: usize) -> [i64; 5] {
    let pages = tokens + spare_pages(network);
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
    let Generation { model, driver, limits, demand, .. } = generation;
    let mut engine = Engine::new(model, &context.tensor_mut(*cache)?, *limits, demand.longest, context)?;
    driver(&mut engine, context)?;
    context.metrics().add("timing/generate_flops", engine.flops() as f64);
    Ok(())
}

//! The stages of a generation job. The KV cache lives only as long as the job, so it cannot outlive its weights.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity, Name};
use tch::{Kind, Tensor};
use tidepool_algorithm::RouteShape;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{ENCODED_IMAGES, Model};
use tidepool_world::{Access, Footprint, ResourceKind, Stage, WeightVersion};

use crate::cache::{CachePool, StatePool};
use crate::decoder::Decoder;
use crate::demand::Demand;
use crate::engine::Engine;
use crate::estimate::DecodeEstimate;
use crate::images::ImageEncoder;
use crate::limits::EngineLimits;
use crate::request::Sampling;
use crate::states::StateCache;
use crate::streaming::{StreamedShards, WeightStream};

/// Feeds an engine until its work is done, and outputs the result. It is called again if its job is retried.
pub type Driver = Arc<dyn Fn(&mut Engine<'_>, &mut StageContext<'_>) -> Result<()> + Send + Sync>;

/// A job's worth of generation.
#[derive(Clone)]
pub struct Generation {
    /// The model to sample from.
    pub model: Model,
    /// What is generated.
    pub driver: Driver,
    /// How much of it there may be.
    pub demand: Demand,
    /// How much of that the driver waits for. It decides only the estimate of time.
    pub awaited: Demand,
    /// The way of sampling that takes the most memory.
    pub sampling: Sampling,
    /// The shapes to work in.
    pub limits: EngineLimits,
    /// The shape of the model's routes through its experts, if completions are to carry them.
    pub recorded_routes: Option<RouteShape>,
    /// Whether the model's frozen encoder keeps the features of the job's images, for the passes that follow in the step.
    pub keeps_image_features: bool,
    /// The arithmetic of encoding the images that are known to come.
    pub image_flops: u64,
}

struct AllocateCache {
    cache: Entity,
    /// By pool.
    shapes: Vec<[i64; 5]>,
    states: Option<StatePool>,
    kind: Kind,
}

struct Generate {
    generation: Generation,
    pools: Vec<CachePool>,
    streamed: StreamedShards,
    cache: Entity,
}

impl Generation {
    /// How it would go if every completion ran to the limit.
    pub fn estimate(&self) -> DecodeEstimate {
        DecodeEstimate::new(self.awaited, self.sampling.max_new_tokens, self.limits)
    }

    /// Spawns a KV cache for weights of `version`, and returns the stages that run the driver.
    pub fn stages(mut self, commands: &mut Commands, version: WeightVersion) -> [Stage; 2] {
        let network = self.model.network.clone();
        let estimate = self.estimate();
        let Demand { tokens: most_tokens, given_tokens, longest, completions } = self.demand;
        // Beyond this, pages would only keep what finished sequences left behind.
        let pages = self.limits.kv_cache_tokens.min(most_tokens).min(longest.saturating_mul(self.limits.decode_slots));
        let mut pools = self.limits.pools(&network);
        pools.iter_mut().for_each(|pool| pool.tokens = pool.tokens.min(pages));
        self.limits.kv_cache_tokens = pages;
        self.limits.decode_slots = self.limits.decode_slots.min(completions).max(1);

        let states = self.limits.state_pool(&network);
        let page_bytes: u64 = pools.iter().map(|pool| pool.bytes(&network)).sum();
        let cache_bytes = page_bytes + self.limits.state_bytes(&network);
        let footprint = Footprint::new(ResourceKind::KV_CACHE, cache_bytes);
        let name = if states.is_some() { "KV cache and recurrent states" } else { "KV cache" };
        let cache = commands.spawn((Name::new(name), footprint, version)).id();
        // A sequence that was set aside for want of pages may have to be computed again in full.
        let may_run_out = pools.iter().any(|pool| pool.tokens < most_tokens);
        let most_prompt_tokens = if may_run_out { most_tokens } else { given_tokens };
        let prompt_tokens_per_pass = self.limits.prompt_tokens_per_pass.min(most_prompt_tokens);
        let used = EngineLimits { prompt_tokens_per_pass, ..self.limits };
        let scratch_bytes = used.scratch_bytes(&network, &self.sampling, longest);

        let weight_room = self.limits.memory_bytes.map(|bytes| bytes.saturating_sub(cache_bytes + scratch_bytes));
        let streamed = weight_room.map(|bytes| StreamedShards::within(&network, bytes)).unwrap_or_default();
        let scratch_bytes = scratch_bytes + streamed.buffer_bytes(&network);
        let streamed_bytes = estimate.streamed_bytes(&network, &streamed);
        let fetched = Vec::from_iter(streamed.shards().map(|shard| self.model.weights.get(shard)));
        let mut resident = self.model.all_resources();
        resident.retain(|resource| !fetched.contains(resource));

        let flops = estimate.flops(&network) + self.image_flops;
        let shapes = pools.iter().map(|pool| pool.tensor_shape(&network)).collect();
        [
            Stage::new(AllocateCache { cache, shapes, states, kind: network.kind }).needs(Access::Create, [cache]),
            Stage::new(Generate { generation: self, pools, streamed, cache })
                .needs(Access::Read, resident)
                .fetches(fetched, streamed_bytes)
                .needs(Access::Consume, [cache])
                .costs(flops, scratch_bytes)
                .rereads(estimate.read_bytes(&network)),
        ]
    }
}

/// Registers the kernels of generation.
pub fn register_kernels(app: &mut App) {
    app.register_kernel(allocate_cache).register_kernel(generate);
}

fn allocate_cache(stage: &AllocateCache, context: &mut StageContext<'_>) -> Result<()> {
    let options = (stage.kind, context.device());
    let mut tensors = Vec::from_iter(stage.shapes.iter().map(|shape| Tensor::empty(shape, options)));
    tensors.extend(stage.states.iter().flat_map(|pool| pool.allocate(stage.kind, context.device())));
    context.create(stage.cache, tensors)
}

fn generate(Generate { generation, pools, streamed, cache }: &Generate, context: &mut StageContext<'_>) -> Result<()> {
    let Generation { model, driver, limits, demand, recorded_routes, .. } = generation;
    let tensors = Vec::from_iter(context.write(*cache)?.tensors.iter().map(Tensor::shallow_clone));
    let states = limits.state_pool(&model.network).map(|pool| StateCache::view(pool, &tensors[pools.len()..]));
    let stream = WeightStream::start(model, streamed, context)?;
    let decoder = Decoder::view(model, pools, &tensors, states, *recorded_routes, stream, context)?;
    let kept_features = model.frozen_encoder.as_ref().filter(|_| generation.keeps_image_features);
    let encoder = ImageEncoder::view(model, kept_features.map(|encoder| encoder.features.clone()), *limits, context)?;
    let mut engine = Engine::new(decoder, encoder, *limits, demand.longest);
    driver(&mut engine, context)?;
    if let Some(count) = engine.encoded_images() {
        context.metrics().add(ENCODED_IMAGES, count as f64);
    }
    context.metrics().add("timing/generate_flops", engine.flops() as f64);
    if engine.streamed_bytes() > 0 {
        context.metrics().add("memory/streamed_bytes", engine.streamed_bytes() as f64);
    }
    Ok(())
}

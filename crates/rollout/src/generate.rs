//! The stages of a generation job. The KV cache lives only as long as the job, so it cannot outlive its weights.

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity, Name};
use tch::{Kind, Tensor};
use tidepool_config::input_error;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{Layer, LayerActivations, Model, Network};
use tidepool_world::{Access, Footprint, ResourceKind, Stage, WeightVersion};

use crate::engine::Engine;
use crate::{Request, Sampling, Scheduler};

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

/// Completions to generate.
#[derive(Debug, Clone)]
pub struct Generation {
    /// The model to sample from.
    pub model: Model,
    /// The prompts, each of which fits the cache with its longest completion.
    pub requests: Vec<Request>,
    /// How to sample.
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
    /// Spawns a KV cache for weights of `version`, and returns stages that output [`Completions`](crate::Completions).
    pub fn stages(mut self, commands: &mut Commands, version: WeightVersion) -> [Stage; 2] {
        let network = self.model.network.clone();
        let lengths = self
            .requests
            .iter()
            .map(|request| request.prompt.len() + request.keys.len() * self.sampling.max_new_tokens);
        let most_tokens = lengths.fold(0, usize::saturating_add);
        // Beyond this, pages would only keep what finished sequences left behind.
        let longest =
            self.requests.iter().map(|request| request.prompt.len()).max().unwrap_or(0) + self.sampling.max_new_tokens;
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
        let completions = self.requests.iter().map(|request| request.keys.len()).sum();
        let prompt_tokens = self.requests.iter().map(|request| request.prompt.len()).sum::<usize>();
        let used = EngineLimits {
            decode_slots: self.limits.decode_slots.min(completions),
            // A sequence that was set aside may have to be computed again in full.
            prompt_tokens_per_pass: self.limits.prompt_tokens_per_pass.min(if pages < most_tokens {
                most_tokens
            } else {
                prompt_tokens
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
    [architecture.num_hidden_layers as i64, 2, pages as i64, architecture.num_key_value_heads, architecture.head_dim]
}

/// Registers the kernels of generation.
pub fn register_kernels(app: &mut App) {
    app.register_kernel(allocate_cache).register_kernel(generate);
}

fn allocate_cache(stage: &AllocateCache, context: &mut StageContext<'_>) -> Result<()> {
    context.create(stage.cache, Tensor::empty(stage.shape, (stage.kind, context.device())))
}

fn generate(Generate { generation, cache }: &Generate, context: &mut StageContext<'_>) -> Result<()> {
    let Generation { model, requests, sampling, limits } = generation;
    let embedded = model.network.architecture.vocab_size;
    if let Some(id) = requests.iter().flat_map(|request| &request.prompt).find(|&&id| i64::from(id) >= embedded) {
        return Err(input_error!(
            "a prompt has token {id}, but the model embeds only {embedded}; use the model's own tokenizer"
        ));
    }
    let mut engine = Engine::new(model, &context.tensor_mut(*cache)?, context)?;
    let mut scheduler = Scheduler::new(requests, sampling, *limits);
    while let Some(pass) = scheduler.plan() {
        context.keep_going()?;
        let draws = engine.run(&pass, sampling)?;
        scheduler.apply(&draws);
    }
    context.output(scheduler.into_completions());
    Ok(())
}

//! The sizes that change rounding. Those that the config leaves open are chosen to suit the budget.

use tidepool_collective::Grid;
use tidepool_config::Run;
use tidepool_model::{Network, Shard};
use tidepool_rollout::{EngineLimits, StreamedShards};
use tidepool_train::PassSettings;
use tidepool_world::ResourceKind;

use crate::grid::gradient_slices;
use crate::inputs::{Inputs, Task};

/// Below this, matrix products are slow enough that recomputing in larger micro-batches is the better way.
const FEWEST_EFFICIENT_TOKENS: usize = 256;
const FEWEST_TOKENS: usize = 32;
/// With memory to spare, micro-batches grow to at most this, so that fewer groups are split between two.
const ROOMY_TOKENS: usize = 2048;
const ROOMY_BYTES: u64 = 3 << 29;
/// This many tokens keep a GPU busy, so a pass of generation takes no more prompt tokens.
const GPU_TOKENS: usize = 4096;
const ROOMY_GPU_TOKENS: usize = 2 * GPU_TOKENS;
/// The decode slots of a small card. With fewer, a GPU spends its time reading weights.
const FEWEST_GPU_SLOTS: usize = 256;
/// On a CPU, the rest of memory is better left to others. A GPU's KV cache may take all that is free.
const CPU_CACHE_BYTES: u64 = 1 << 30;
/// A GPU's cache leaves one part in this many of the budget, so that its size still fits on a day when less is free.
const GPU_SLACK_DIVISOR: u64 = 64;
/// With a cache this many times the size of the weights, a full pass spends little of its time reading weights. A larger
/// cache would gain less than it costs to offload the training state in every step.
const AMPLE_CACHE_OVER_WEIGHTS: u64 = 8;
/// How many times as long as the sample's longest a prompt may be. A run takes the first that fits.
pub const PROMPT_HEADROOMS: [usize; 2] = [8, 2];
/// The master weights and AdamW's two moments.
const OPTIMIZER_BYTES_PER_WEIGHT: u64 = 3 * F32_BYTES;
const NARROWEST_SLICE: usize = 64;
const F32_BYTES: u64 = size_of::<f32>() as u64;

/// The sizes that the run works in.
#[derive(Debug, Clone, Copy)]
pub struct Shapes {
    pub micro_batch_tokens: usize,
    /// How many rows of the output weights are multiplied at once.
    pub vocabulary_slice: usize,
    /// Whether a layer saves only its input, and runs forward again in the backward pass.
    pub recompute: bool,
    /// Whether the head saves its logits for the backward pass.
    pub keep_logits: bool,
    pub engine: EngineLimits,
    /// Whether ranks sum their gradients once an update.
    pub reduce_once: bool,
}

impl Shapes {
    /// The largest shapes that should suit the budget: weights and gradients stay put while micro-batches run, if they
    /// can.
    pub fn for_budget(inputs: &Inputs) -> Self {
        let Inputs { run, hardware, .. } = inputs;
        let network = &*inputs.network_of(0);
        let grid = hardware.mesh.grid;
        let usual_tokens = if network.is_on_gpu { GPU_TOKENS } else { 1024 };
        let budget_bytes = hardware.budget.device_bytes;
        let longest = inputs.longest_sequence();
        let beside_gradients =
            budget_bytes.saturating_sub(training_state_bytes(network, grid) + network.workspace_bytes());

        let mut shapes = Self::smallest(inputs);
        shapes.vocabulary_slice = run.train.vocabulary_slice.unwrap_or(if network.is_on_gpu { 16384 } else { 2048 });
        let tokens_in = |bytes: u64, recompute| {
            let tokens = bytes / Self { recompute, ..shapes }.training_bytes_per_token(inputs);
            usize::try_from(tokens).unwrap_or(usize::MAX) / FEWEST_TOKENS * FEWEST_TOKENS
        };
        let wanted_tokens = run.train.micro_batch_tokens.unwrap_or(FEWEST_EFFICIENT_TOKENS).max(longest);
        let recompute = run.train.recompute.unwrap_or(tokens_in(beside_gradients, false) < wanted_tokens);
        let tokens = match tokens_in(beside_gradients, recompute) {
            // Gradients will stream whatever the size, and each micro-batch moves them all.
            ..FEWEST_EFFICIENT_TOKENS => tokens_in(budget_bytes / 4, recompute),
            tokens => tokens,
        };
        shapes.recompute = recompute;
        shapes.micro_batch_tokens = run.train.micro_batch_tokens.unwrap_or(tokens.clamp(FEWEST_TOKENS, usual_tokens));

        shapes.with_engine_for_budget(inputs)
    }

    /// Sizes the engine, and makes micro-batches smaller if its scratch would not fit otherwise.
    fn with_engine_for_budget(self, inputs: &Inputs) -> Self {
        let run = &inputs.run;
        let budget_bytes = inputs.hardware.budget.device_bytes;
        let longest = inputs.longest_sequence();
        let mut shapes = self;
        // Generation has all that the weights leave. Its scratch gets at most half of what one sequence does not need.
        let network = &*inputs.generating_network();
        let mut weight_bytes = network.bytes();
        let least = shapes.engine;
        let least_scratch_bytes = least.scratch_bytes(network, &inputs.costliest_sampling(), longest);
        if weight_bytes + least.cache_bytes(network) + least_scratch_bytes > budget_bytes {
            shapes = shapes.streaming_beyond(inputs, budget_bytes - budget_bytes / GPU_SLACK_DIVISOR);
        }
        if shapes.engine.memory_bytes.is_some() {
            weight_bytes = StreamedShards::weight_allowance(network, budget_bytes.saturating_sub(least_scratch_bytes));
        }
        let beside_weights = budget_bytes.saturating_sub(weight_bytes);
        let token_bytes = EngineLimits::kv_bytes_per_token(network);
        let mut slots = decode_slots_beside(network, budget_bytes, beside_weights, shapes.engine);
        shapes.engine.decode_slots = run.rollout.decode_slots.unwrap_or(slots);
        let spare_bytes = beside_weights.saturating_sub(shapes.engine.cache_bytes(network));
        let scratch_bytes =
            |engine: &EngineLimits, longest| engine.scratch_bytes(network, &inputs.costliest_sampling(), longest);
        // Some scratch does not shrink with the shapes, such as the copy of large adapters. Where that alone takes much
        // of the room, the shapes get a quarter of the rest, so that they are not halved for nothing.
        let most_scratch_bytes =
            (spare_bytes / 2).max(least_scratch_bytes + spare_bytes.saturating_sub(least_scratch_bytes) / 4);
        let least_cache_tokens = shapes.engine.kv_cache_tokens;
        loop {
            shapes.engine.decode_slots = run.rollout.decode_slots.unwrap_or(slots);
            shapes.engine.prompt_tokens_per_pass = prompt_tokens_per_pass(network, shapes.micro_batch_tokens);
            if scratch_bytes(&shapes.engine, longest) <= most_scratch_bytes || slots == 1 {
                break;
            }
            slots /= 2;
            if slots < FEWEST_GPU_SLOTS {
                shapes.micro_batch_tokens =
                    run.train.micro_batch_tokens.unwrap_or((shapes.micro_batch_tokens / 2).max(FEWEST_TOKENS));
            }
        }
        let usual_scratch_bytes = scratch_bytes(&shapes.engine, longest);
        let cache_beside = |bytes| shapes.engine.cache_tokens_in(network, beside_weights.saturating_sub(bytes));
        let cache = if network.is_on_gpu {
            // Scratch grows with a sequence, so a full cache would leave no room for a prompt that the sample missed.
            let stretched_scratch_bytes = PROMPT_HEADROOMS
                .into_iter()
                .map(|factor| scratch_bytes(&shapes.engine, inputs.longest_stretched(factor, usize::MAX)))
                .find(|&bytes| bytes <= spare_bytes / 2);
            let taken_bytes = stretched_scratch_bytes.unwrap_or(usual_scratch_bytes) + budget_bytes / GPU_SLACK_DIVISOR;
            let beside_idle_state = cache_beside(taken_bytes + idle_state_bytes(inputs));
            let is_ample = beside_idle_state as u64 >= AMPLE_CACHE_OVER_WEIGHTS * network.bytes() / token_bytes
                && beside_idle_state >= inputs.longest_stretched(PROMPT_HEADROOMS[0], usize::MAX);
            if is_ample { beside_idle_state } else { cache_beside(taken_bytes) }
        } else {
            // A batch allocates only what it can use, so room for the model's whole context costs nothing.
            let most_tokens = network.architecture.max_positions.max((CPU_CACHE_BYTES / token_bytes) as usize);
            cache_beside(usual_scratch_bytes).min(most_tokens)
        };
        let cache = cache.max(least_cache_tokens);
        shapes.engine.kv_cache_tokens = run.rollout.kv_cache_tokens.unwrap_or(cache);
        shapes
    }

    /// Shapes that take a little less time and more memory, if the budget may have room for them.
    pub fn roomier(mut self, inputs: &Inputs) -> Option<Self> {
        let network = &*inputs.network_of(0);
        let grid = inputs.hardware.mesh.grid;
        // Keeping logits changes no bit, so it is not recorded.
        self.keep_logits = true;
        let token_bytes = self.training_bytes_per_token(inputs);
        if network.is_on_gpu {
            return self.roomier_on_gpu(inputs, token_bytes);
        }
        if inputs.run.train.micro_batch_tokens.is_none() {
            let tokens = (ROOMY_BYTES / token_bytes) as usize / FEWEST_TOKENS * FEWEST_TOKENS;
            self.micro_batch_tokens = self.micro_batch_tokens.max(tokens.min(ROOMY_TOKENS));
            self.engine.prompt_tokens_per_pass = self.micro_batch_tokens;
        }
        let pass_bytes = token_bytes.saturating_mul(self.micro_batch_tokens as u64);
        let room = inputs.hardware.budget.device_bytes.saturating_sub(training_state_bytes(network, grid));
        (!self.recompute && pass_bytes <= room).then_some(self)
    }

    /// On a GPU, roomier shapes take only memory that is left beside every model and the optimizer, so that training
    /// moves nothing for them.
    fn roomier_on_gpu(mut self, inputs: &Inputs, token_bytes: u64) -> Option<Self> {
        let network = &*inputs.network_of(0);
        let grid = inputs.hardware.mesh.grid;
        let held = training_state_bytes(network, grid) + optimizer_and_other_model_bytes(inputs);
        let tokens = (inputs.hardware.budget.device_bytes.saturating_sub(held) / token_bytes) as usize;
        let may_grow = inputs.run.train.micro_batch_tokens.is_none() && self.micro_batch_tokens == GPU_TOKENS;
        if may_grow && tokens >= ROOMY_GPU_TOKENS {
            self.micro_batch_tokens = ROOMY_GPU_TOKENS;
        }
        (!self.recompute && self.micro_batch_tokens <= tokens).then_some(self)
    }

    /// The shapes whose largest stage is smallest. Offloading activations holds less at once than recomputing them.
    pub fn smallest(inputs: &Inputs) -> Self {
        let Run { train, rollout, .. } = &inputs.run;
        let micro_batch_tokens = train.micro_batch_tokens.unwrap_or(FEWEST_TOKENS);
        let vocabulary_slice = train.vocabulary_slice.unwrap_or(NARROWEST_SLICE);
        Self {
            micro_batch_tokens,
            vocabulary_slice,
            recompute: train.recompute.unwrap_or(false),
            keep_logits: false,
            engine: EngineLimits {
                decode_slots: rollout.decode_slots.unwrap_or(1),
                kv_cache_tokens: rollout.kv_cache_tokens.unwrap_or(inputs.longest_sequence()),
                prompt_tokens_per_pass: prompt_tokens_per_pass(inputs.network(), micro_batch_tokens),
                // Prompts are left out, so that a resumed run divides its cache as it did, whichever it has sampled.
                usual_longest: inputs.costliest_sampling().max_new_tokens,
                memory_bytes: None,
            },
            reduce_once: train.reduce_once.unwrap_or(false),
        }
    }

    /// These shapes, in which generation streams whatever weights would take it past `memory_bytes`, if it can.
    ///
    /// It changes no bit, so it is not recorded.
    #[must_use]
    pub fn streaming_beyond(mut self, inputs: &Inputs, memory_bytes: u64) -> Self {
        let grid = inputs.hardware.mesh.grid;
        // Weights that ranks divide are gathered whole for generation, and have no copy to stream from.
        let are_gathered = grid.generators == 0 && (grid.shards_weights || grid.expert_parallel > 1);
        let are_pinned = inputs.run.devices.pin.iter().any(|kind| kind == ResourceKind::WEIGHTS.0);
        self.engine.memory_bytes = (!are_gathered && !are_pinned).then_some(memory_bytes);
        self
    }

    /// The settings of the trainer's passes over `inputs`, in these shapes.
    pub fn pass_settings(&self, inputs: &Inputs) -> PassSettings {
        PassSettings {
            temperature: inputs.training_temperature(),
            vocabulary_slice: self.vocabulary_slice,
            recompute: self.recompute,
            keep_logits: self.keep_logits,
            replays_routes: false,
        }
    }

    fn training_bytes_per_token(&self, inputs: &Inputs) -> u64 {
        self.pass_settings(inputs).training_bytes_per_token(&inputs.network_of(0), inputs.hardware.mesh.grid)
    }

    /// The longest sequence that both the model and the KV cache take.
    pub fn context(&self, inputs: &Inputs) -> usize {
        inputs.models.max_positions().min(self.engine.kv_cache_tokens)
    }

    /// Records the shapes in `run`, so that `config.ron` repeats the run.
    pub fn write_to(&self, run: &mut Run) {
        run.train.micro_batch_tokens = Some(self.micro_batch_tokens);
        run.train.vocabulary_slice = Some(self.vocabulary_slice);
        run.train.recompute = Some(self.recompute);
        if gradient_slices(run) > 1 {
            run.train.reduce_once = Some(self.reduce_once);
        }
        run.rollout.decode_slots = Some(self.engine.decode_slots);
        run.rollout.kv_cache_tokens = Some(self.engine.kv_cache_tokens);
    }
}

/// How many completions are decoded at once, if their scratch fits.
pub fn usual_decode_slots(network: &Network, budget_bytes: u64) -> usize {
    if !network.is_on_gpu {
        return 64;
    }
    match budget_bytes >> 30 {
        ..30 => FEWEST_GPU_SLOTS,
        30..60 => 2 * FEWEST_GPU_SLOTS,
        _ => 4 * FEWEST_GPU_SLOTS,
    }
}

/// The usual decode slots, or fewer if their recurrent states would take over half of what the weights leave.
fn decode_slots_beside(network: &Network, budget_bytes: u64, beside_weights: u64, engine: EngineLimits) -> usize {
    let room = beside_weights / 2;
    let mut decode_slots = usual_decode_slots(network, budget_bytes);
    while decode_slots > 1 && (EngineLimits { decode_slots, ..engine }).state_bytes(network) > room {
        decode_slots /= 2;
    }
    decode_slots
}

fn prompt_tokens_per_pass(network: &Network, micro_batch_tokens: usize) -> usize {
    if network.is_on_gpu { micro_batch_tokens.min(GPU_TOKENS) } else { micro_batch_tokens }
}

/// What a training rank holds beside the policy's weights and gradients.
fn optimizer_and_other_model_bytes(inputs: &Inputs) -> u64 {
    let slices = inputs.hardware.mesh.grid.gradient_slices() as u64;
    let other_models: u64 = inputs.models.all().skip(1).map(|model| model.network.bytes()).sum();
    inputs.network_of(0).trained_count() * OPTIMIZER_BYTES_PER_WEIGHT / slices + other_models
}

/// What a generating rank would have to offload for the KV cache to take all its memory.
fn idle_state_bytes(inputs: &Inputs) -> u64 {
    let also_trains = inputs.hardware.mesh.grid.generators == 0 && inputs.task != Task::Evaluate;
    if also_trains { optimizer_and_other_model_bytes(inputs) } else { 0 }
}

/// The weights and gradients that a training rank holds during a pass.
fn training_state_bytes(network: &Network, grid: Grid) -> u64 {
    let slices = grid.gradient_slices() as u64;
    // Of what is sliced, one shard is whole for the stage that runs, and another for a collective.
    let held = |bytes: u64, shard_bytes: &dyn Fn(Shard) -> u64| {
        let largest = network.architecture.shards().map(shard_bytes).max();
        bytes.min(bytes / slices + 2 * largest.unwrap_or(0))
    };
    let weight_bytes = |shard| network.buffer_shape(shard).bytes();
    let gradient_bytes = |shard| network.trained_layout(shard).elements as u64 * F32_BYTES;
    let weights = if grid.shards_weights {
        held(network.bytes(), &weight_bytes)
    } else if grid.expert_parallel > 1 {
        let experts = network.architecture.shards().filter(|shard| shard.is_of_experts());
        let expert_bytes = experts.map(weight_bytes).sum();
        network.bytes() - expert_bytes + held(expert_bytes, &weight_bytes)
    } else {
        network.bytes()
    };
    weights + held(network.trained_count() * F32_BYTES, &gradient_bytes)
}

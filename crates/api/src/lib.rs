//! Everything that a plugin may use, whether it is built in or a user's.
//!
//! The built-in plugins depend on no other crate of Tidepool, and `tidepool` exports this one whole. So a name that a
//! built-in plugin needs has to be added here, which gives it to users too.
//!
//! Start with [`world`] and [`device`], which are all that it takes to make tensors and jobs.

/// Samples, advantages and losses, and the traits behind an algorithm's parts.
pub mod algorithm {
    pub use tidepool_algorithm::{
        AdvantageContext, AdvantageFn, AggregationMode, Aggregator, AlgorithmType, Algorithms, Columns, EntropyLossFn,
        Group, GroupFilter, KlCoefficient, KlFn, Loss, Need, Needs, Objective, PolicyLossFn, Preset, Rates, RouteShape,
        Routes, Sample, SampleStrategy, Schema, Totals, VersionSpan, apply_kl_penalty, explained_variance, is_uniform,
        log_expert_load,
    };
}

/// The checkpoint format, and writing files so that they survive a crash.
///
/// To put a tensor into checkpoints, [`Saved`](world::Saved) is enough.
pub mod checkpoint {
    pub use tidepool_checkpoint::{
        Checkpoint, Checksum, Draft, Record, Retention, SharedFile, Store, TensorFile, append_to_log, replace_file,
        sync, wait_for_room,
    };
}

/// A run's settings, registries of named parts, errors that blame a setting, and keyed random numbers.
pub mod config {
    pub use tidepool_config::{
        Agent, ByteSize, Checkpoints, Environment, InputError, NoArgs, OldLogprobs, Purpose, RandomKey, Registry, Run,
        SettingError, Wandb, WeightSync, input_error, redact, setting_error,
    };
}

/// Rows, prompts and tokenizers, and the traits behind rewards, environments and agents.
pub mod data {
    pub use tidepool_dataset::{EncodedPrompt, Example, PromptBatch, PromptStream};
    pub use tidepool_reward::{
        Agent, AgentOutcome, Assignment, Attempt, Closing, Environment, EpisodeRecord, EpisodeTask, Mark, Observation,
        OnEnd, RewardFunction, Rewards, Score, Session,
    };
    pub use tidepool_tokenizer::{Action, Prompt, Tokenizer, ToolCall, ToolCallFormat, Transcript};
}

/// Kernels, which run on a device's thread, and the devices themselves.
///
/// Most plugins need only [`RegisterKernel`](device::RegisterKernel) and [`StageContext`](device::StageContext).
pub mod device {
    pub use tidepool_device::{
        Backend, Contents, DeviceCommand, DeviceThread, Executor, Fetcher, Interrupted, Kernels, PendingFetch,
        RegisterKernel, Report, Shortage, SimulatedDevice, Speed, SpillFolder, StageCommand, StageContext,
        StageOutcome, Streamed,
    };
    pub use tidepool_torch::{EightBits, OutOfMemory, limit_cpu_cache, limit_reserved_memory, to_vec};
}

/// Ranks and their collectives. Every member of a group must start the same collectives in the same order.
pub mod distributed {
    pub use tidepool_collective::{Cluster, Mesh, ProcessGroup};
}

/// The OpenAI endpoint that agents call, with a key and a record of calls for each episode.
pub mod endpoint {
    pub use tidepool_endpoint::{
        Call, EpisodeCalls, EpisodeEndpoint, EpisodeKey, EpisodeRules, QueuedCompletion, Service,
    };
}

/// What it takes to write a family of models, or an operation for one: implement [`Family`](family::Family), and
/// register it.
pub mod family {
    pub use tidepool_model::{
        Activation, Attention, AttentionScope, Call, ClampedGate, Compute, ConfigFile, Cost, Dimensions, Encoder,
        EncoderOutline, ExpertActivation, ExpertCounts, ExpertStorage, Experts, Families, Family, GatedDeltaNet,
        GatedMlp, Gelu, Gradients, Graph, Initial, Keeps, LatentAttention, LayerTypeRopes, Mamba2, Norm, Operation,
        Outline, Parameter, ParameterId, ParameterRole, PatchAttention, PatchNorm, Precision, Projection, QueryKeyNorm,
        RecurrenceRule, RecurrentShape, Rope, RopeAxes, RopeOptions, Shape, SigmoidRouter, Value,
    };
}

/// Sampling completions, from the built-in engine or from any other.
pub mod generation {
    pub use tidepool_rollout::{
        Completer, Completion, Completions, Demand, Ended, Engine, EngineLimits, FinishReason, Generation, Request,
        Sampling, SlotUse, StopStrings, register_kernels,
    };
}

/// Image files, and their places among a sequence's tokens.
pub mod images {
    pub use tidepool_image::{Image, ImageId, ImageTable, PlacedImage, PlacedImages, Size, take_images};
}

/// The snapshot and the events that `tidepool inspect` reads.
pub mod inspect {
    pub use tidepool_inspect::{
        Device, Episode, Event, EventKind, FORMAT, Job, Location, METRICS, Measurement, MemoryByKind, Model, Move,
        Process, Resource, Snapshot, Status, Tier, Writer, merge_moves,
    };
}

/// A model's entity, its shards and parameters, and its weight files.
pub mod model {
    pub use tidepool_model::{
        Blueprint, ExpertProjection, Export, FrozenEncoder, Layout, Model, ModelFiles, Network, Parameter,
        ParameterRole, PerShard, Shard, ShardOf, WeightFiles, idle, insert_collectives, register_kernels,
    };
}

/// What it takes to write an optimizer: implement [`UpdateRule`](optimizer::UpdateRule), and register it.
pub mod optimizer {
    pub use tidepool_model::ParameterRole;
    pub use tidepool_torch::EightBits;
    pub use tidepool_train::{Optimizers, ParameterInfo, ParameterUpdate, StateTensor, UpdateRule, UpdateTensors};
}

/// Forward and backward passes as stages, the micro-batches that they take, and the update that follows them.
pub mod train {
    pub use tidepool_train::{
        BalanceLoss, Criterion, Gradients, LossInputs, LossScale, MISMATCH_KEY, MicroBatch, MicroBatchLimits,
        OPTIMIZER_FILE, Optimizer, Pass, PassSettings, Reduction, ResolvedOptimizer, ScoreColumns, Scored, Share,
        SimulationScale, Turn, UpdateOutcome, balance, register_kernels,
    };
}

/// Sending weights to a generation engine that has its own, or being such an engine.
pub mod updates {
    pub use tidepool_rollout::updates::{
        Bucket, Collector, GenerationEngine, GenerationServer, Metadata, Probe, Push, Staging, TensorSpec, Unreachable,
        WeightUpdater,
    };
}

/// Running code that may fail without taking the run with it: Python in a worker process, or Rust that may panic.
pub mod user_code {
    pub use tidepool_python::{Handler, Worker, WorkerError};
    pub use tidepool_unwind::quietly;
}

/// The entities of a run, the protocol of jobs and stages, and the order of a tick.
pub mod world {
    pub use tidepool_world::{
        Access, AdvanceSystems, Budget, Cadence, Cause, Claim, CleanCopy, CodeFailure, Deferred, Device, Evaluated,
        Failure, Finished, Footprint, Halted, Host, InFlight, Job, JobProgress, Metrics, MidUpdate, Movement,
        OWN_RANK_LOG, PartOf, Parts, Pinning, Placement, Portion, Redo, ReservedLimit, Residency, ResourceKind,
        ResourceUse, Retry, RunEnded, Saved, Simulated, SimulatedOutput, Stage, StageEnded, Step, Stop, TickSystems,
        Tier, Trained, Transfer, TransferEnded, Uninterruptible, Waker, WeightVersion, Whole, clock, record_failure,
    };
}

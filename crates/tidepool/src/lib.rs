//! Reinforcement-learning post-training for language models.
//!
//! A run is a [`bevy_ecs`] world. Register your plugins, rewards and losses in a [`Library`], and [`main`] gives your
//! program the whole `tidepool` command line:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     let library = tidepool::Library::default();
//!     tidepool::main(&library)
//! }
//! ```
//!
//! Or drive a run yourself. [`Setup`] checks a [`Config`] and gives the plugins that carry it out.
//!
//! ```no_run
//! use tidepool::prelude::*;
//!
//! # fn main() -> anyhow::Result<()> {
//! let setup = Setup::new(&Config::quick_start(&[])?, None)?;
//! tidepool::run(App::new().add_plugins(setup.plugins()))
//! # }
//! ```
//!
//! What this crate exports is the public API. The `tidepool-*` crates behind it are internal.

pub use tidepool_api as api;
pub use tidepool_api::{family, optimizer};
pub use tidepool_cli::main;
pub use tidepool_config::{Config, InputError};
pub use tidepool_launch::{AlreadyFinished, ExportOptions, Library, Plan, Setup, export, export_with_library};
pub use tidepool_systems::{Abandoned, PartialJob, Peers, experience};
pub use tidepool_world::{Stopped, run};
pub use {anyhow, bevy_app, bevy_ecs, tch};

/// What it takes to write an algorithm or one of its parts. Register it in a [`Library`], and give
/// that to [`Setup::with_library`].
pub mod algorithm {
    pub use tidepool_algorithm::{
        AdvantageContext, AdvantageFn, AggregationMode, Aggregator, AlgorithmType, Algorithms, Columns, EntropyLossFn,
        Group, KlCoefficient, KlFn, Need, Needs, PolicyLossFn, Preset, Sample, SampleStrategy, Schema, VersionSpan,
    };
    pub use tidepool_config::{NoArgs, Registry, Run, SettingError};
}

/// What it takes to score samples with any model of a run.
pub mod scoring {
    pub use tidepool_algorithm::{Need, Sample};
    pub use tidepool_systems::experience::{Samples, Scored};
    pub use tidepool_systems::{ScoreRequest, Scorer, Scoring};
}

/// What it takes to write a reward, an environment or an agent. Register it in a [`Library`].
pub mod task {
    pub use tidepool_dataset::Example;
    pub use tidepool_reward::{
        Agent, AgentOutcome, Assignment, Attempt, Closing, Environment, EpisodeRecord, EpisodeTask, Mark, Observation,
        OnEnd, RewardFunction, Session,
    };
    pub use tidepool_tokenizer::{Action, Prompt, ToolCall, ToolCallFormat};
}

/// What it takes to write a data format. Register it in [`Library::formats`].
pub mod data {
    pub use tidepool_dataset::{DataFile, DataFormat, DataFormats, RowSink};
}

/// What it takes to send weights to a generation engine, or to be one.
///
/// A [`WeightUpdater`](updates::WeightUpdater) checks each push against what its engine holds, sends it in buckets, and
/// has it take effect once.
pub mod updates {
    pub use tidepool_rollout::updates::{
        Bucket, Collector, GenerationEngine, GenerationServer, Metadata, Probe, Push, Reconciled, Staging, TensorSpec,
        Unreachable, WeightUpdater,
    };
    pub use tidepool_rollout::{Completer, Completion, Ended, FinishReason, Request, Sampling, StopStrings};
    pub use tidepool_servers::{EngineConnection, EngineConnector, EngineRequirements, ServedEngine, probe_gap};
}

/// The built-in plugins, to name in [`Library::disable_plugin`]. Only their names are API, and not their fields.
pub mod plugins {
    pub use tidepool_systems::{
        AdvantagePlugin, BufferPlugin, CheckpointPlugin, CodeFailurePlugin, CollectPlugin, ColocatePlugin,
        CompletionPlugin, ConsolePlugin, DevicesPlugin, EvaluatePlugin, ExperiencePlugin, ExportPlugin, Finding,
        FinishInferencePlugin, FinishTrainingPlugin, Health, HealthPlugin, InspectionPlugin, MetricsLogPlugin,
        ModelPlugin, OffloadPlugin, PartialRolloutsPlugin, PlacementPlugin, PrepareForInferencePlugin,
        PrepareForTrainingPlugin, PromptsPlugin, PushPlugin, RanksPlugin, RestorePlugin, RewardPlugin,
        RolloutLogPlugin, RolloutPlugin, ScorePlugin, ServerPlugin, SetupTimingPlugin, Signal, SinksPlugin,
        SplitPlugin, StepsPlugin, StopPlugin, TallyPlugin, TrainPlugin,
    };

    pub use tidepool_launch::DashboardsPlugin;
}

/// What a plugin needs.
pub mod prelude {
    pub use bevy_app::{App, AppExit, Plugin, Update};
    // The derive macros name this crate.
    pub use bevy_ecs;
    pub use bevy_ecs::prelude::*;
    pub use tidepool_device::{Contents, RegisterKernel, StageContext};
    pub use tidepool_model::{Model, Shard, ShardOf};
    pub use tidepool_systems::{
        AddSink, Candidate, Critic, Eviction, EvictionPolicy, MetricSink, ModelUpdate, Policy, Reference, RewardModel,
        SaveResource, ShownCompletion, StepRecord, Teacher,
    };
    pub use tidepool_train::{Gradients, Optimizer};
    pub use tidepool_world::{
        Access, AdvanceSystems, Budget, Cadence, Claim, Device, Evaluated, Finished, Footprint, Host, Job, Metrics,
        PartOf, Pinning, Redo, Residency, ResourceKind, Retry, RunEnded, Saved, Simulated, Stage, Step, Stop,
        TickSystems, Tier, Trained, Waker, WeightVersion, Whole, record_failure,
    };

    pub use crate::{Config, Library, Setup};
}

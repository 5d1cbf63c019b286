//! The built-in plugins.
//!
//! There is no training loop. Each plugin looks for entities that have reached some state, and moves them on by adding
//! a component or by making a job. [`experience`] lists the states of a batch.

mod advantage;
mod ahead;
mod buffer;
mod checkpoint;
mod collect;
mod colocate;
mod completion;
mod devices;
mod episode;
mod evaluate;
pub mod experience;
mod export;
mod finish;
mod health;
mod inspection;
mod json_lines;
mod models;
mod offload;
mod placement;
mod prepare;
mod prompts;
mod push;
mod queue;
mod ranks;
mod recover;
mod reward;
mod rollout;
mod rollout_log;
mod score;
mod scoring;
mod setup;
pub mod setup_timing;
mod sinks;
mod split;
mod stand_ins;
mod steps;
mod stop;
mod tally;
mod train;

pub use advantage::{AdvantagePlugin, SAMPLE_BYTES};
pub use buffer::BufferPlugin;
pub use checkpoint::{CheckpointPlugin, RestorePlugin, Restored, SaveResource, checkpoint_plugin};
pub use collect::CollectPlugin;
pub use colocate::ColocatePlugin;
pub use completion::CompletionPlugin;
pub use devices::{DevicesPlugin, RealDevice};
pub use evaluate::EvaluatePlugin;
pub use experience::ExperiencePlugin;
pub use export::ExportPlugin;
pub use finish::{FinishInferencePlugin, FinishTrainingPlugin};
pub use health::{Finding, Health, HealthPlugin, Signal};
pub use inspection::InspectionPlugin;
pub use models::{Critic, ModelPlugin, Policy, Reference, RewardModel, Role, Teacher};
pub use offload::OffloadPlugin;
pub use placement::{Candidate, Eviction, EvictionPolicy, Ledger, PlacementPlugin};
pub use prepare::{PrepareForInferencePlugin, PrepareForTrainingPlugin};
pub use prompts::PromptsPlugin;
pub use push::{PushPlugin, RanksEngine, RemoteEngine, ServerPlugin};
pub use ranks::RanksPlugin;
pub use reward::{ENVIRONMENT, RewardModelInput, RewardPlugin};
pub use rollout::{EpisodeRunner, RolloutPlugin};
pub use rollout_log::{RolloutLogPlugin, Rollouts, ScoredRound};
pub use score::ScorePlugin;
pub use scoring::{ScoreRequest, Scorer, Scoring};
pub use setup::SetupTimingPlugin;
pub use sinks::{
    AddSink, ConsolePlugin, MetricSink, MetricsLogPlugin, RunCard, ShownCompletion, SinksPlugin, StepRecord,
    TensorBoard, Wandb,
};
pub use split::{SplitPlugin, TrainingSettings};
pub use stand_ins::{StandInRound, StandInsPlugin};
pub use steps::StepsPlugin;
pub use stop::StopPlugin;
pub use tally::TallyPlugin;
pub use train::{ModelUpdate, TrainPlugin};

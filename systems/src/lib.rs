//! The built-in plugins.
//!
//! There is no training loop. Each plugin looks for entities that have reached some state, and moves them on by adding
//! a component or by making a job. [`experience`] lists the states of a round and of a batch.
//!
//! | Folder | Holds |
//! | --- | --- |
//! | `pipeline` | What a step does, from its prompts to its updates. Start here. |
//! | `memory` | Devices, placement, offload, and recovery from a failed allocation |
//! | `distributed` | Keeping ranks in step, and pushing weights to an engine |
//! | `checkpoint` | Saving, restoring, stopping and export |
//! | `reporting` | Metrics, logs, health and inspection |

#![allow(clippy::too_many_arguments, reason = "a system's signature lists all that it touches")]

mod checkpoint;
mod distributed;
mod memory;
mod pipeline;
mod reporting;

pub use checkpoint::code_failure::CodeFailurePlugin;
pub use checkpoint::completion::CompletionPlugin;
pub use checkpoint::export::ExportPlugin;
pub use checkpoint::restore::{RestorePlugin, Restored};
pub use checkpoint::settings::{CheckpointPlugin, checkpoint_plugin};
pub use checkpoint::state::SaveResource;
pub use checkpoint::stop::StopPlugin;
pub use distributed::push::ranks::RanksEngine;
pub use distributed::push::server::ServerPlugin;
pub use distributed::push::settings::{PushPlugin, RemoteEngine};
pub use distributed::ranks::RanksPlugin;
pub use distributed::ranks::peers::{Abandoned, PartialJob, Peers};
pub use memory::collect::CollectPlugin;
pub use memory::colocate::ColocatePlugin;
pub use memory::devices::{DevicesPlugin, RealDevice};
pub use memory::finish::{FinishInferencePlugin, FinishTrainingPlugin};
pub use memory::offload::OffloadPlugin;
pub use memory::placement::PlacementPlugin;
pub use memory::placement::eviction::{Candidate, Eviction, EvictionPolicy};
pub use memory::placement::ledger::Ledger;
pub use memory::prepare::{PrepareForInferencePlugin, PrepareForTrainingPlugin};
pub use pipeline::advantage::{AdvantagePlugin, SAMPLE_BYTES};
pub use pipeline::buffer::BufferPlugin;
pub use pipeline::evaluate::EvaluatePlugin;
pub use pipeline::experience;
pub use pipeline::experience::ExperiencePlugin;
pub use pipeline::mini_batches::{SplitPlugin, TrainingSettings};
pub use pipeline::models::ModelPlugin;
pub use pipeline::partial::{PartialRolloutsPlugin, Replacing};
pub use pipeline::prompts::PromptsPlugin;
pub use pipeline::reward::reward_model::RewardModelInput;
pub use pipeline::reward::settings::{AGENT, ENVIRONMENT, RewardPlugin};
pub use pipeline::roles::{Critic, Policy, Reference, RewardModel, Role, Teacher};
pub use pipeline::rollout::RolloutPlugin;
pub use pipeline::rollout::agent::AgentRunner;
pub use pipeline::rollout::episode_thread::EpisodeRunner;
pub use pipeline::score::ScorePlugin;
pub use pipeline::scoring::{ScoreRequest, Scorer, Scoring};
pub use pipeline::simulated_outputs::{SimulatedOutputsPlugin, SimulatedRound};
pub use pipeline::steps::StepsPlugin;
pub use pipeline::train::{ModelUpdate, TrainPlugin};
pub use pipeline::update_results::TallyPlugin;
pub use reporting::health::settings::HealthPlugin;
pub use reporting::health::signals::Signal;
pub use reporting::health::{Finding, Health};
pub use reporting::inspection::settings::InspectionPlugin;
pub use reporting::rollout_log::{RolloutLogPlugin, Rollouts, ScoredRound};
pub use reporting::setup::SetupTimingPlugin;
pub use reporting::setup_timing;
pub use reporting::sinks::console::ConsolePlugin;
pub use reporting::sinks::json_lines::MetricsLogPlugin;
pub use reporting::sinks::sink::{AddSink, MetricSink, ShownCompletion, SinksPlugin, StepRecord};
pub use reporting::sinks::tensorboard::TensorBoard;
pub use reporting::sinks::wandb::{RunCard, Wandb};

//! The built-in plugins, one to a file.
//!
//! There is no training loop. Each plugin looks for entities that have reached some state, and moves them on by adding
//! a component or by making a job. [`experience`] lists the states of a batch.

mod advantage;
mod console;
mod devices;
mod evaluate;
pub mod experience;
mod export;
mod json_lines;
mod metrics_log;
mod placement;
mod policy;
mod prompts;
mod reference;
mod reward;
mod rollout;
mod rollout_log;
mod score;
mod setup;
pub mod setup_timing;
mod split;
mod steps;
mod train;

pub use advantage::AdvantagePlugin;
pub use console::ConsolePlugin;
pub use devices::DevicesPlugin;
pub use evaluate::EvaluatePlugin;
pub use experience::ExperiencePlugin;
pub use export::ExportPlugin;
pub use metrics_log::MetricsLogPlugin;
pub use placement::PlacementPlugin;
pub use policy::{Policy, PolicyPlugin};
pub use prompts::PromptsPlugin;
pub use reference::{Reference, ReferencePlugin};
pub use reward::RewardPlugin;
pub use rollout::RolloutPlugin;
pub use rollout_log::RolloutLogPlugin;
pub use score::ScorePlugin;
pub use setup::SetupTimingPlugin;
pub use split::SplitPlugin;
pub use steps::StepsPlugin;
pub use train::{PolicyUpdate, TrainPlugin};

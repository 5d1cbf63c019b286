//! Resolves a config into a run, and builds its app.

mod assemble;
mod evaluation;
mod export;
mod hardware;
mod header;
mod idle_settings;
mod library;
mod models;
mod plan;
mod prompt_sample;
mod ranks;
mod resume;
mod run_folder;
mod setup;
mod shapes;
mod split;
mod workload;

pub use assemble::{DashboardsPlugin, plugins_with_console};
pub use evaluation::{Evaluation, REWARD_PREFIX, USUAL_REWARD, evaluate};
pub use export::{ExportOptions, export};
pub use hardware::{Hardware, SpeedTest, Target};
pub use library::Library;
pub use models::{Models, SavedModel, locate, use_as_policy};
pub use plan::{Plan, labelled, plan_and_publish};
pub use ranks::Echo;
pub use resume::{AlreadyFinished, stored_config};
pub use setup::Setup;
pub use shapes::{reopen, usual_decode_slots};
pub use workload::{build_environment, open_data};

//! Resolves a config into a run, and builds its app.
//!
//! Every command goes the same way, and no part goes back to an earlier one:
//!
//! 1. A **config** is what the user wrote. `resume` fills it in from the run that it continues, if there is one.
//! 2. Its **inputs** are all that it names, built with the [`Library`] and checked: the algorithm, rewards, data,
//!    hardware and models.
//! 3. The **plan** simulates those inputs to choose their shapes, the sizes that change rounding.
//! 4. The **resolved run** is the inputs with their shapes. Nothing changes it.
//! 5. The **app** is built from that in one of four modes: train, simulate, evaluate or serve.
//!
//! `resolve` does steps 2 to 4, and [`Setup`] adds what a training run needs besides: a folder and the other ranks.

mod app;
mod checkpoints;
mod evaluation;
mod export;
mod grid;
mod hardware;
mod idle_settings;
mod inference;
mod inputs;
mod library;
mod models;
mod open_settings;
mod plan;
mod ranks;
mod resolve;
mod resolved;
mod resume;
mod run_folder;
mod setup;
mod shapes;
mod text;

pub use app::{DashboardsPlugin, plugins_for_serving};
pub use checkpoints::stored_config;
pub use evaluation::{Evaluation, REWARD_PREFIX, USUAL_REWARD, evaluate};
pub use export::{ExportOptions, export, export_with_library};
pub use hardware::SpeedTest;
pub use inference::InferenceModel;
pub use inputs::{Datasets, LengthLimits, Task, build_environment};
pub use library::Library;
pub use models::{SavedModel, locate_models, tokenizer_with_images, use_as_policy};
pub use open_settings::reopen_sizes;
pub use plan::{Plan, PlanRequest, plan_and_publish, plan_self_test};
pub use ranks::ReportedByRankZero;
pub use resume::AlreadyFinished;
pub use setup::{Setup, plugins_with_console, set_up_self_test};
pub use shapes::usual_decode_slots;
pub use text::labelled;

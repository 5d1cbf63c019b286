//! All that a config names but the weights: its algorithm, rewards, data, device and models, checked and opened.

mod checks;
mod data_split;
mod datasets;
mod gather;
mod optimizers;
mod prompt_sample;
mod task;
mod user_code;

pub use self::checks::check_kinds;
pub use self::data_split::{DataSplit, LengthLimits};
pub use self::datasets::Datasets;
pub use self::gather::Inputs;
pub use self::optimizers::fill_in_optimizer_args;
pub use self::task::Task;
pub use self::user_code::{CODE_SUFFIX, build_environment, episode_part};

//! The RON schema of a run, with overrides and validation.

mod input_error;
mod part;
mod random;
mod registry;
mod schema;
mod setting_error;
mod suggest;

pub use input_error::InputError;
pub use part::{Args, NoArgs, Part};
pub use random::{Purpose, RandomKey};
pub use registry::Registry;
pub use schema::{
    Algorithm, BUILTIN_PREFIX, Data, DeviceKind, Devices, Eval, Log, Optimizer, Policy, Precision, Reward, Rollout,
    RolloutLog, Run, Train,
};
pub use setting_error::SettingError;
pub use suggest::unknown_name;

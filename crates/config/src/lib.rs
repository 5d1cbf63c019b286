//! The RON schema of a run, with overrides and validation.
//!
//! [`Config`] loads a [`Run`]. Rewards and losses are [`Part`]s, which their own crates build through a [`Registry`],
//! so this crate knows none of their settings and never sees a tensor.

mod byte_size;
mod config;
mod file_paths;
mod input_error;
mod overrides;
mod part;
mod random;
mod registry;
mod schema;
mod secrets;
mod setting_error;
mod setting_path;
mod suggest;
mod text_file;
mod tree;
mod validate;

// The error macros name it through this crate, so that their users need not depend on it.
#[doc(hidden)]
pub use anyhow;
pub use byte_size::ByteSize;
pub use config::Config;
pub use input_error::InputError;
pub use part::{Args, NoArgs, Part};
pub use random::{Purpose, RandomKey};
pub use registry::Registry;
pub use schema::*;
pub use secrets::redact;
pub use setting_error::SettingError;
pub use suggest::unknown_name;
pub use text_file::decode_text;
pub use tree::Difference;

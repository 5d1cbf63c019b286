//! The RON schema of a run, with overrides and validation.

mod input_error;
mod random;

pub use input_error::InputError;
pub use random::{Purpose, RandomKey};

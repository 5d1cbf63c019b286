//! Keeps passwords and keys out of all that a run stores or prints. docs/configuration.md states what counts as one.

mod messages;
pub(crate) mod recognize;
mod settings;

pub use self::messages::redact;

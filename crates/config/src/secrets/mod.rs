//! Keeps passwords and keys out of all that a run stores or prints. docs/configuration.md states what counts as one.

mod messages;
mod recognize;
mod settings;

pub use self::messages::redact;
pub(crate) use self::recognize::mentions_secret;

/// What stands in place of a secret.
pub(crate) const MASK: &str = "<hidden-secret>";

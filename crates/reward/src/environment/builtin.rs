//! The environments that every config can name.

use tidepool_config::Registry;

use super::{Environment, python};

/// A registry that holds `python`.
pub fn builtin_environments() -> Registry<Box<dyn Environment>> {
    let mut registry = Registry::new("environment");
    registry.register("python", python::build);
    registry
}

//! Declares and checks the arguments of the built-in parts.

use anyhow::Result;
use tidepool_config::{setting_error, unknown_name};

/// Declares a struct of arguments, each with its default.
macro_rules! arguments {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty = $default:expr),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        $visibility struct $name { $($(#[$field_meta])* $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default),* }
            }
        }
    };
}
pub(crate) use arguments;

pub(crate) fn require(name: &str, value: f64, holds: bool, requirement: &str) -> Result<()> {
    if holds && value.is_finite() { Ok(()) } else { Err(setting_error!(name, "must be {requirement}, not {value}")) }
}

pub(crate) fn finite(name: &str, value: f64) -> Result<()> {
    require(name, value, true, "a finite number")
}

/// `None` passes, here and below.
pub(crate) fn positive(name: &str, value: impl Into<Option<f64>>) -> Result<()> {
    value.into().map_or(Ok(()), |value| require(name, value, value > 0.0, "a number above 0"))
}

pub(crate) fn not_negative(name: &str, value: impl Into<Option<f64>>) -> Result<()> {
    value.into().map_or(Ok(()), |value| require(name, value, value >= 0.0, "a number from 0 up"))
}

pub(crate) fn fraction(name: &str, value: impl Into<Option<f64>>) -> Result<()> {
    value.into().map_or(Ok(()), |value| require(name, value, (0.0..=1.0).contains(&value), "from 0 to 1"))
}

pub(crate) fn one_of(name: &str, value: &str, known: &[&str]) -> Result<()> {
    if known.contains(&value) { Ok(()) } else { Err(setting_error!(name, "{}", unknown_name("value", value, known))) }
}

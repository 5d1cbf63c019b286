//! The error that marks a user's mistake.

use std::fmt;

use crate::SettingError;

/// A mistake in what the user supplied: a config, a data file or a model.
///
/// The message names the cause and the fix. The command exits with status 2 when one is anywhere in an error's chain.
#[derive(Debug, Clone)]
pub struct InputError(String);

impl InputError {
    /// Wraps a message.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// Whether `error` was caused by the user's input.
    pub fn caused(error: &anyhow::Error) -> bool {
        error.chain().any(|cause| cause.is::<Self>() || cause.is::<SettingError>())
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for InputError {}

/// Formats an [`InputError`] as an [`anyhow::Error`].
#[macro_export]
macro_rules! input_error {
    ($($message:tt)*) => {
        $crate::anyhow::Error::new($crate::InputError::new(format!($($message)*)))
    };
}

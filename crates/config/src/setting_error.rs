//! The error that ties a user's mistake to one setting.

use std::fmt;

/// A mistake in one setting. It counts as an [`InputError`](crate::InputError), and
/// [`Config::locate`](crate::Config::locate) adds its line.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SettingError {
    /// The setting, as `--set` spells it: `rollout.top_p`, `rewards[1].args.pattern`.
    pub path: String,
    /// The cause and the fix.
    pub message: String,
}

impl SettingError {
    /// A mistake in the setting at `path`.
    pub fn new(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { path: path.into(), message: message.into() }
    }

    /// This mistake, with its path starting from the setting `parent`.
    #[must_use]
    pub fn within(mut self, parent: &str) -> Self {
        let needs_dot = !(parent.is_empty() || self.path.is_empty() || self.path.starts_with('['));
        self.path = format!("{parent}{}{}", if needs_dot { "." } else { "" }, self.path);
        self
    }
}

impl fmt::Display for SettingError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.is_empty() {
            write!(formatter, "{}: ", self.path)?;
        }
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for SettingError {}

/// Formats a [`SettingError`] as an [`anyhow::Error`]: `setting_error!("rollout.top_p", "must be at most {limit}")`.
#[macro_export]
macro_rules! setting_error {
    ($path:expr, $($message:tt)*) => {
        $crate::anyhow::Error::new($crate::SettingError::new($path.to_string(), format!($($message)*)))
    };
}

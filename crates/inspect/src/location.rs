//! The places that hold resources.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where something is, or goes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Location {
    /// On a device.
    #[default]
    Device,
    /// In host memory.
    Host,
    /// In the spill file.
    Disk,
    /// In a checkpoint, which is only ever copied to.
    Checkpoint,
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

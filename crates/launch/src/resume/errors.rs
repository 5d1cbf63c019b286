//! The outcomes of looking at a run folder that end or redirect set-up.

use std::fmt;

/// The error of setting up a run in a folder where it has already ended. Nothing has been changed.
#[derive(Debug, Clone)]
pub struct AlreadyFinished(pub(crate) String);

impl fmt::Display for AlreadyFinished {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for AlreadyFinished {}

/// The error of resuming a different run, which has trained no step. The new run may then take its folder.
#[derive(Debug, Clone)]
pub struct NothingTrained;

impl fmt::Display for NothingTrained {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the folder holds a different run, which has trained no step")
    }
}

impl std::error::Error for NothingTrained {}

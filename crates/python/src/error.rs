//! The ways in which a call to Python fails.

use std::fmt;

/// Why a call gave no result.
#[derive(Debug, Clone)]
pub enum WorkerError {
    /// The code cannot work as it is written or configured, whatever its input.
    Mistake(String),
    /// The code raised an exception, which has this traceback.
    Raised(String),
    /// The worker is gone: it ran out of time, exited, or never started.
    Lost(String),
    /// The call's input is not to blame: a pool could start no worker, or the code could not reach a server.
    Outage(String),
}

impl fmt::Display for WorkerError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Mistake(text) | Self::Raised(text) | Self::Lost(text) | Self::Outage(text)) = self;
        formatter.write_str(text.trim_end())
    }
}

impl std::error::Error for WorkerError {}

//! Whether a rank's collectives may go on. All its process groups share the answer.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

pub(crate) struct Health {
    /// How long one collective may take.
    pub timeout: Duration,
    is_abandoned: AtomicBool,
    /// The first failure of a collective on a GPU. No thread waits for those, so it is kept here until one asks.
    failure: OnceLock<String>,
}

impl Health {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, is_abandoned: AtomicBool::new(false), failure: OnceLock::new() }
    }

    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::SeqCst);
    }

    /// Keeps `error`, unless there was an earlier one, of which it may be only a consequence.
    pub fn record_failure(&self, error: &anyhow::Error) {
        self.failure.get_or_init(|| format!("{error:#}"));
    }

    /// Fails with the recorded failure, if there is one.
    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    /// Fails once the run has given up its collectives.
    pub fn check_wanted(&self) -> Result<()> {
        ensure!(!self.is_abandoned.load(Ordering::SeqCst), "the run is ending");
        Ok(())
    }

    /// Fails if a collective that has been awaited `since` then should be awaited no longer.
    pub fn check_patience(&self, since: Instant) -> Result<()> {
        self.check_wanted()?;
        let seconds = self.timeout.as_secs_f64();
        ensure!(since.elapsed() < self.timeout, "no answer in {seconds} s (`devices.timeout_s`)");
        Ok(())
    }
}

//! The time that an episode has taken.

use std::time::{Duration, Instant};

/// Runs only while none of its episode's calls is in the engine, since that is as slow as all episodes together make it.
pub(super) struct EpisodeClock {
    num_generating: usize,
    /// The time up to `running_since`.
    banked: Duration,
    running_since: Instant,
}

impl EpisodeClock {
    pub fn start() -> Self {
        Self { num_generating: 0, banked: Duration::ZERO, running_since: Instant::now() }
    }

    /// Whether the episode waits for the policy.
    pub fn is_generating(&self) -> bool {
        self.num_generating > 0
    }

    pub fn elapsed(&self) -> Duration {
        if self.is_generating() { self.banked } else { self.banked + self.running_since.elapsed() }
    }

    pub fn begin_call(&mut self) {
        self.banked = self.elapsed();
        self.num_generating += 1;
    }

    pub fn end_call(&mut self) {
        self.num_generating -= 1;
        self.running_since = Instant::now();
    }
}

//! The checks on `devices` and `sync`.

use super::{MAX_STEPS, count, number, require};
use crate::{Run, WeightSync};

const MAX_THREADS: u64 = 1024;
const MAX_RANKS: u64 = 4096;

impl Run {
    pub(super) fn validate_devices(&self) -> anyhow::Result<()> {
        let devices = &self.devices;
        let sync = &self.sync;
        count("devices.threads", devices.threads, MAX_THREADS)?;
        count("devices.ranks", devices.ranks, MAX_RANKS)?;
        number("devices.timeout_s", devices.timeout_s, "from 1 to 1e6", |seconds| (1.0..=1e6).contains(&seconds))?;
        require(
            self.has_remote_engine() || *sync == WeightSync::default(),
            "sync",
            "generation shares the trainer's weights, so nothing is pushed; set `devices.generation_ranks` or `vllm`, or remove this",
        )?;
        count("sync.every_steps", Some(sync.every_steps as usize), MAX_STEPS)?;
        require(sync.bucket.0 >= 1024, "sync.bucket", "must be at least 1KiB")?;
        require(
            sync.max_staleness.is_none_or(|most| most >= sync.lag()),
            "sync.max_staleness",
            &format!(
                "`every_steps` and `asynchronous` make completions up to {} step(s) old; raise it, or change those",
                sync.lag()
            ),
        )
    }
}

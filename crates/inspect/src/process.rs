//! Whether the process that wrote a snapshot is still there. Probing the folder's lock could keep a run from starting.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// A run rewrites its snapshot every two seconds, but a network file system may be slow to show it.
const MOST_SILENT_SECONDS: f64 = 90.0;

/// One process, in a way that no later one with its number shares.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// The process id.
    pub pid: u32,
    /// When it started, in ticks since boot.
    started: Option<String>,
    /// The boot and the namespace in which the process id means something.
    realm: Option<String>,
}

impl Process {
    /// The process that calls this.
    pub fn current() -> Self {
        let pid = std::process::id();
        let realm =
            fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().zip(fs::read_link("/proc/self/ns/pid").ok());
        Self {
            pid,
            started: start_time(pid),
            realm: realm.map(|(boot, namespace)| format!("{} {}", boot.trim(), namespace.display())),
        }
    }

    /// Whether the process still runs. From another machine or container, only the age of its snapshot can tell.
    pub(crate) fn is_alive(&self, written_at: f64) -> bool {
        if self.started.is_some() && self.realm.is_some() && self.realm == Self::current().realm {
            return start_time(self.pid) == self.started;
        }
        now() - written_at < MOST_SILENT_SECONDS
    }
}

/// The process on this machine that has `file` locked. The kernel lists those, so nothing has to be tried.
pub(crate) fn lock_holder(file: &Path) -> Option<u32> {
    let file = file.metadata().ok()?;
    let locks = fs::read_to_string("/proc/locks").ok()?;
    let major = (file.dev() >> 8) & 0xfff;
    let minor = (file.dev() & 0xff) | ((file.dev() >> 12) & 0xfff00);
    let place = format!("{major:02x}:{minor:02x}:{}", file.ino());
    locks.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "FLOCK", _, "WRITE", pid, found, ..] if found == place => pid.parse().ok(),
        _ => None,
    })
}

pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// When the process `pid` started. It is `None` once the process has ended, even if nobody has waited for it.
fn start_time(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18).map(Into::into)
}

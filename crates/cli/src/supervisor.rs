//! Starts this command once for each rank, and sees that all of them end.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, getppid, kill_process, kill_process_group, set_parent_process_death_signal};
use tidepool_collective::StoreServer;
use tidepool_python::SUPERVISOR_VARIABLE;

use crate::signals::{RESUMABLE, stop_signals};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the other ranks have to say what they saw, once one has failed.
const GRACE: Duration = Duration::from_secs(10);

/// The ranks that are running, each with its number. Each leads a process group, which is killed when this is dropped.
struct Ranks(Vec<(usize, Child)>);

impl Drop for Ranks {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
            let _ = child.wait();
        }
    }
}

/// Runs `count` ranks, and passes signals on to them. Returns the first exit status that is not 0, or else 0.
pub fn supervise(count: usize) -> Result<u8> {
    let mut signals = stop_signals()?;
    let store = StoreServer::start()?;
    let program = std::env::current_exe()?;
    let mut running = Ranks(Vec::new());
    for rank in 0..count {
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1)).envs(store.launch(rank, count).variables());
        command
            .env(SUPERVISOR_VARIABLE, std::process::id().to_string())
            .env_remove("GLOO_SOCKET_IFNAME")
            .env("NCCL_SOCKET_IFNAME", "lo");
        // The rank is in a process group of its own, so that it gets a Ctrl-C once, from here.
        let child = command.stdin(Stdio::null()).process_group(0).spawn();
        running.0.push((rank, child.with_context(|| format!("cannot start rank {rank}"))?));
    }
    let mut status = 0;
    let mut killed = None;
    let mut deadline = None;
    while !running.0.is_empty() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        for signal in signals.pending().filter_map(Signal::from_named_raw) {
            for (_, child) in &running.0 {
                let _ = kill_process(Pid::from_child(child), signal);
            }
        }
        running.0.retain_mut(|(rank, child)| {
            let Ok(Some(ended)) = child.try_wait() else { return true };
            if let Some(signal) = ended.signal() {
                killed.get_or_insert((*rank, signal));
            }
            let code = ended.code().map_or(1, |code| code as u8);
            if status == 0 {
                status = code;
            }
            if code != 0 && code != RESUMABLE {
                deadline.get_or_insert_with(|| Instant::now() + GRACE);
            }
            false
        });
        std::thread::sleep(POLL_INTERVAL);
    }
    if let Some((rank, signal)) = killed {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        bail!(
            "rank {rank} was killed by {name}; `tidepool run --out` with the run's folder resumes it from its last \
             checkpoint"
        );
    }
    Ok(status)
}

/// Has this process killed when its supervisor or its Python caller ends, however that happens.
pub fn end_with_supervisor() -> Result<()> {
    if let Ok(supervisor) = std::env::var(SUPERVISOR_VARIABLE) {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        anyhow::ensure!(
            Pid::as_raw(getppid()).to_string() == supervisor,
            "the process that started this one has ended"
        );
    }
    Ok(())
}

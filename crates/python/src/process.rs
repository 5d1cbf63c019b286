//! The process of a worker.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::WorkerError;
use crate::caller::{CALLER_VARIABLE, SUPERVISOR_VARIABLE};
use crate::output::Output;

const EXIT_PATIENCE: Duration = Duration::from_secs(1);
const REAPER_PATIENCE: Duration = Duration::from_secs(10);
const BOOTSTRAP: &str = include_str!("../../../python/tidepool_worker/bootstrap.py");

/// A Python process. Dropping it ends it, and all that it has started.
#[derive(Debug)]
pub(crate) struct Process {
    /// The reaper, which has forked the worker and exits with its status.
    child: Child,
    output: Output,
}

impl Process {
    /// Starts `TIDEPOOL_PYTHON`, or else `python3`. The socket leads to it.
    pub fn spawn() -> Result<(Self, UnixStream), WorkerError> {
        let interpreter =
            std::env::var_os("TIDEPOOL_PYTHON").filter(|path| !path.is_empty()).unwrap_or("python3".into());
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            let (reader, writer) = std::io::pipe()?;
            let mut command = Command::new(&interpreter);
            // In a group of its own, Ctrl-C does not reach it, and a signal gets past any wrapper script.
            command.args(["-u", "-B", "-c", BOOTSTRAP]).process_group(0);
            // A `tidepool` that the user's code starts is no part of this run.
            command.env_remove(CALLER_VARIABLE).env_remove(SUPERVISOR_VARIABLE);
            command.stdin(OwnedFd::from(theirs)).stdout(writer.try_clone()?).stderr(writer);
            let output = Output::follow(reader)?;
            std::io::Result::Ok((Self { child: command.spawn()?, output }, ours))
        };
        spawn().map_err(|error| {
            WorkerError::Mistake(format!(
                "cannot start {}: {error}; install Python 3.10 or later, or name it in TIDEPOOL_PYTHON",
                interpreter.display()
            ))
        })
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Makes sure that a process which has closed its socket is gone. Says how it ended, and what it last printed.
    pub fn describe_end(&mut self) -> String {
        format!("its process ended ({}){}", self.kill(), self.output.last_lines())
    }

    /// Returns how it ended.
    pub fn kill(&mut self) -> String {
        // SIGTERM has the reaper kill the worker, and all that the worker has started.
        for signal in [Signal::TERM, Signal::KILL] {
            // Once the child has been waited for, its id may be another process's.
            if !self.has_exited() {
                let _ = kill_process_group(Pid::from_child(&self.child), signal);
                self.wait_for_exit(REAPER_PATIENCE);
            }
        }
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }

    fn wait_for_exit(&mut self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while !self.has_exited() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // At the end of its requests it exits by itself, which flushes the user's files.
        self.wait_for_exit(EXIT_PATIENCE);
        self.kill();
    }
}

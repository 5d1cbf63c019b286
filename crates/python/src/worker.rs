//! One process.

use std::fmt;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidepool_config::redact;

use crate::output::Output;

/// Imports can be slow on a network file system.
const START_PATIENCE: Duration = Duration::from_secs(600);
const EXIT_PATIENCE: Duration = Duration::from_secs(1);
const REAPER_PATIENCE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 64 << 20;
const BOOTSTRAP: &str = include_str!("../tidepool_worker/bootstrap.py");
const COMMON: [(&str, &str); 4] = [
    ("reaper", include_str!("../tidepool_worker/reaper.py")),
    ("protocol", include_str!("../tidepool_worker/protocol.py")),
    ("later_imports", include_str!("../tidepool_worker/later_imports.py")),
    ("user_code", include_str!("../tidepool_worker/user_code.py")),
];

/// What a worker is for.
#[derive(Debug, Clone, Copy)]
pub enum Handler {
    /// The reward functions of one file or module.
    Reward,
    /// The `math` reward, which calls math-verify.
    Math,
    /// An environment, or tools.
    Environment,
    /// Logging to Weights & Biases.
    Wandb,
}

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

#[derive(Serialize)]
struct Request<'a, A> {
    method: &'a str,
    arguments: A,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Result(Box<RawValue>),
    Mistake(String),
    Raised(String),
    Outage(String),
}

/// A Python process. Dropping it ends it, and all that it has started.
#[derive(Debug)]
pub struct Worker {
    /// The reaper, which has forked the worker and exits with its status.
    child: Child,
    socket: BufReader<UnixStream>,
    output: Output,
    is_alive: bool,
    /// How many requests it has been sent. A reply carries the number of its request, counted from 0.
    requests_sent: u64,
}

impl Worker {
    /// Starts `TIDEPOOL_PYTHON`, or else `python3`, and makes its handler from `arguments`.
    pub fn start(handler: Handler, arguments: &impl Serialize) -> Result<Self, WorkerError> {
        let interpreter =
            std::env::var_os("TIDEPOOL_PYTHON").filter(|path| !path.is_empty()).unwrap_or("python3".into());
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            let (reader, writer) = std::io::pipe()?;
            let mut command = Command::new(&interpreter);
            // In a group of its own, Ctrl-C does not reach it, and a signal gets past any wrapper script.
            command.args(["-u", "-B", "-c", BOOTSTRAP]).process_group(0);
            command.stdin(OwnedFd::from(theirs)).stdout(writer.try_clone()?).stderr(writer);
            let output = Output::follow(reader)?;
            std::io::Result::Ok(Self {
                child: command.spawn()?,
                socket: BufReader::new(ours),
                output,
                is_alive: true,
                requests_sent: 0,
            })
        };
        let mut worker = spawn().map_err(|error| {
            WorkerError::Mistake(format!(
                "cannot start {}: {error}; install Python 3.10 or later, or name it in TIDEPOOL_PYTHON",
                interpreter.display()
            ))
        })?;
        let own: &[_] = match handler {
            Handler::Reward => &[
                ("hash_marker", include_str!("../tidepool_worker/hash_marker.py")),
                ("lenient", include_str!("../tidepool_worker/lenient.py")),
                ("reward_arguments", include_str!("../tidepool_worker/reward_arguments.py")),
                ("rewards", include_str!("../tidepool_worker/rewards.py")),
            ],
            Handler::Math => &[
                ("hash_marker", include_str!("../tidepool_worker/hash_marker.py")),
                ("math_reward", include_str!("../tidepool_worker/math_reward.py")),
            ],
            Handler::Environment => &[
                ("tool_schema", include_str!("../tidepool_worker/tool_schema.py")),
                ("environments", include_str!("../tidepool_worker/environments.py")),
            ],
            Handler::Wandb => &[("wandb_sink", include_str!("../tidepool_worker/wandb_sink.py"))],
        };
        worker.exchange::<()>(&[&COMMON, own].concat(), START_PATIENCE)?;
        worker.call::<()>("create", arguments, START_PATIENCE).map(|()| worker)
    }

    /// Calls a method of the handler by keyword. If that takes over `timeout`, the worker is killed.
    pub fn call<R: DeserializeOwned>(
        &mut self,
        method: &str,
        arguments: &impl Serialize,
        timeout: Duration,
    ) -> Result<R, WorkerError> {
        self.exchange(&Request { method, arguments }, timeout)
    }

    /// Whether it can take another call.
    pub fn is_alive(&self) -> bool {
        self.is_alive
    }

    /// Whether its process has ended while it had no call, as when the system runs out of memory.
    pub(crate) fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    fn exchange<R: DeserializeOwned>(&mut self, request: &impl Serialize, timeout: Duration) -> Result<R, WorkerError> {
        let request_number = self.requests_sent;
        self.requests_sent += 1;
        let mut round_trip = || {
            let mut line = serde_json::to_vec(request)?;
            let mut socket = self.socket.get_ref();
            // Raw JSON may span lines, but only between its tokens.
            line.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
            line.push(b'\n');
            socket.set_write_timeout(Some(timeout)).and(socket.set_read_timeout(Some(timeout)))?;
            socket.write_all(&line)?;
            line.clear();
            self.socket.by_ref().take(MAX_REPLY_BYTES).read_until(b'\n', &mut line)?;
            std::io::Result::Ok(line)
        };
        let line = match round_trip() {
            Ok(line) if line.ends_with(b"\n") => line,
            Ok(line) if line.len() as u64 == MAX_REPLY_BYTES => {
                self.kill();
                return Err(WorkerError::Lost(format!("it returned over {} MiB", MAX_REPLY_BYTES >> 20)));
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                self.kill();
                return Err(WorkerError::Lost(format!(
                    "it gave no result in {timeout:?} (`timeout_s`), and was killed"
                )));
            }
            _ => {
                return Err(WorkerError::Lost(format!(
                    "its process ended ({}){}",
                    self.kill(),
                    self.output.last_lines()
                )));
            }
        };
        let unreadable = |error| WorkerError::Raised(format!("its result cannot be read: {error}"));
        let reply = match serde_json::from_slice::<(u64, Reply)>(&line) {
            Ok((number, reply)) if number == request_number => reply,
            // No later reply could be trusted to belong to its call either.
            _ => {
                self.kill();
                return Err(WorkerError::Lost(
                    "it sent something other than the reply to this call, and was killed".into(),
                ));
            }
        };
        match reply {
            Reply::Result(result) => serde_json::from_str(result.get()).map_err(unreadable),
            Reply::Mistake(message) => Err(WorkerError::Mistake(redact(&message))),
            Reply::Raised(traceback) => Err(WorkerError::Raised(redact(&traceback))),
            Reply::Outage(traceback) => Err(WorkerError::Outage(redact(&traceback))),
        }
    }

    /// Returns how it ended.
    fn kill(&mut self) -> String {
        self.is_alive = false;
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

impl Drop for Worker {
    fn drop(&mut self) {
        // At the end of its requests it exits by itself, which flushes the user's files.
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
        self.wait_for_exit(EXIT_PATIENCE);
        self.kill();
    }
}

//! One handler, which takes one call at a time. It is in a process of its own, or in the caller.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidepool_config::redact;

use crate::handler::COMMON_MODULES;
use crate::process::Process;
use crate::{Handler, WorkerError, caller};

/// Imports can be slow on a network file system.
pub(crate) const START_PATIENCE: Duration = Duration::from_secs(600);
/// What the caller knows the handler of the run itself as.
const RUN_HANDLER: &str = "run";
const MAX_RUN_REPLY_BYTES: u64 = 64 << 20;

#[derive(Serialize)]
struct Request<'a, A> {
    method: &'a str,
    arguments: A,
    timeout_s: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Reply {
    Result(Box<RawValue>),
    Mistake(String),
    Raised(String),
    Outage(String),
}

impl Reply {
    pub fn read<R: DeserializeOwned>(self) -> Result<R, WorkerError> {
        match self {
            Self::Result(result) => serde_json::from_str(result.get())
                .map_err(|error| WorkerError::Raised(format!("its result cannot be read: {error}"))),
            Self::Mistake(message) => Err(WorkerError::Mistake(redact(&message))),
            Self::Raised(traceback) => Err(WorkerError::Raised(redact(&traceback))),
            Self::Outage(traceback) => Err(WorkerError::Outage(redact(&traceback))),
        }
    }
}

/// The connection to a handler in Python. Dropping it ends the handler's process, and all that this has started.
#[derive(Debug)]
pub struct Worker {
    socket: BufReader<UnixStream>,
    /// `None` if the handler is in the caller.
    process: Option<Process>,
    max_reply_bytes: u64,
    is_alive: bool,
    /// How many requests it has been sent. A reply carries the number of its request, counted from 0.
    requests_sent: u64,
}

impl Worker {
    /// Starts `TIDEPOOL_PYTHON`, or else `python3`, and makes its handler from `arguments`.
    pub fn start(handler: Handler, arguments: &impl Serialize) -> Result<Self, WorkerError> {
        let (process, socket) = Process::spawn()?;
        let worker = Self::over(socket, Some(process), handler.max_reply_bytes());
        worker.create(&[COMMON_MODULES, handler.modules()].concat(), arguments)
    }

    /// Has the caller make a handler from `arguments`, with its own functions as the code.
    pub(crate) fn in_caller(handler: Handler, arguments: &impl Serialize) -> Result<Self, WorkerError> {
        Self::over(caller::connect()?, None, handler.max_reply_bytes()).create(&handler.name(), arguments)
    }

    /// Connects to the caller's handler of the run itself, which has the command line and takes the run's news.
    pub fn of_caller() -> Result<Self, WorkerError> {
        Self::over(caller::connect()?, None, MAX_RUN_REPLY_BYTES).create(&RUN_HANDLER, &serde_json::Map::new())
    }

    fn over(socket: UnixStream, process: Option<Process>, max_reply_bytes: u64) -> Self {
        Self { socket: BufReader::new(socket), process, max_reply_bytes, is_alive: true, requests_sent: 0 }
    }

    /// The `greeting` tells the other end which class the handler has.
    fn create(mut self, greeting: &impl Serialize, arguments: &impl Serialize) -> Result<Self, WorkerError> {
        self.exchange::<()>(greeting, START_PATIENCE)?;
        self.call::<()>("create", arguments, START_PATIENCE).map(|()| self)
    }

    /// Calls a method of the handler by keyword. If that takes over `timeout`, the worker is killed.
    ///
    /// The caller cannot be killed, so it interrupts a call of its own that takes too long.
    pub fn call<R: DeserializeOwned>(
        &mut self,
        method: &str,
        arguments: &impl Serialize,
        timeout: Duration,
    ) -> Result<R, WorkerError> {
        self.exchange(&Request { method, arguments, timeout_s: timeout.as_secs_f64() }, timeout)
    }

    /// Whether it can take another call.
    pub fn is_alive(&self) -> bool {
        self.is_alive
    }

    /// Whether it is in a process of its own, which can be killed and replaced, and not in the caller.
    pub fn has_process(&self) -> bool {
        self.process.is_some()
    }

    /// Whether its process has ended while it had no call, as when the system runs out of memory.
    pub(crate) fn has_exited(&mut self) -> bool {
        self.process.as_mut().is_some_and(Process::has_exited)
    }

    pub(crate) fn socket(&self) -> &UnixStream {
        self.socket.get_ref()
    }

    fn exchange<R: DeserializeOwned>(&mut self, request: &impl Serialize, timeout: Duration) -> Result<R, WorkerError> {
        let request_number = self.requests_sent;
        self.requests_sent += 1;
        // The caller takes all its workers' calls in turn, so only it knows how long this one has run.
        let patience = self.process.is_some().then_some(timeout);
        let send = || {
            let mut socket = self.socket();
            socket.set_write_timeout(patience).and(socket.set_read_timeout(patience))?;
            socket.write_all(&as_line(request)?)
        };
        send().map_err(|error| self.lose(&error, timeout))?;
        match self.receive(timeout)? {
            (number, reply) if number == request_number => reply.read(),
            _ => Err(self.distrust()),
        }
    }

    /// The next reply, with its number. `timeout` is what a message calls the socket's limit on time.
    pub(crate) fn receive(&mut self, timeout: Duration) -> Result<(u64, Reply), WorkerError> {
        let mut line = Vec::new();
        match self.socket.by_ref().take(self.max_reply_bytes).read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => serde_json::from_slice(&line).map_err(|_| self.distrust()),
            Ok(length) if length as u64 == self.max_reply_bytes => {
                self.kill();
                Err(WorkerError::Lost(format!("it returned over {} MiB", self.max_reply_bytes >> 20)))
            }
            Ok(_) => Err(self.lose(&ErrorKind::UnexpectedEof.into(), timeout)),
            Err(error) => Err(self.lose(&error, timeout)),
        }
    }

    /// Gives up on a worker whose socket has failed with `error`.
    fn lose(&mut self, error: &io::Error, timeout: Duration) -> WorkerError {
        self.is_alive = false;
        match &mut self.process {
            None => WorkerError::Outage("the Python program that started this run no longer answers".into()),
            Some(process) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                process.kill();
                WorkerError::Lost(format!("it gave no result in {timeout:?} (`timeout_s`), and was killed"))
            }
            Some(process) => WorkerError::Lost(process.describe_end()),
        }
    }

    /// Gives up on a worker that has sent a wrong line. No later reply could be trusted to belong to its call either.
    fn distrust(&mut self) -> WorkerError {
        self.kill();
        WorkerError::Lost("it sent something other than the reply to this call, and was killed".into())
    }

    fn kill(&mut self) {
        self.is_alive = false;
        if let Some(process) = &mut self.process {
            process.kill();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.socket().shutdown(Shutdown::Write);
    }
}

/// `message` as one line of JSON.
pub(crate) fn as_line(message: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    // Raw JSON may span lines, but only between its tokens.
    line.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
    line.push(b'\n');
    Ok(line)
}

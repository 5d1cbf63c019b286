//! A worker that has many tasks in progress, and answers each whenever it ends.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::worker::{START_PATIENCE, as_line};
use crate::{Worker, WorkerError};

/// The way to a worker whose handler has taken over its socket. Dropping it ends the worker.
#[derive(Debug)]
pub struct Stream {
    socket: UnixStream,
    lines: Sender<Vec<u8>>,
    /// The thread that owns the worker.
    reader: Option<JoinHandle<()>>,
}

impl Stream {
    /// Has the handler of `worker` take messages, and answer them in any order.
    ///
    /// Another thread calls `on_reply` with each answer and its number, and at last `on_end` with why there are no more.
    /// A process that sends nothing for `patience` is killed.
    pub fn open<R: DeserializeOwned>(
        mut worker: Worker,
        patience: Duration,
        on_reply: impl Fn(u64, Result<R, WorkerError>) + Send + 'static,
        on_end: impl FnOnce(WorkerError) + Send + 'static,
    ) -> Result<Self, WorkerError> {
        worker.call::<()>("stream", &serde_json::Map::new(), START_PATIENCE)?;
        let open = || {
            let socket = worker.socket().try_clone()?;
            socket.set_write_timeout(None).and(socket.set_read_timeout(worker.has_process().then_some(patience)))?;

            let (lines, unsent) = mpsc::channel::<Vec<u8>>();
            let mut writer = socket.try_clone()?;
            let write = move || unsent.iter().try_for_each(|line| writer.write_all(&line));
            std::thread::Builder::new().name("python-writer".into()).spawn(write)?;

            let read = move || loop {
                match worker.receive(patience) {
                    Ok((number, reply)) => on_reply(number, reply.read()),
                    Err(error) => break on_end(error),
                }
            };
            let reader = std::thread::Builder::new().name("python-reader".into()).spawn(read)?;
            std::io::Result::Ok(Self { socket, lines, reader: Some(reader) })
        };
        open().map_err(|error| WorkerError::Outage(format!("cannot follow a worker: {error}")))
    }

    /// Queues `message`. It never waits, however busy the worker is.
    pub fn send(&self, message: &impl Serialize) -> serde_json::Result<()> {
        // If the worker is gone, `on_end` says so.
        let _ = self.lines.send(as_line(message)?);
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.reader.take().map(JoinHandle::join);
    }
}

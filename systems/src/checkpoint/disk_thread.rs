//! The thread that waits for the disk, so that neither a tick nor a transfer has to.

use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use tidepool_api::world::Waker;

/// What came of a task.
pub(super) enum TaskOutcome {
    /// The checkpoint of this step is on disk, and took this long.
    Saved(u64, Result<Duration>),
    Pruned(Result<()>),
}

type Task = Box<dyn FnOnce() -> TaskOutcome + Send>;

/// Gives the disk thread work, from any thread. Sending `None` ends the thread.
#[derive(Clone)]
pub(super) struct DiskTasks(Sender<Option<Task>>);

impl DiskTasks {
    pub fn submit(&self, task: impl FnOnce() -> TaskOutcome + Send + 'static) {
        let _ = self.0.send(Some(Box::new(task)));
    }
}

/// The thread that commits and removes checkpoints, in order. Dropping it waits for those that it has been given.
pub(super) struct DiskThread {
    pub disk_tasks: DiskTasks,
    pub outcomes: Receiver<TaskOutcome>,
    handle: Option<JoinHandle<()>>,
}

impl DiskThread {
    pub fn start(waker: Waker) -> Result<Self> {
        let (disk_tasks, tasks) = crossbeam_channel::unbounded::<Option<Task>>();
        let (report, outcomes) = crossbeam_channel::unbounded();
        let serve = move || {
            for task in tasks.into_iter().map_while(|task| task) {
                let _ = report.send(task());
                waker.wake();
            }
        };
        let handle =
            std::thread::Builder::new().name("checkpoints".into()).spawn(serve).context("cannot start a thread")?;
        Ok(Self { disk_tasks: DiskTasks(disk_tasks), outcomes, handle: Some(handle) })
    }
}

impl Drop for DiskThread {
    fn drop(&mut self) {
        let _ = self.disk_tasks.0.send(None);
        let _ = self.handle.take().map(JoinHandle::join);
    }
}

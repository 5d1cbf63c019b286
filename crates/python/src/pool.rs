//! Workers that are started as they are needed, and replaced when they are lost.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::{Worker, WorkerError};

/// Up to a number of workers with the same handler.
pub struct Pool {
    start_worker: Box<dyn Fn() -> Result<Worker, WorkerError> + Send + Sync>,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Debug)]
struct State {
    idle: Vec<Worker>,
    /// How many more workers may be started.
    vacancies: usize,
}

/// A worker that nobody else uses until this is dropped.
pub struct Lease {
    pool: Arc<Pool>,
    /// The leased worker, which is `None` only while it is being started.
    worker: Option<Worker>,
}

impl Pool {
    /// A pool of at most `size` workers, of which `first` is one. The others come from `start_worker`.
    pub fn new(
        first: Worker,
        size: usize,
        start_worker: impl Fn() -> Result<Worker, WorkerError> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let state = Mutex::new(State { idle: vec![first], vacancies: size.saturating_sub(1) });
        Arc::new(Self { start_worker: Box::new(start_worker), state, returned: Condvar::new() })
    }

    /// Waits for a free worker. The error is a [`WorkerError::Outage`].
    pub fn lease(self: &Arc<Self>) -> Result<Lease, WorkerError> {
        let is_full = |state: &mut State| state.idle.is_empty() && state.vacancies == 0;
        let mut state = self.returned.wait_while(self.state(), is_full).unwrap_or_else(PoisonError::into_inner);
        let mut lease = Lease { pool: self.clone(), worker: state.idle.pop() };
        if lease.worker.is_none() {
            state.vacancies -= 1;
        }
        drop(state);
        lease.worker.take_if(Worker::has_exited);
        if lease.worker.is_none() {
            let started = (self.start_worker)();
            lease.worker =
                Some(started.map_err(|error| WorkerError::Outage(format!("no worker could be started: {error}")))?);
        }
        Ok(lease)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    /// Takes the worker out of its pool, which may then start another.
    pub fn into_worker(mut self) -> Worker {
        self.worker.take().expect("a lease is handed out with its worker")
    }
}

impl Deref for Lease {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        self.worker.as_ref().expect("a lease is handed out with its worker")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Worker {
        self.worker.as_mut().expect("a lease is handed out with its worker")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        match self.worker.take().filter(Worker::is_alive) {
            Some(worker) => state.idle.push(worker),
            None => state.vacancies += 1,
        }
        self.pool.returned.notify_one();
    }
}

//! The thread that finds a collective which has failed or will never end.
//!
//! Only streams wait for a collective, so a dead peer would leave the GPU spinning, and the host blocked wherever it
//! next reads from it. The watchdog records the failure and then aborts the communicator, which frees both. In that
//! order, whoever reads the undefined results and then checks the [`Health`] is sure to learn of the failure.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::communicator::Communicator;
use super::stream::Event;
use crate::health::Health;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A launch that takes longer than this is stuck behind the collective that is about to be aborted.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(1);

/// Watches one communicator until it is dropped.
pub struct Watchdog {
    watch: Arc<Watch>,
    thread: Option<JoinHandle<()>>,
}

/// What the watchdog's thread shares with those that launch collectives.
struct Watch {
    communicator: Communicator,
    health: Arc<Health>,
    /// Held during a launch.
    launching: Mutex<()>,
    /// Oldest first, which is the order in which they end.
    in_flight: Mutex<VecDeque<InFlight>>,
    is_closing: AtomicBool,
}

struct InFlight {
    label: String,
    /// When it was launched, or when the one before it ended if that was later.
    since: Instant,
    /// The event that marks its end. `None` until the launch returns, which may itself wait for a peer.
    end: Option<Arc<Event>>,
}

impl Watchdog {
    pub fn start(communicator: Communicator, health: Arc<Health>) -> Result<Self> {
        let watch = Arc::new(Watch {
            communicator,
            health,
            launching: Mutex::default(),
            in_flight: Mutex::default(),
            is_closing: AtomicBool::new(false),
        });
        let shared = watch.clone();
        let thread = std::thread::Builder::new().name("nccl watchdog".into()).spawn(move || shared.keep());
        Ok(Self { watch, thread: Some(thread.context("cannot start NCCL's watchdog")?) })
    }

    pub fn communicator(&self) -> &Communicator {
        &self.watch.communicator
    }

    /// Calls `launch`, and watches for the event that it returns.
    ///
    /// It is called only on a communicator that has not been aborted, and by one thread at a time.
    pub fn launch(&self, label: &str, launch: impl FnOnce() -> Result<Event>) -> Result<Arc<Event>> {
        let Watch { health, launching, in_flight, .. } = &*self.watch;
        let _launching = lock(launching);
        // The entry comes before the checks. Then either they fail, or the thread has yet to see why they would.
        lock(in_flight).push_back(InFlight { label: label.into(), since: Instant::now(), end: None });
        health.check()?;
        let launched = health.check_wanted().and_then(|()| launch()).with_context(|| label.to_owned());
        let end = Arc::new(launched.inspect_err(|error| health.record_failure(error))?);
        if let Some(newest) = lock(in_flight).back_mut() {
            newest.end = Some(end.clone());
        }
        Ok(end)
    }

    /// Blocks until every collective has ended, or one has failed.
    pub fn wait_until_idle(&self) -> Result<()> {
        while !lock(&self.watch.in_flight).is_empty() {
            self.watch.health.check()?;
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.watch.is_closing.store(true, Ordering::SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Watch {
    fn keep(&self) {
        loop {
            // These are read first, so that the poll sees every collective that was launched in ignorance of them.
            let has_failed = self.health.check().is_err();
            let is_over = self.is_closing.load(Ordering::SeqCst) || self.health.check_wanted().is_err();
            match self.poll() {
                Ok(0) if has_failed || is_over => return,
                // Another process group's collective has failed. This one's kernels could keep that abort from
                // returning.
                Ok(_) if has_failed => return self.abort(),
                Ok(_) => std::thread::park_timeout(POLL_INTERVAL),
                Err(error) => {
                    self.health.record_failure(&error);
                    return self.abort();
                }
            }
        }
    }

    /// Forgets the collectives that have ended, and returns how many have not.
    fn poll(&self) -> Result<usize> {
        let mut in_flight = lock(&self.in_flight);
        while let Some(oldest) = in_flight.front() {
            if !self.has_ended(oldest).with_context(|| oldest.label.clone())? {
                break;
            }
            in_flight.pop_front();
            if let Some(next) = in_flight.front_mut() {
                next.since = Instant::now();
            }
        }
        Ok(in_flight.len())
    }

    fn has_ended(&self, collective: &InFlight) -> Result<bool> {
        if let Some(end) = &collective.end
            && end.has_happened()?
        {
            return Ok(true);
        }
        // SAFETY: only this thread aborts the communicator, and it ends when it has.
        unsafe { self.communicator.check_network() }?;
        self.health.check_patience(collective.since)?;
        Ok(false)
    }

    fn abort(&self) {
        let asked = Instant::now();
        while matches!(self.launching.try_lock(), Err(TryLockError::WouldBlock)) && asked.elapsed() < LAUNCH_PATIENCE {
            std::thread::sleep(POLL_INTERVAL);
        }
        // SAFETY: a failure has been recorded, so no launch begins from here on.
        unsafe { self.communicator.abort() };
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

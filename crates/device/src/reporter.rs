//! How a device's threads tell the world what has happened.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::Sender;
use tidepool_world::Waker;

use crate::executor::Report;

/// With fewer tasks than this queued, a device has the world look at once, so that it is given more in time.
const WELL_SUPPLIED_TASKS: usize = 1024;

/// Sends reports, and wakes the world to read them.
#[derive(Clone)]
pub(crate) struct Reporter {
    reports: Sender<Report>,
    waker: Waker,
    /// Whether the device has so much queued that it will not wait for the world for a while.
    is_well_supplied: Arc<AtomicBool>,
}

impl Reporter {
    pub fn new(reports: Sender<Report>, waker: Waker) -> Self {
        Self { reports, waker, is_well_supplied: Arc::default() }
    }

    /// Sends a report that the world has to act on, and wakes it at once.
    pub fn send(&self, report: Report) {
        let _ = self.reports.send(report);
        self.waker.wake();
    }

    /// Sends a report of progress within a job. The world may read it later, since a tick for each of a long job's
    /// stages would cost more than all the rest.
    pub fn send_progress(&self, report: Report) {
        let _ = self.reports.send(report);
        if self.is_well_supplied.load(Ordering::Relaxed) { self.waker.wake_soon() } else { self.waker.wake() }
    }

    /// Notes how many tasks the device has yet to start.
    pub fn note_queue(&self, num_tasks: usize) {
        self.is_well_supplied.store(num_tasks > WELL_SUPPLIED_TASKS, Ordering::Relaxed);
    }
}

//! The world's end of a real device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use tch::Device;
use tidepool_torch::SpinLimiter;
use tidepool_world::Waker;

use crate::lane::Lane;
use crate::worker::{Task, Worker};
use crate::{Executor, Kernels, Order, Report, SpillFolder};

/// With fewer tasks than this queued, a device has the world look at once, so that it is given more in time.
const WELL_SUPPLIED_TASKS: usize = 1024;

/// A thread that owns tensors and runs kernels. Dropping it stops the thread and frees them.
pub struct DeviceThread {
    tasks: Option<Sender<Task>>,
    reports: Receiver<Report>,
    stopping: Arc<AtomicBool>,
    interrupted: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

/// Sends reports, and wakes the world to read them.
#[derive(Clone)]
pub(crate) struct Reporter {
    reports: Sender<Report>,
    waker: Waker,
    /// Whether the device has so much queued that it will not wait for the world for a while.
    is_well_supplied: Arc<AtomicBool>,
}

impl Reporter {
    /// For what the world has to act on.
    pub fn send(&self, report: Report) {
        let _ = self.reports.send(report);
        self.waker.wake();
    }

    /// For progress within a job. A tick for each of a long job's stages would cost more than all the rest.
    pub fn send_progress(&self, report: Report) {
        let _ = self.reports.send(report);
        if self.is_well_supplied.load(Ordering::Relaxed) { self.waker.wake_soon() } else { self.waker.wake() }
    }

    /// Notes how many tasks the device has yet to start.
    pub fn note_queue(&self, num_tasks: usize) {
        self.is_well_supplied.store(num_tasks > WELL_SUPPLIED_TASKS, Ordering::Relaxed);
    }
}

impl DeviceThread {
    /// Starts a thread that computes on `device`, with `threads` CPU threads for each operation.
    pub fn for_tensors(device: Device, threads: usize, spill_folder: SpillFolder, waker: Waker) -> Result<Self> {
        tidepool_torch::install_cpu_allocator();
        let threads = i32::try_from(threads)?;
        Self::spawn("device", Some(device), spill_folder, waker, move || {
            tch::set_num_threads(threads);
            tidepool_torch::use_device(device)?;
            Ok(SpinLimiter::for_this_thread(threads))
        })
    }

    /// Starts a thread for work on plain data.
    pub fn for_host(spill_folder: SpillFolder, waker: Waker) -> Result<Self> {
        Self::spawn("host", None, spill_folder, waker, || Ok(None))
    }

    fn spawn(
        name: &str,
        device: Option<Device>,
        spill_folder: SpillFolder,
        waker: Waker,
        prepare: impl FnOnce() -> Result<Option<SpinLimiter>> + Send + 'static,
    ) -> Result<Self> {
        let (tasks, task_receiver) = crossbeam_channel::unbounded();
        let (report_sender, reports) = crossbeam_channel::unbounded();
        let reporter = Reporter { reports: report_sender, waker, is_well_supplied: Arc::default() };
        let stopping = Arc::new(AtomicBool::new(false));
        let lane = Lane::start(device.unwrap_or(Device::Cpu), spill_folder, reporter.clone(), stopping.clone())?;
        let interrupted = Arc::new(AtomicBool::new(false));
        let worker = Worker::new(device, lane, reporter.clone(), stopping.clone(), interrupted.clone());
        let serve = move || match prepare() {
            Ok(_spin_limiter) => worker.serve(&task_receiver),
            Err(error) => reporter.send(Report::Moved(Err(error.context("cannot start a device thread")))),
        };
        let handle =
            std::thread::Builder::new().name(name.into()).spawn(serve).context("cannot start a device thread")?;
        Ok(Self { tasks: Some(tasks), reports, stopping, interrupted, handle: Some(handle) })
    }
}

impl Executor for DeviceThread {
    fn send(&mut self, order: Order, kernels: &Kernels) -> Result<()> {
        let task = match order {
            Order::Move(transfer) => Task::Move(transfer),
            Order::Run(order) => Task::Run(kernels.find(&order.stage.payload)?, order, kernels.fault_check.clone()),
            Order::Resume => Task::Resume,
        };
        self.tasks.as_ref().and_then(|tasks| tasks.send(task).ok()).context("a device thread has stopped")
    }

    fn reports(&mut self) -> Vec<Report> {
        self.reports.try_iter().collect()
    }

    fn interrupt(&mut self) {
        self.interrupted.store(true, Ordering::Relaxed);
    }
}

impl Drop for DeviceThread {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.tasks = None;
        if let Some(handle) = self.handle.take() {
            let _ = handle.join();
        }
    }
}

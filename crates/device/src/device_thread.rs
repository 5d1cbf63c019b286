//! The world's end of a real device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use tch::Device;
use tidepool_torch::SpinLimiter;
use tidepool_world::Waker;

use crate::reporter::Reporter;
use crate::transfer_thread::TransferThread;
use crate::worker::{Task, Worker};
use crate::{DeviceCommand, Executor, Kernels, Report, SpillFolder};

/// A thread that owns tensors and runs kernels. Dropping it stops the thread and frees them.
pub struct DeviceThread {
    tasks: Option<Sender<Task>>,
    reports: Receiver<Report>,
    stopping: Arc<AtomicBool>,
    interrupted: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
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
        let reporter = Reporter::new(report_sender, waker);
        let stopping = Arc::new(AtomicBool::new(false));
        let transfers =
            TransferThread::start(device.unwrap_or(Device::Cpu), spill_folder, reporter.clone(), stopping.clone())?;
        let interrupted = Arc::new(AtomicBool::new(false));
        let worker = Worker::new(device, transfers, reporter.clone(), stopping.clone(), interrupted.clone());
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
    fn send(&mut self, command: DeviceCommand, kernels: &Kernels) -> Result<()> {
        let task = match command {
            DeviceCommand::Move(transfer) => Task::Move(transfer),
            DeviceCommand::Run(command) => {
                Task::Run(kernels.find(&command.stage.payload)?, command, kernels.fault_check.clone())
            }
            DeviceCommand::Resume => Task::Resume,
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

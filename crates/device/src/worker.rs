//! The thread that runs a device's stages.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossbeam_channel::Receiver;
use tch::Device;
use tidepool_torch::{GpuStream, MemoryUse, OutOfMemory, catch};
use tidepool_world::{Access, Cause, Metrics, Movement, Retry, Transfer, clock};

use crate::context::TensorStore;
use crate::kernels::{FaultCheck, Kernel};
use crate::reporter::Reporter;
use crate::transfer_thread::TransferThread;
use crate::{Report, Shortage, StageCommand, StageContext, StageOutcome};

pub(crate) enum Task {
    Move(Transfer),
    Run(Kernel, StageCommand, Option<FaultCheck>),
    Resume,
}

pub(crate) struct Worker {
    /// Where tensors are computed. The host thread, which works on plain data, has none.
    device: Option<Device>,
    store: TensorStore,
    transfers: TransferThread,
    reporter: Reporter,
    stopping: Arc<AtomicBool>,
    interrupted: Arc<AtomicBool>,
    /// Whether commands are being ignored until the next [`Task::Resume`].
    has_failed: bool,
    /// The ignored transfers that free despawned resources. The world will not send those again.
    postponed_releases: Vec<Transfer>,
    /// Whether the latest stage has asked to change a resource.
    has_written: bool,
}

impl Worker {
    pub fn new(
        device: Option<Device>,
        transfers: TransferThread,
        reporter: Reporter,
        stopping: Arc<AtomicBool>,
        interrupted: Arc<AtomicBool>,
    ) -> Self {
        Self {
            device,
            store: TensorStore::new(),
            transfers,
            reporter,
            stopping,
            interrupted,
            has_failed: false,
            postponed_releases: Vec::new(),
            has_written: false,
        }
    }

    pub fn serve(mut self, tasks: &Receiver<Task>) {
        for task in tasks {
            self.reporter.note_queue(tasks.len());
            match task {
                Task::Resume => self.resume(),
                Task::Move(transfer) if self.has_failed && transfer.cause == Cause::Despawned => {
                    self.postponed_releases.push(transfer);
                }
                _ if self.has_failed => {}
                Task::Move(transfer) => self.begin_transfer(transfer),
                Task::Run(kernel, command, fault_check) => self.run_stage(&kernel, &command, fault_check),
            }
        }
    }

    fn begin_transfer(&mut self, transfer: Transfer) {
        let Err(error) = catch(|| self.transfers.begin(transfer, &mut self.store)) else { return };
        let wanted_bytes = transfer.bytes + self.transfers.held_bytes();
        self.halt();
        self.reporter.send(if error.is::<OutOfMemory>() {
            Report::Shortage(Shortage { job: None, wanted_bytes, may_repeat: true, error })
        } else {
            Report::Moved(Err(error))
        });
    }

    fn run_stage(&mut self, kernel: &Kernel, command: &StageCommand, fault_check: Option<FaultCheck>) {
        self.has_written = false;
        let outcome = catch(|| self.run(kernel, command));
        let outcome = fault_check.map_or(Ok(()), |check| check()).and(outcome);
        let has_failed = outcome.is_err();
        let report = match outcome {
            Err(error) if error.is::<OutOfMemory>() => Report::Shortage(self.shortage_of(command, error)),
            outcome => Report::Stage(command.job, outcome),
        };
        if has_failed {
            for created in command.stage.needs.iter().filter(|need| need.access == Access::Create) {
                self.store.remove(&created.resource);
            }
            self.halt();
        }
        if has_failed || command.ends_job { self.reporter.send(report) } else { self.reporter.send_progress(report) }
    }

    fn shortage_of(
        &self,
        StageCommand { job, stage, need_bytes, .. }: &StageCommand,
        error: anyhow::Error,
    ) -> Shortage {
        let created = stage.needs.iter().zip(need_bytes).filter(|(need, _)| need.access == Access::Create);
        let created_bytes: u64 = created.map(|(_, bytes)| bytes).sum();
        let wanted_bytes = stage.cost.scratch_bytes + created_bytes + self.transfers.held_bytes();
        let may_repeat = stage.retry == Retry::Always || (stage.retry == Retry::BeforeWriting && !self.has_written);
        Shortage { job: Some(*job), wanted_bytes, may_repeat, error }
    }

    fn run(&mut self, kernel: &Kernel, command: &StageCommand) -> Result<StageOutcome> {
        let stage = &command.stage;
        self.transfers.prepare_for_stage(command.awaited, &mut self.store)?;
        let started = Instant::now();
        let start = clock();
        let mut context = StageContext {
            device: self.device.unwrap_or(Device::Cpu),
            needs: &stage.needs,
            store: &mut self.store,
            stopping: &self.stopping,
            interrupted: command.is_interruptible.then_some(&self.interrupted),
            sinks: &mut self.transfers.sinks,
            transfer_tasks: self.transfers.tasks.as_ref(),
            has_written: &mut self.has_written,
            metrics: Metrics::default(),
            outputs: Vec::new(),
        };
        context.keep_going()?;
        kernel(stage.payload.value(), &mut context)?;
        let StageContext { metrics, outputs, .. } = context;
        for need in &stage.needs {
            match need.access {
                Access::Consume => drop(self.store.remove(&need.resource)),
                Access::Create => ensure!(
                    self.store.contains_key(&need.resource),
                    "the kernel did not create resource {}, which its stage declared",
                    need.resource
                ),
                Access::Stream => ensure!(
                    self.transfers.sinks.contains_key(&need.resource),
                    "the kernel gave no sink for resource {}, which its stage streams",
                    need.resource
                ),
                _ => {}
            }
        }

        let stalled = if command.ends_job { self.catch_up()? } else { Duration::ZERO };
        let peaks = self.device.filter(|_| command.ends_job).map(MemoryUse::take_peaks).transpose()?;
        let is_settled = self.transfers.is_idle();
        let current = self.device.map(MemoryUse::current).transpose()?;
        let allocated_bytes =
            current.map(|current| current.allocated_bytes.saturating_sub(self.transfers.held_bytes()));
        Ok(StageOutcome {
            elapsed: started.elapsed().saturating_sub(stalled),
            span: start..clock(),
            allocated_bytes: allocated_bytes.filter(|_| is_settled),
            reserved_bytes: current.and_then(|current| current.reserved_bytes),
            waited: self.transfers.take_blocked_time() + stalled,
            peak_bytes: peaks.map(|peaks| peaks.allocated_bytes),
            peak_reserved_bytes: peaks.and_then(|peaks| peaks.reserved_bytes),
            metrics,
            outputs,
        })
    }

    /// Waits for a GPU's kernels, but not for copies that only a later job needs. Returns how long copies held them up.
    fn catch_up(&mut self) -> Result<Duration> {
        if let Some(gpu) = self.device.filter(|device| device.is_cuda()) {
            GpuStream::current(gpu)?.synchronize()?;
        }
        self.transfers.take_stalled_time()
    }

    /// Stops taking commands, and leaves the device holding exactly what its reports so far say.
    fn halt(&mut self) {
        self.has_failed = true;
        // The transfer thread reports its own failures.
        let _ = self.transfers.wait_for(u64::MAX, &mut self.store);
        if let Some(device) = self.device {
            tidepool_torch::release_cached_memory(device);
        }
    }

    fn resume(&mut self) {
        self.has_failed = false;
        // Placement chose these for where the resources would have been, had the ignored commands been carried out.
        for release in std::mem::take(&mut self.postponed_releases) {
            for movement in [Movement::Drop, Movement::Forget] {
                self.begin_transfer(Transfer { movement, ..release });
            }
        }
        let _ = self.transfers.wait_for(u64::MAX, &mut self.store);
        self.transfers.restart_count();
    }
}

//! The thread that makes a device's transfers, so that they overlap its stages.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bevy_ecs::prelude::Entity;
use crossbeam_channel::{Receiver, Sender};
use tch::Device;
use tidepool_torch::{GpuEvent, catch};
use tidepool_world::{Movement, Transfer, clock};

use crate::context::TensorStore;
use crate::fetch::FetchRequest;
use crate::gpu_transfers::GpuTransfers;
use crate::reporter::Reporter;
use crate::stream::Sink;
use crate::tiers::{Tiers, TransferInput, TransferOutput};
use crate::{Contents, Report, SpillFolder};

/// What the transfer thread does, in the order in which it is asked.
pub(crate) enum TransferTask {
    Transfer(Transfer, TransferInput),
    /// A kernel's own request, and where its end is told. It is not counted among the transfers.
    Fetch(FetchRequest, Sender<Option<GpuEvent>>),
}

/// The worker's handle on the transfer thread.
pub(crate) struct TransferThread {
    /// Where the resources that the last stage streams go.
    pub sinks: HashMap<Entity, Sink>,
    /// It is `None` only while the thread is being ended.
    pub tasks: Option<Sender<TransferTask>>,
    /// Gives one output for each transfer that ends. On a GPU, that is when its copies have been queued.
    outputs: Receiver<TransferOutput>,
    gpu: Option<GpuTransfers>,
    /// How many transfers have been queued, and how many of their outputs have been taken.
    begun: u64,
    ended: u64,
    /// How long the worker has been blocked on transfers, until that is taken.
    blocked: Duration,
    handle: Option<JoinHandle<()>>,
}

impl TransferThread {
    pub fn start(device: Device, folder: SpillFolder, reporter: Reporter, stopping: Arc<AtomicBool>) -> Result<Self> {
        let (tasks, queue) = crossbeam_channel::unbounded();
        let (output_sender, outputs) = crossbeam_channel::unbounded();
        let serve = move || {
            let outcome = catch(|| {
                let mut tiers = Tiers::new(device, folder)?;
                for task in queue.iter().take_while(|_| !stopping.load(Ordering::Relaxed)) {
                    match task {
                        TransferTask::Transfer(transfer, input) => {
                            let start = clock();
                            let output = tiers.carry_out(transfer, input)?;
                            reporter.send_progress(Report::Moved(Ok((output.transfer, start..clock()))));
                            let _ = output_sender.send(output);
                        }
                        TransferTask::Fetch(request, copied) => drop(copied.send(tiers.fetch(request)?)),
                    }
                }
                Ok(())
            });
            if let Err(error) = outcome {
                reporter.send(Report::Moved(Err(error)));
            }
        };
        let handle = std::thread::Builder::new()
            .name("transfers".into())
            .spawn(serve)
            .context("cannot start a transfer thread")?;
        Ok(Self {
            sinks: HashMap::new(),
            tasks: Some(tasks),
            outputs,
            gpu: device.is_cuda().then(|| GpuTransfers::new(device)),
            begun: 0,
            ended: 0,
            blocked: Duration::ZERO,
            handle: Some(handle),
        })
    }

    /// Queues `transfer`, taking from `store` whatever leaves it. If memory runs out, no resource has moved.
    pub fn begin(&mut self, transfer: Transfer, store: &mut TensorStore) -> Result<()> {
        let mut input = TransferInput::default();
        if matches!(transfer.movement, Movement::Store(_) | Movement::Drop) {
            if !store.contains_key(&transfer.resource) {
                // It was prefetched, and has not been collected.
                self.wait_for(u64::MAX, store)?;
            }
            if self.gpu.is_some() && transfer.movement != Movement::Drop {
                // This may allocate, so it comes while the store still has the resource.
                store.get_mut(&transfer.resource).into_iter().for_each(Contents::make_contiguous);
            }
            input.contents = store.remove(&transfer.resource);
        } else if transfer.movement == Movement::Stream {
            // What is absent, or is still being loaded, has a copy in host memory or on disk.
            input.contents = store.get(&transfer.resource).map(Contents::share);
            input.sink = self.sinks.remove(&transfer.resource);
        }
        self.prepare_on_gpu(transfer, &mut input, store)?;
        self.begun += 1;
        self.tasks
            .as_ref()
            .and_then(|queue| queue.send(TransferTask::Transfer(transfer, input)).ok())
            .context("transfers have stopped")
    }

    /// Lets a stage run that needs the first `count` transfers, and the room that placement has left it.
    pub fn prepare_for_stage(&mut self, count: u64, store: &mut TensorStore) -> Result<()> {
        self.wait_for(count, store)?;
        self.make_room(store)
    }

    /// Orders what the device does next after `count` transfers, or all of them, and puts what they loaded in `store`.
    pub fn wait_for(&mut self, count: u64, store: &mut TensorStore) -> Result<()> {
        let count = count.min(self.begun).saturating_sub(self.ended);
        if count == 0 {
            return Ok(());
        }
        let start = Instant::now();
        let mut last_copied = None;
        for _ in 0..count {
            let output = self.outputs.recv().ok().context("transfers have stopped")?;
            store.extend(output.loaded.map(|contents| (output.transfer.resource, contents)));
            last_copied = output.copied.or(last_copied);
            self.ended += 1;
        }
        self.blocked += start.elapsed();
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.finish(count as usize, last_copied.as_ref()))
    }

    /// How long the worker has been blocked on transfers since the last call.
    pub fn take_blocked_time(&mut self) -> Duration {
        std::mem::take(&mut self.blocked)
    }

    /// How long a GPU's kernels have stood waiting for copies since the last call. They must all have run.
    pub fn take_stalled_time(&mut self) -> Result<Duration> {
        self.gpu.as_mut().map_or(Ok(Duration::ZERO), GpuTransfers::take_stalled_time)
    }

    /// Whether every transfer that has begun has ended, and been reported.
    pub fn is_idle(&self) -> bool {
        self.ended + self.outputs.len() as u64 == self.begun
    }

    /// The bytes of resources that have been reported as gone, but whose tensors are not yet freed.
    pub fn held_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, GpuTransfers::held_bytes)
    }

    /// Counts transfers from 0 again. Every transfer must have ended.
    pub fn restart_count(&mut self) {
        self.begun = 0;
        self.ended = 0;
    }

    /// Gives `input` the memory and the event that a GPU's transfer needs.
    fn prepare_on_gpu(&mut self, transfer: Transfer, input: &mut TransferInput, store: &mut TensorStore) -> Result<()> {
        let Some(gpu) = &mut self.gpu else { return Ok(()) };
        let reused = gpu.admit(transfer, input)?;
        if reused.iter().any(Option::is_none) {
            self.make_room(store)?;
        }
        let Some(gpu) = &mut self.gpu else { return Ok(()) };
        if let Movement::Load(_) = transfer.movement {
            let targets = catch(|| Ok(gpu.allocate(transfer.resource, reused)));
            input.targets = Some(targets.inspect_err(|_| gpu.withdraw())?);
        }
        if input.contents.is_some() || input.targets.is_some() {
            input.computed = Some(gpu.computed()?);
        }
        Ok(())
    }

    /// Frees the offloaded tensors whose room is needed.
    fn make_room(&mut self, store: &mut TensorStore) -> Result<()> {
        let count = self.gpu.as_ref().map_or(0, GpuTransfers::num_to_await_for_room);
        self.wait_for(self.ended + count as u64, store)
    }
}

impl Drop for TransferThread {
    fn drop(&mut self) {
        self.tasks = None;
        if let Some(handle) = self.handle.take() {
            let _ = handle.join();
        }
    }
}

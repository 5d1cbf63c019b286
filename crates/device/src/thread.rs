//! The thread behind a device entity.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bevy_ecs::prelude::{Component, Entity, EntityWorldMut};
use crossbeam_channel::{Receiver, Sender};
use tch::Device;
use tidepool_world::{Access, Metrics, Stage, Waker};

use crate::context::{Output, Store};
use crate::kernels::Kernel;
use crate::{Kernels, StageContext};

/// The world's end of a device's thread. Dropping it stops the thread and frees its tensors.
#[derive(Component)]
pub struct DeviceThread {
    orders: Sender<Order>,
    reports: Receiver<StageReport>,
    stopping: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

/// The end of one stage. After a failure the thread runs nothing more.
#[non_exhaustive]
pub struct StageReport {
    /// The stage's job.
    pub job: Entity,
    /// What came of it.
    pub outcome: Result<StageOutcome>,
}

/// What a stage that succeeded gives the world.
#[non_exhaustive]
pub struct StageOutcome {
    /// How long the device took.
    pub elapsed: Duration,
    /// The kernel's metrics, and the measured `memory/peak_bytes`.
    pub metrics: Metrics,
    outputs: Vec<Output>,
}

impl StageOutcome {
    /// Inserts the kernel's outputs on `subject`.
    pub fn deliver(&mut self, subject: &mut EntityWorldMut<'_>) {
        self.outputs.drain(..).for_each(|output| output(subject));
    }
}

enum Order {
    Run { job: Entity, stage: Stage, kernel: Kernel, ends_job: bool },
    Free(Entity),
    Stop,
}

impl DeviceThread {
    /// Starts a thread that computes on `device`, with `threads` CPU threads for each operation.
    pub fn for_tensors(device: Device, threads: usize, waker: Waker) -> Result<Self> {
        tidepool_torch::install_cpu_allocator();
        let threads = i32::try_from(threads)?;
        Self::spawn("device", waker, move |stopping| {
            tch::set_num_threads(threads);
            Worker { device: Some(device), store: Store::new(), stopping }
        })
    }

    /// Starts a thread for work on plain data.
    pub fn for_host(waker: Waker) -> Result<Self> {
        Self::spawn("host", waker, |stopping| Worker { device: None, store: Store::new(), stopping })
    }

    /// Queues one stage of `job`. On the job's last, the thread waits for the device, so that the job's time is true.
    pub fn send(&self, job: Entity, stage: &Stage, ends_job: bool, kernels: &Kernels) -> Result<()> {
        let order = Order::Run { job, stage: stage.clone(), kernel: kernels.find(&stage.payload)?, ends_job };
        // The thread is gone only after a failure, which its last report tells of.
        let _ = self.orders.send(order);
        Ok(())
    }

    /// Frees a resource, after the stages that are already queued.
    pub fn free(&self, resource: Entity) {
        let _ = self.orders.send(Order::Free(resource));
    }

    /// The stages that have ended since the last call.
    pub fn reports(&self) -> impl Iterator<Item = StageReport> {
        self.reports.try_iter()
    }

    fn spawn(name: &str, waker: Waker, start: impl FnOnce(Arc<AtomicBool>) -> Worker + Send + 'static) -> Result<Self> {
        let (orders, order_receiver) = crossbeam_channel::unbounded();
        let (report_sender, reports) = crossbeam_channel::unbounded();
        let stopping = Arc::new(AtomicBool::new(false));
        let flag = stopping.clone();
        let serve = move || start(flag).serve(&order_receiver, &report_sender, &waker);
        let handle =
            std::thread::Builder::new().name(name.into()).spawn(serve).context("cannot start a device thread")?;
        Ok(Self { orders, reports, stopping, handle: Some(handle) })
    }
}

impl Drop for DeviceThread {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        let _ = self.orders.send(Order::Stop);
        if let Some(handle) = self.handle.take() {
            let _ = handle.join();
        }
    }
}

struct Worker {
    /// None on the host thread.
    device: Option<Device>,
    store: Store,
    stopping: Arc<AtomicBool>,
}

impl Worker {
    fn serve(mut self, orders: &Receiver<Order>, reports: &Sender<StageReport>, waker: &Waker) {
        for order in orders {
            match order {
                Order::Run { job, stage, kernel, ends_job } => {
                    let outcome = tidepool_torch::catch(|| self.run(&stage, &kernel, ends_job));
                    let failed = outcome.is_err();
                    let _ = reports.send(StageReport { job, outcome });
                    waker.wake();
                    if failed {
                        return;
                    }
                }
                Order::Free(resource) => drop(self.store.remove(&resource)),
                Order::Stop => return,
            }
        }
    }

    fn run(&mut self, stage: &Stage, kernel: &Kernel, ends_job: bool) -> Result<StageOutcome> {
        let started = Instant::now();
        let mut context = StageContext {
            device: self.device.unwrap_or(Device::Cpu),
            needs: &stage.needs,
            store: &mut self.store,
            stopping: &self.stopping,
            metrics: Metrics::default(),
            outputs: Vec::new(),
        };
        context.keep_going()?;
        kernel(stage.payload.value(), &mut context)?;
        let StageContext { mut metrics, outputs, .. } = context;
        for need in &stage.needs {
            match need.access {
                Access::Consume => drop(self.store.remove(&need.resource)),
                Access::Create => ensure!(
                    self.store.contains_key(&need.resource),
                    "the kernel did not create resource {}, which its stage declared",
                    need.resource
                ),
                _ => {}
            }
        }
        if ends_job && let Some(device) = self.device {
            if let Device::Cuda(index) = device {
                tch::Cuda::synchronize(index as i64);
            }
            metrics.raise("memory/peak_bytes", tidepool_torch::take_peak_bytes(device)? as f64);
        }
        Ok(StageOutcome { elapsed: started.elapsed(), metrics, outputs })
    }
}

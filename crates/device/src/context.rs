//! What a kernel can see and do.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use bevy_ecs::prelude::{Bundle, Entity, EntityWorldMut};
use crossbeam_channel::Sender;
use tch::{Device, Kind, Tensor};
use tidepool_world::{Access, Metrics, ResourceUse};

use crate::fetch::Fetcher;
use crate::stream::{Sink, Streamed};
use crate::transfer_thread::TransferTask;

pub(crate) type TensorStore = HashMap<Entity, Contents>;
pub(crate) type Output = Box<dyn FnOnce(&mut EntityWorldMut<'_>) + Send + Sync>;

/// What a device holds for one resource.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Contents {
    /// The resource's tensors.
    pub tensors: Vec<Tensor>,
    /// Numbers that kernels branch on. Reading them does not wait for the device.
    pub scalars: Vec<f64>,
}

impl Contents {
    /// Contents with no tensor.
    pub fn of_scalars(scalars: impl Into<Vec<f64>>) -> Self {
        Self { tensors: Vec::new(), scalars: scalars.into() }
    }

    pub(crate) fn share(&self) -> Self {
        Self { tensors: self.tensors.iter().map(Tensor::shallow_clone).collect(), scalars: self.scalars.clone() }
    }

    /// Replaces each tensor that has gaps or is transposed with a plain copy.
    pub(crate) fn make_contiguous(&mut self) {
        for tensor in self.tensors.iter_mut().filter(|tensor| !tensor.is_contiguous()) {
            *tensor = tensor.contiguous();
        }
    }

    /// Views of its tensors, when there are exactly `N`.
    pub fn views<const N: usize>(&self) -> Result<[Tensor; N]> {
        ensure!(self.tensors.len() == N, "the resource holds {} tensors, not {N}", self.tensors.len());
        Ok(std::array::from_fn(|index| self.tensors[index].shallow_clone()))
    }
}

impl From<Vec<Tensor>> for Contents {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self { tensors, scalars: Vec::new() }
    }
}

impl From<Tensor> for Contents {
    fn from(tensor: Tensor) -> Self {
        vec![tensor].into()
    }
}

/// What it takes to make room for a tensor again.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TensorShape {
    sizes: Vec<i64>,
    pub kind: Kind,
}

impl TensorShape {
    pub fn of(tensor: &Tensor) -> Self {
        Self { sizes: tensor.size(), kind: tensor.kind() }
    }

    pub fn bytes(&self) -> usize {
        self.sizes.iter().product::<i64>() as usize * self.kind.elt_size_in_bytes()
    }

    pub fn allocate(&self, device: Device) -> Tensor {
        Tensor::empty(&self.sizes, (self.kind, device))
    }
}

/// The error of a stage that was cut short on request.
#[derive(Debug)]
pub struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the step was abandoned")
    }
}

impl std::error::Error for Interrupted {}

/// A kernel's view of its device: the resources that its stage declared, and nothing else.
pub struct StageContext<'a> {
    pub(crate) device: Device,
    pub(crate) needs: &'a [ResourceUse],
    pub(crate) store: &'a mut TensorStore,
    pub(crate) stopping: &'a AtomicBool,
    /// Set once the step is being abandoned. It is `None` for a stage that must run to its end.
    pub(crate) interrupted: Option<&'a AtomicBool>,
    pub(crate) sinks: &'a mut HashMap<Entity, Sink>,
    pub(crate) transfer_tasks: Option<&'a Sender<TransferTask>>,
    /// Set once the kernel has asked to change a resource, after which repeating it might apply a change twice.
    pub(crate) has_written: &'a mut bool,
    pub(crate) metrics: Metrics,
    pub(crate) outputs: Vec<Output>,
}

impl StageContext<'_> {
    /// Where new tensors belong.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Gives a resource that the stage creates its contents.
    pub fn create(&mut self, resource: Entity, contents: impl Into<Contents>) -> Result<()> {
        self.check(resource, &[Access::Create])?;
        self.store.insert(resource, contents.into());
        Ok(())
    }

    /// The contents of a declared resource.
    pub fn read(&self, resource: Entity) -> Result<&Contents> {
        self.check(resource, &[Access::Read, Access::Write, Access::Consume])?;
        self.store.get(&resource).with_context(|| format!("resource {resource} is not on this device"))
    }

    /// The contents of a resource that the stage writes or consumes.
    pub fn write(&mut self, resource: Entity) -> Result<&mut Contents> {
        self.check(resource, &[Access::Write, Access::Consume])?;
        *self.has_written = true;
        self.store.get_mut(&resource).with_context(|| format!("resource {resource} is not on this device"))
    }

    /// A view of a resource's only tensor, not to be changed.
    pub fn tensor(&self, resource: Entity) -> Result<Tensor> {
        self.read(resource)?.views().map(|[tensor]| tensor)
    }

    /// A view of a resource's only tensor, to be changed in place.
    pub fn tensor_mut(&mut self, resource: Entity) -> Result<Tensor> {
        self.write(resource)?.views().map(|[tensor]| tensor)
    }

    /// Has `sink` called with a resource that the stage streams, on the transfer thread and in the order of the needs.
    pub fn stream(&mut self, resource: Entity, sink: impl FnOnce(Streamed<'_>) + Send + 'static) -> Result<()> {
        self.check(resource, &[Access::Stream])?;
        self.sinks.insert(resource, Box::new(sink));
        Ok(())
    }

    /// What copies parts of the resources that the stage fetches.
    pub fn fetcher(&self) -> Result<Fetcher> {
        let fetched = self.needs.iter().filter(|need| need.access == Access::Fetch);
        let tasks = self.transfer_tasks.context("transfers have stopped")?.clone();
        Ok(Fetcher { device: self.device, resources: fetched.map(|need| need.resource).collect(), tasks })
    }

    /// This stage's contribution to the metrics of its job's step.
    pub fn metrics(&mut self) -> &mut Metrics {
        &mut self.metrics
    }

    /// Has `bundle` inserted on the job's subject when the stage ends.
    pub fn output(&mut self, bundle: impl Bundle) {
        self.outputs.push(Box::new(|subject| {
            subject.insert(bundle);
        }));
    }

    /// Fails once the run is shutting down, or its step is being abandoned. A long kernel calls it now and then.
    pub fn keep_going(&self) -> Result<()> {
        ensure!(!self.stopping.load(Ordering::Relaxed), "the run is stopping");
        ensure!(!self.interrupted.is_some_and(|flag| flag.load(Ordering::Relaxed)), Interrupted);
        Ok(())
    }

    /// Whether the kernel may end with [`Interrupted`], after a request to stop. Its step has changed nothing yet.
    pub fn is_interruptible(&self) -> bool {
        self.interrupted.is_some()
    }

    fn check(&self, resource: Entity, allowed: &[Access]) -> Result<()> {
        let declared = self.needs.iter().any(|need| need.resource == resource && allowed.contains(&need.access));
        ensure!(declared, "the stage did not declare resource {resource} with one of {allowed:?}");
        Ok(())
    }
}

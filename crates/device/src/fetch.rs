//! How a kernel reads a resource that is too large to be on the device: a part at a time, from the tier where it lies.
//!
//! The transfer thread makes the copies, so they overlap whatever the kernel computes meanwhile.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bevy_ecs::prelude::Entity;
use crossbeam_channel::{Receiver, Sender};
use tch::{Device, Tensor};
use tidepool_torch::{GpuEvent, GpuStream};

use crate::transfer_thread::TransferTask;

/// Copies parts of the resources that a stage [fetches](tidepool_world::Access::Fetch). It must not outlive that stage.
pub struct Fetcher {
    pub(crate) device: Device,
    pub(crate) resources: Vec<Entity>,
    pub(crate) tasks: Sender<TransferTask>,
}

/// What the transfer thread is asked for.
pub(crate) struct FetchRequest {
    pub resource: Entity,
    pub ranges: Vec<Range<usize>>,
    pub target: Tensor,
    /// On a GPU, the end of the kernels that may still be reading the target.
    pub computed: Option<GpuEvent>,
}

/// A copy that has been asked for. Dropping it waits too, so that its target is not freed under it.
pub struct PendingFetch {
    device: Device,
    /// Gives the end of the copies on a GPU, where they are only queued.
    copied: Option<Receiver<Option<GpuEvent>>>,
}

impl Fetcher {
    /// Starts copying some `ranges` of the bytes of `resource` to the same places in `target`.
    ///
    /// The resource has one tensor, and `target` is a vector of as many bytes. Work that is queued already still sees
    /// what the target held.
    pub fn start(&self, resource: Entity, ranges: Vec<Range<usize>>, target: &Tensor) -> Result<PendingFetch> {
        ensure!(self.resources.contains(&resource), "the stage did not declare resource {resource} with Fetch");
        let computed = self.device.is_cuda().then(|| GpuStream::current(self.device)?.record()).transpose()?;
        let request = FetchRequest { resource, ranges, target: target.shallow_clone(), computed };
        let (sender, copied) = crossbeam_channel::bounded(1);
        self.tasks.send(TransferTask::Fetch(request, sender)).ok().context("transfers have stopped")?;
        Ok(PendingFetch { device: self.device, copied: Some(copied) })
    }
}

impl PendingFetch {
    /// Orders what the device does next after the copy.
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        let Some(copied) = self.copied.take() else { return Ok(()) };
        let event = copied.recv().ok().context("transfers have stopped")?;
        event.map_or(Ok(()), |event| GpuStream::current(self.device)?.wait(&event))
    }
}

impl Drop for PendingFetch {
    fn drop(&mut self) {
        // The transfer thread reports its own failures.
        let _ = self.finish();
    }
}

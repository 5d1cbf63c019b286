//! The worker's part in a GPU's transfers, in which streams wait for each other and the host waits for neither.
//!
//! The worker queues kernels well ahead of the GPU, and libtorch lets the compute stream reuse a freed block at once.
//! Two rules keep that safe beside copies on another stream:
//!
//! - A load's tensors are allocated by the worker when the load begins. Its copies wait for the kernels queued until
//!   then, which may still use that memory, and overlap all later ones.
//! - An offloaded tensor is held until the compute stream has waited for its copy. That wait is put off until the
//!   room is needed. A load of the same shape takes the tensor over, and then compute need not wait at all.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result};
use bevy_ecs::prelude::Entity;
use tch::{Device, Tensor};
use tidepool_torch::{GpuEvent, GpuStream, is_sole_owner};
use tidepool_world::{Movement, Transfer};

use crate::context::TensorShape;
use crate::tiers::TransferInput;

pub(crate) struct GpuTransfers {
    device: Device,
    /// The shapes of the tensors of each resource that has a copy in host memory or on disk.
    shapes: HashMap<Entity, Vec<TensorShape>>,
    /// The transfers that the compute stream has not waited for, oldest first.
    pending: VecDeque<PendingTransfer>,
    /// The start and the end of each wait of the compute stream, until they are added up.
    stalls: Vec<[GpuEvent; 2]>,
}

struct PendingTransfer {
    transfer: Transfer,
    /// What it adds to the bytes on the device.
    growth: i64,
    /// Tensors that have left the store, but that a copy may still be reading.
    held: Vec<HeldTensor>,
}

struct HeldTensor {
    tensor: Tensor,
    shape: TensorShape,
    /// Whether a load may overwrite it.
    is_reusable: bool,
}

impl GpuTransfers {
    pub fn new(device: Device) -> Self {
        Self { device, shapes: HashMap::new(), pending: VecDeque::new(), stalls: Vec::new() }
    }

    /// Notes a transfer that is about to begin. A load gets whichever of its tensors it can take over.
    pub fn admit(&mut self, transfer: Transfer, input: &mut TransferInput) -> Result<Vec<Option<Tensor>>> {
        let resource = transfer.resource;
        let mut entry = PendingTransfer { transfer, growth: 0, held: Vec::new() };
        let mut reused = Vec::new();
        match (transfer.movement, &input.contents) {
            (Movement::Store(_), Some(contents)) => {
                entry.held = contents.tensors.iter().map(HeldTensor::new).collect();
                entry.growth = -entry.held_bytes();
                self.shapes.insert(resource, contents.tensors.iter().map(TensorShape::of).collect());
            }
            (Movement::Drop, Some(contents)) => {
                entry.held = contents.tensors.iter().map(HeldTensor::new).collect();
                entry.growth = -entry.held_bytes();
                if !self.is_being_streamed(resource) {
                    entry.held.clear();
                }
                // The room is counted on at once, so the transfer thread must not be the one to free it.
                input.contents = None;
            }
            (Movement::Load(_), _) => {
                let shapes = self.shapes.get(&resource).context("the resource to load has no copy")?;
                entry.growth = shapes.iter().map(|shape| shape.bytes() as i64).sum();
                reused = shapes.iter().map(|shape| take_reusable(&mut self.pending, shape)).collect();
            }
            (Movement::Forget, _) => drop(self.shapes.remove(&resource)),
            _ => {}
        }
        self.pending.push_back(entry);
        Ok(reused)
    }

    /// Takes back the latest transfer, which could not begin after all.
    pub fn withdraw(&mut self) {
        self.pending.pop_back();
    }

    /// The tensors that a load of `resource` fills: those in `reused`, and new ones for the rest.
    pub fn allocate(&self, resource: Entity, reused: Vec<Option<Tensor>>) -> Vec<Tensor> {
        let shapes = &self.shapes[&resource];
        reused
            .into_iter()
            .zip(shapes)
            .map(|(tensor, shape)| tensor.unwrap_or_else(|| shape.allocate(self.device)))
            .collect()
    }

    /// How many of the oldest transfers must be waited for, so that what is held takes no room that was given away.
    ///
    /// Placement allows for transfers that end one after another, at any time. So the device may hold as much as it
    /// would at the worst point of that sequence, and no more.
    pub fn num_to_await_for_room(&self) -> usize {
        let mut count = self.pending.len();
        let mut held_bytes = 0;
        let mut allowed_bytes = 0;
        let mut freed_bytes = 0;
        for (index, entry) in self.pending.iter().enumerate().rev() {
            held_bytes += entry.held_bytes();
            freed_bytes -= entry.growth;
            allowed_bytes = freed_bytes.max(allowed_bytes);
            if held_bytes <= allowed_bytes {
                count = index;
            }
        }
        count
    }

    /// What the allocator counts beyond the resources on the device.
    pub fn held_bytes(&self) -> u64 {
        self.pending.iter().map(PendingTransfer::held_bytes).sum::<i64>() as u64
    }

    /// The end of the kernels that have been queued so far.
    pub fn computed(&self) -> Result<GpuEvent> {
        GpuStream::current(self.device)?.record()
    }

    /// Orders later kernels after the `count` oldest transfers, the last of whose copies ends at `copied`.
    pub fn finish(&mut self, count: usize, copied: Option<&GpuEvent>) -> Result<()> {
        if let Some(copied) = copied {
            let compute = GpuStream::current(self.device)?;
            let start = compute.record_timed()?;
            compute.wait(copied)?;
            self.stalls.push([start, compute.record_timed()?]);
        }
        self.pending.drain(..count);
        Ok(())
    }

    /// How long the compute stream has stood waiting since the last call. It must have caught up with the host.
    pub fn take_stalled_time(&mut self) -> Result<Duration> {
        self.stalls.drain(..).map(|[start, end]| end.since(&start)).sum()
    }

    fn is_being_streamed(&self, resource: Entity) -> bool {
        let mut transfers = self.pending.iter().map(|entry| entry.transfer);
        transfers.any(|transfer| transfer.resource == resource && transfer.movement == Movement::Stream)
    }
}

impl PendingTransfer {
    fn held_bytes(&self) -> i64 {
        self.held.iter().map(|held| held.shape.bytes() as i64).sum()
    }
}

impl HeldTensor {
    fn new(tensor: &Tensor) -> Self {
        // This must be asked before a second handle exists.
        let is_reusable = is_sole_owner(tensor) && tensor.is_contiguous();
        Self { tensor: tensor.shallow_clone(), shape: TensorShape::of(tensor), is_reusable }
    }
}

/// The latest held tensor of `shape` that a load may overwrite. The load's copies come after its own on one stream.
fn take_reusable(pending: &mut VecDeque<PendingTransfer>, shape: &TensorShape) -> Option<Tensor> {
    pending.iter_mut().rev().find_map(|entry| {
        let index = entry.held.iter().position(|held| held.is_reusable && held.shape == *shape)?;
        Some(entry.held.swap_remove(index).tensor)
    })
}

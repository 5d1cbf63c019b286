//! The host tier and the disk, as the transfer thread keeps them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use bevy_ecs::prelude::Entity;
use tch::{Device, Kind, Tensor};
use tidepool_torch::HostBuffer;
use tidepool_world::{Movement, Tier, Transfer};

use crate::spill::{CHUNK_BYTES, Extent, SpillFile};
use crate::stream::{Consumer, Sink};
use crate::{Contents, SpillFolder, Streamed};

/// What the worker hands over with a transfer.
#[derive(Default)]
pub(crate) struct Cargo {
    pub contents: Option<Contents>,
    pub sink: Option<Sink>,
}

/// The copies that lie below a device.
pub(crate) struct Tiers {
    device: Device,
    spill: SpillFile,
    copies: HashMap<Entity, StoredCopy>,
}

struct StoredCopy {
    shapes: Vec<(Vec<i64>, Kind)>,
    scalars: Vec<f64>,
    place: Place,
}

enum Place {
    /// One buffer for each chunk.
    Host(Vec<HostBuffer>),
    Disk(Extent),
}

impl Tiers {
    pub fn new(device: Device, folder: SpillFolder) -> Self {
        Self { device, spill: SpillFile::new(folder, device), copies: HashMap::new() }
    }

    pub fn carry_out(
        &mut self,
        Transfer { resource, movement, .. }: Transfer,
        Cargo { contents, sink }: Cargo,
    ) -> Result<Option<Contents>> {
        match movement {
            Movement::Store(tier) => {
                let copy = self.store(contents.context("the resource to offload is not on the device")?, tier)?;
                self.copies.insert(resource, copy);
            }
            Movement::Load(_) => return self.load(resource).map(Some),
            Movement::Forget => {
                if let Some(StoredCopy { place: Place::Disk(extent), .. }) = self.copies.remove(&resource) {
                    self.spill.release(extent);
                }
            }
            Movement::Stream => {
                let sink = sink.context("the resource to stream has no sink")?;
                match contents {
                    Some(contents) => self.stream_from_device(contents, sink),
                    None => self.stream_from_copy(resource, sink)?,
                }
            }
            Movement::Drop => {}
        }
        Ok(None)
    }

    fn store(&mut self, contents: Contents, tier: Tier) -> Result<StoredCopy> {
        let chunks = byte_chunks(&contents.tensors);
        HostBuffer::follow_compute(self.device)?;
        let to_host = |chunk: &Tensor| {
            let mut buffer =
                HostBuffer::new(chunk.numel(), self.device).context("cannot offload; lower `devices.host_memory`")?;
            buffer.copy_from(chunk).map(|()| buffer)
        };
        let place = match tier {
            Tier::Host => Place::Host(chunks.iter().map(to_host).collect::<Result<_>>()?),
            _ => Place::Disk(self.spill.write(&chunks)?),
        };
        let shapes = contents.tensors.iter().map(|tensor| (tensor.size(), tensor.kind())).collect();
        Ok(StoredCopy { shapes, scalars: contents.scalars, place })
    }

    fn stream_from_device(&self, Contents { tensors, scalars }: Contents, sink: Sink) {
        let mut produce = |consume: Consumer<'_>| {
            let chunks = byte_chunks(&tensors);
            let mut buffer = HostBuffer::new(if self.device.is_cuda() { CHUNK_BYTES } else { 0 }, self.device)?;
            HostBuffer::follow_compute(self.device)?;
            chunks.iter().try_for_each(|chunk| consume(buffer.read(chunk)?))
        };
        sink(Streamed { kinds: tensors.iter().map(Tensor::kind).collect(), scalars, produce: &mut produce });
    }

    fn stream_from_copy(&mut self, resource: Entity, sink: Sink) -> Result<()> {
        let StoredCopy { shapes, scalars, place } =
            self.copies.get_mut(&resource).context("the resource to stream has no copy")?;
        let tensor_bytes =
            shapes.iter().map(|(shape, kind)| shape.iter().product::<i64>() as usize * kind.elt_size_in_bytes());
        let lengths: Vec<_> = tensor_bytes
            .flat_map(|bytes| (0..bytes).step_by(CHUNK_BYTES).map(move |start| CHUNK_BYTES.min(bytes - start)))
            .collect();
        let mut produce = |consume: Consumer<'_>| match place {
            Place::Host(buffers) => {
                buffers.iter_mut().zip(&lengths).try_for_each(|(buffer, &length)| consume(&buffer.bytes()[..length]))
            }
            Place::Disk(extent) => {
                self.spill.read(extent, &lengths, |buffer, index| consume(&buffer.bytes()[..lengths[index]]))
            }
        };
        let kinds = shapes.iter().map(|&(_, kind)| kind).collect();
        sink(Streamed { kinds, scalars: scalars.clone(), produce: &mut produce });
        Ok(())
    }

    fn load(&mut self, resource: Entity) -> Result<Contents> {
        let copy = self.copies.get_mut(&resource).context("the resource to load has no copy")?;
        let tensors: Vec<_> =
            copy.shapes.iter().map(|(shape, kind)| Tensor::empty(shape, (*kind, self.device))).collect();
        let mut chunks = byte_chunks(&tensors);
        // Queued kernels may still be using the memory that these tensors were given.
        HostBuffer::follow_compute(self.device)?;
        match &mut copy.place {
            Place::Host(buffers) => {
                buffers.iter_mut().zip(&mut chunks).try_for_each(|(buffer, chunk)| buffer.copy_to(chunk))?
            }
            Place::Disk(extent) => {
                let lengths: Vec<_> = chunks.iter().map(Tensor::numel).collect();
                self.spill.read(extent, &lengths, |buffer, index| buffer.copy_to(&mut chunks[index]))?
            }
        }
        Ok(Contents { tensors, scalars: copy.scalars.clone() })
    }
}

fn byte_chunks(tensors: &[Tensor]) -> Vec<Tensor> {
    let filled = tensors.iter().filter(|tensor| tensor.numel() > 0);
    filled
        .flat_map(|tensor| tensor.contiguous().view(-1).view_dtype(Kind::Uint8).split(CHUNK_BYTES as i64, 0))
        .collect()
}

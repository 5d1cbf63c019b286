//! The thread that makes a device's transfers, so that they overlap its stages.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use bevy_ecs::prelude::Entity;
use crossbeam_channel::{Receiver, Sender};
use tch::{Device, Kind, Tensor};
use tidepool_torch::HostBuffer;
use tidepool_world::{Movement, Tier, Transfer};

use crate::context::Store;
use crate::spill::{CHUNK_BYTES, Extent, SpillFile};
use crate::thread::Reporter;
use crate::{Contents, Report, SpillFolder};

/// The worker's end of the lane.
pub(crate) struct Lane {
    transfers: Option<Sender<(Transfer, Option<Contents>)>>,
    /// One message for each transfer that ends, with what it loaded.
    arrivals: Receiver<Option<(Entity, Contents)>>,
    begun: u64,
    ended: u64,
    handle: Option<JoinHandle<()>>,
}

impl Lane {
    pub fn start(device: Device, folder: SpillFolder, reporter: Reporter, stopping: Arc<AtomicBool>) -> Result<Self> {
        let (transfers, queue) = crossbeam_channel::unbounded::<(Transfer, _)>();
        let (arrived, arrivals) = crossbeam_channel::unbounded();
        let serve = move || {
            let mut tiers = Tiers { device, spill: SpillFile::new(folder, device), copies: HashMap::new() };
            for (transfer, leaving) in queue.into_iter().take_while(|_| !stopping.load(Ordering::Relaxed)) {
                match tidepool_torch::catch(|| tiers.carry_out(transfer, leaving)) {
                    Ok(loaded) => {
                        reporter.send(Report::Moved(Ok(transfer)));
                        let _ = arrived.send(loaded.map(|contents| (transfer.resource, contents)));
                    }
                    Err(error) => return reporter.send(Report::Moved(Err(error))),
                }
            }
        };
        let handle = std::thread::Builder::new()
            .name("transfers".into())
            .spawn(serve)
            .context("cannot start a transfer thread")?;
        Ok(Self { transfers: Some(transfers), arrivals, begun: 0, ended: 0, handle: Some(handle) })
    }

    /// Queues `transfer`, taking from `store` whatever leaves it.
    pub fn begin(&mut self, transfer: Transfer, store: &mut Store) -> Result<()> {
        let mut leaving = None;
        if matches!(transfer.movement, Movement::Store(_) | Movement::Drop) {
            if !store.contains_key(&transfer.resource) {
                // It was prefetched, and has not been collected.
                self.wait_for(u64::MAX, store)?;
            }
            leaving = store.remove(&transfer.resource);
        }
        self.begun += 1;
        self.transfers.as_ref().and_then(|queue| queue.send((transfer, leaving)).ok()).context("transfers have stopped")
    }

    /// Waits until `count` transfers have ended, or all of them, and puts what they loaded in `store`.
    pub fn wait_for(&mut self, count: u64, store: &mut Store) -> Result<()> {
        while self.ended < count.min(self.begun) {
            store.extend(self.arrivals.recv().ok().context("transfers have stopped")?);
            self.ended += 1;
        }
        Ok(())
    }

    /// Every transfer must have ended.
    pub fn restart_count(&mut self) {
        (self.begun, self.ended) = (0, 0);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.transfers = None;
        if let Some(handle) = self.handle.take() {
            let _ = handle.join();
        }
    }
}

/// The copies that lie below a device.
struct Tiers {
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
    fn carry_out(
        &mut self,
        Transfer { resource, movement, .. }: Transfer,
        leaving: Option<Contents>,
    ) -> Result<Option<Contents>> {
        match movement {
            Movement::Store(tier) => {
                let copy = self.store(leaving.context("the resource to offload is not on the device")?, tier)?;
                self.copies.insert(resource, copy);
            }
            Movement::Load(_) => return self.load(resource).map(Some),
            Movement::Forget => {
                if let Some(StoredCopy { place: Place::Disk(extent), .. }) = self.copies.remove(&resource) {
                    self.spill.release(extent);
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
            Place::Disk(extent) => self.spill.read(extent, &mut chunks)?,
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

//! The host tier and the disk, as the transfer thread keeps them.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bevy_ecs::prelude::Entity;
use tch::{Device, Tensor};
use tidepool_torch::{GpuEvent, GpuStream, HostBuffer, cpu_bytes, use_device};
use tidepool_world::{Movement, OWN_RANK_LOG, Tier, Transfer};

use crate::context::TensorShape;
use crate::fetch::FetchRequest;
use crate::host_tier::HostTier;
use crate::spill::{Extent, SpillFile};
use crate::staging::{CHUNK_BYTES, StagingBuffers, byte_chunks, within_chunks};
use crate::stream::{Consumer, Sink};
use crate::{Contents, SpillFolder, Streamed};

/// What the worker hands over with a transfer.
#[derive(Default)]
pub(crate) struct TransferInput {
    /// What is to be stored, dropped or streamed.
    pub contents: Option<Contents>,
    pub sink: Option<Sink>,
    /// On a GPU, the tensors that a load fills.
    pub targets: Option<Vec<Tensor>>,
    /// On a GPU, the end of the kernels that were queued before the transfer began.
    pub computed: Option<GpuEvent>,
}

/// What the worker gets back once a transfer has ended.
pub(crate) struct TransferOutput {
    /// The transfer as it was made. One meant for the host tier may have gone to disk.
    pub transfer: Transfer,
    pub loaded: Option<Contents>,
    /// On a GPU, the end of the transfer's copies, which so far are only queued.
    pub copied: Option<GpuEvent>,
}

/// The copies of a device's resources that are in host memory or on disk.
pub(crate) struct Tiers {
    device: Device,
    /// On a GPU, the stream of all this thread's copies.
    stream: Option<GpuStream>,
    staging: StagingBuffers,
    host: HostTier,
    spill: SpillFile,
    copies: HashMap<Entity, StoredCopy>,
    has_warned_of_host: bool,
}

struct StoredCopy {
    shapes: Vec<TensorShape>,
    scalars: Vec<f64>,
    place: Place,
}

enum Place {
    /// One buffer for each chunk.
    Host(Vec<HostBuffer>),
    Disk(Extent),
}

impl Tiers {
    /// Makes the calling thread that of `device`'s transfers.
    pub fn new(device: Device, folder: SpillFolder) -> Result<Self> {
        let mut staging = StagingBuffers::new(device);
        let mut stream = None;
        if device.is_cuda() {
            use_device(device)?;
            stream.insert(GpuStream::for_transfers(device)?).make_current()?;
            // The disk takes over when no more memory can be pinned, and by then it would be too late for these.
            staging.reserve()?;
        }
        Ok(Self {
            device,
            stream,
            staging,
            host: HostTier::new(device),
            spill: SpillFile::new(folder),
            copies: HashMap::new(),
            has_warned_of_host: false,
        })
    }

    pub fn carry_out(&mut self, mut transfer: Transfer, input: TransferInput) -> Result<TransferOutput> {
        if let (Some(stream), Some(computed)) = (self.stream, &input.computed) {
            stream.wait(computed)?;
        }
        let resource = transfer.resource;
        let mut loaded = None;
        match transfer.movement {
            Movement::Store(tier) => {
                let contents = input.contents.context("the resource to offload is not on the device")?;
                let copy = self.store(contents, tier)?;
                if let Place::Disk(_) = copy.place {
                    transfer.movement = Movement::Store(Tier::Disk);
                }
                self.copies.insert(resource, copy);
            }
            Movement::Load(_) => loaded = Some(self.load(resource, input.targets)?),
            Movement::Forget => self.forget(resource),
            Movement::Stream => {
                let sink = input.sink.context("the resource to stream has no sink")?;
                match input.contents {
                    Some(contents) => self.stream_from_device(contents, sink)?,
                    None => self.stream_from_copy(resource, sink)?,
                }
            }
            Movement::Drop => {}
        }
        let copied = self.stream.filter(|_| transfer.tier().is_some()).map(GpuStream::record).transpose()?;
        Ok(TransferOutput { transfer, loaded, copied })
    }

    /// Makes the copies of `request`. On a GPU they are only queued, and the result is their end.
    pub fn fetch(&mut self, request: FetchRequest) -> Result<Option<GpuEvent>> {
        let FetchRequest { resource, ranges, target, computed } = request;
        if let (Some(stream), Some(computed)) = (self.stream, &computed) {
            stream.wait(computed)?;
        }
        let copy = self.copies.get_mut(&resource).context("the resource to fetch has no copy")?;
        let is_as_large = matches!(&copy.shapes[..], [shape] if shape.bytes() == target.numel());
        ensure!(is_as_large, "a resource is fetched only if it is one tensor, into as many bytes");

        for (turn, piece) in ranges.into_iter().flat_map(within_chunks).enumerate() {
            let mut part = target.narrow(0, piece.start as i64, piece.len() as i64);
            match &mut copy.place {
                Place::Host(buffers) => {
                    buffers[piece.start / CHUNK_BYTES].copy_part_to(piece.start % CHUNK_BYTES, &mut part)?
                }
                Place::Disk(extent) => self.spill.read_part(extent, piece, self.staging.buffer(turn)?, &mut part)?,
            }
        }
        if let Place::Disk(_) = copy.place {
            self.spill.leave_page_cache()?;
        }
        self.stream.map(GpuStream::record).transpose()
    }

    fn store(&mut self, contents: Contents, tier: Tier) -> Result<StoredCopy> {
        let chunks = byte_chunks(&contents.tensors);
        let buffers = if tier == Tier::Host { self.host_buffers(&chunks) } else { None };
        let place = match buffers {
            Some(mut buffers) => {
                buffers.iter_mut().zip(&chunks).try_for_each(|(buffer, chunk)| buffer.copy_from(chunk))?;
                Place::Host(buffers)
            }
            None => Place::Disk(self.spill.write(&chunks, &mut self.staging)?),
        };
        let shapes = contents.tensors.iter().map(TensorShape::of).collect();
        Ok(StoredCopy { shapes, scalars: contents.scalars, place })
    }

    /// A host buffer for each chunk, or `None` if the host has less memory than its budget says.
    fn host_buffers(&mut self, chunks: &[Tensor]) -> Option<Vec<HostBuffer>> {
        let buffers = self.host.take(chunks);
        if let Err(error) = &buffers
            && !std::mem::replace(&mut self.has_warned_of_host, true)
        {
            let error = error.to_string();
            let cause = error.lines().next().unwrap_or_default();
            tracing::warn!(
                target: OWN_RANK_LOG,
                "the host tier has no more memory ({cause}), so the rest is spilled to disk; lower `devices.host_memory`"
            );
        }
        buffers.ok()
    }

    fn load(&mut self, resource: Entity, targets: Option<Vec<Tensor>>) -> Result<Contents> {
        let copy = self.copies.get_mut(&resource).context("the resource to load has no copy")?;
        let tensors = targets.unwrap_or_else(|| copy.shapes.iter().map(|shape| shape.allocate(self.device)).collect());
        let mut chunks = byte_chunks(&tensors);
        match &mut copy.place {
            Place::Host(buffers) => {
                buffers.iter_mut().zip(&mut chunks).try_for_each(|(buffer, chunk)| buffer.copy_to(chunk))?
            }
            Place::Disk(extent) => {
                let lengths: Vec<_> = chunks.iter().map(Tensor::numel).collect();
                self.spill
                    .read(extent, &lengths, &mut self.staging, |buffer, index| buffer.copy_to(&mut chunks[index]))?
            }
        }
        Ok(Contents { tensors, scalars: copy.scalars.clone() })
    }

    fn forget(&mut self, resource: Entity) {
        match self.copies.remove(&resource).map(|copy| copy.place) {
            Some(Place::Host(buffers)) => self.host.release(buffers),
            Some(Place::Disk(extent)) => self.spill.release(extent),
            None => {}
        }
    }

    fn stream_from_device(&mut self, Contents { tensors, scalars }: Contents, sink: Sink) -> Result<()> {
        let mut has_read_all = false;
        let mut produce = |consume: Consumer<'_>| {
            let chunks = byte_chunks(&tensors);
            if self.device.is_cuda() {
                self.staging.download(&chunks, |bytes, length| consume(&bytes[..length]))?;
            } else {
                for chunk in &chunks {
                    #[expect(unsafe_code, reason = "a checkpoint would otherwise copy every byte once more")]
                    // SAFETY: a stage that writes a resource waits until its stream has ended.
                    consume(unsafe { cpu_bytes(chunk) }?)?;
                }
            }
            has_read_all = true;
            Ok(())
        };
        sink(Streamed { kinds: tensors.iter().map(Tensor::kind).collect(), scalars, produce: &mut produce });
        // A sink that gave up may have left a copy queued, which must end before the tensors change.
        self.stream.filter(|_| !has_read_all).map_or(Ok(()), GpuStream::synchronize)
    }

    fn stream_from_copy(&mut self, resource: Entity, sink: Sink) -> Result<()> {
        let StoredCopy { shapes, scalars, place } =
            self.copies.get_mut(&resource).context("the resource to stream has no copy")?;
        let lengths: Vec<_> = (shapes.iter().map(TensorShape::bytes))
            .flat_map(|bytes| (0..bytes).step_by(CHUNK_BYTES).map(move |start| CHUNK_BYTES.min(bytes - start)))
            .collect();
        let mut produce = |consume: Consumer<'_>| match place {
            Place::Host(buffers) => {
                buffers.iter_mut().zip(&lengths).try_for_each(|(buffer, &length)| consume(&buffer.bytes()?[..length]))
            }
            Place::Disk(extent) => self
                .spill
                .read(extent, &lengths, &mut self.staging, |buffer, index| consume(&buffer.bytes()?[..lengths[index]])),
        };
        let kinds = shapes.iter().map(|shape| shape.kind).collect();
        sink(Streamed { kinds, scalars: scalars.clone(), produce: &mut produce });
        Ok(())
    }
}

impl Drop for Tiers {
    fn drop(&mut self) {
        // Queued copies still use the tensors that the worker frees next. A GPU that has failed runs none.
        if let Some(stream) = self.stream {
            let _ = stream.synchronize();
        }
    }
}

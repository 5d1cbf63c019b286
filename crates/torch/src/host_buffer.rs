//! Main memory through which tensors travel to and from a device.

use std::ptr::copy_nonoverlapping;

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::gpu_stream::{GpuEvent, GpuStream};
use crate::shim;

/// Bytes that start on a page, as direct disk access needs. For a GPU they are pinned.
///
/// A copy to or from a GPU is only queued, on the calling thread's current stream. The GPU's tensor has to keep its
/// memory until that copy has run, or the copy is of another tensor's bytes.
pub struct HostBuffer(Backing);

enum Backing {
    /// Not a tensor, because those count as the CPU device's own memory.
    Plain(Vec<Page>),
    Pinned {
        memory: Tensor,
        /// The stream and the end of the latest copy, until the host has waited for it.
        copied: Option<(GpuStream, GpuEvent)>,
    },
}

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Page([u8; HostBuffer::PAGE_BYTES]);

impl HostBuffer {
    /// What sizes and addresses are multiples of.
    pub const PAGE_BYTES: usize = 4096;

    /// At least `bytes` bytes, for copies to and from `device`. What they hold at first is arbitrary.
    pub fn new(bytes: usize, device: Device) -> Result<Self> {
        let pages = bytes.div_ceil(Self::PAGE_BYTES).max(1);
        if device == Device::Cpu {
            let mut memory = Vec::new();
            memory.try_reserve_exact(pages)?;
            memory.resize(pages, Page([0; _]));
            return Ok(Self(Backing::Plain(memory)));
        }
        let mut tensor = std::ptr::null_mut();
        // SAFETY: on success the shim leaves a new tensor of bytes that nothing else owns.
        let memory = unsafe {
            shim::tidepool_pinned_bytes((pages * Self::PAGE_BYTES) as i64, &mut tensor).into_result()?;
            Tensor::from_ptr(tensor)
        };
        Ok(Self(Backing::Pinned { memory, copied: None }))
    }

    /// How many bytes it has.
    pub fn capacity(&self) -> usize {
        match &self.0 {
            Backing::Plain(pages) => size_of_val(&pages[..]),
            Backing::Pinned { memory, .. } => memory.numel(),
        }
    }

    /// The whole buffer. It first waits for the copies that have been queued.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        let start = match &mut self.0 {
            Backing::Plain(pages) => pages.as_mut_ptr().cast(),
            Backing::Pinned { memory, copied } => {
                if let Some((_, event)) = copied {
                    event.synchronize()?;
                }
                *copied = None;
                memory.data_ptr().cast()
            }
        };
        // SAFETY: the memory is ours alone, and no copy is in progress.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, self.capacity()) })
    }

    /// Fills its start from `source`, which is a vector of bytes.
    pub fn copy_from(&mut self, source: &Tensor) -> Result<()> {
        let len = self.checked_len(0, source)?;
        match &mut self.0 {
            Backing::Pinned { memory, copied } => {
                queue_copy(&memory.narrow(0, 0, len as i64), source, source.device(), copied)
            }
            Backing::Plain(pages) => {
                // A plain copy leaves libtorch's threads to compute.
                // SAFETY: both have `len` bytes of main memory, and no tensor lies in these pages.
                unsafe { copy_nonoverlapping(source.data_ptr().cast::<u8>(), pages.as_mut_ptr().cast(), len) };
                Ok(())
            }
        }
    }

    /// Fills `target`, which is a vector of bytes, from its start.
    pub fn copy_to(&mut self, target: &mut Tensor) -> Result<()> {
        self.copy_part_to(0, target)
    }

    /// The same from its byte `offset` on.
    pub fn copy_part_to(&mut self, offset: usize, target: &mut Tensor) -> Result<()> {
        let len = self.checked_len(offset, target)?;
        match &mut self.0 {
            Backing::Pinned { memory, copied } => {
                queue_copy(target, &memory.narrow(0, offset as i64, len as i64), target.device(), copied)
            }
            Backing::Plain(pages) => {
                // SAFETY: both have `len` bytes of main memory there, and no tensor lies in these pages.
                unsafe { copy_nonoverlapping(pages.as_ptr().cast::<u8>().add(offset), target.data_ptr().cast(), len) };
                Ok(())
            }
        }
    }

    /// The length of `tensor`, if it can be copied to or from this buffer at `offset`.
    fn checked_len(&self, offset: usize, tensor: &Tensor) -> Result<usize> {
        let len = byte_vector_len(tensor)?;
        ensure!(offset + len <= self.capacity(), "{len} bytes do not fit in a host buffer of {}", self.capacity());
        let is_pinned = matches!(self.0, Backing::Pinned { .. });
        let is_reachable = if is_pinned { tensor.device().is_cuda() } else { tensor.device() == Device::Cpu };
        ensure!(is_reachable, "a host buffer was made for another device than {:?}", tensor.device());
        Ok(len)
    }
}

/// The bytes of `source` where they lie. It is a vector of bytes on the CPU.
///
/// # Safety
/// While the slice is in use, nothing writes to the tensor's memory or resizes it, through any handle.
pub unsafe fn cpu_bytes(source: &Tensor) -> Result<&[u8]> {
    let len = byte_vector_len(source)?;
    ensure!(source.device() == Device::Cpu, "the bytes of a tensor on {:?} cannot be read in place", source.device());
    // SAFETY: the tensor has `len` bytes of main memory and is borrowed for as long, and the caller promises no write.
    Ok(unsafe { std::slice::from_raw_parts(source.data_ptr().cast(), len) })
}

fn byte_vector_len(tensor: &Tensor) -> Result<usize> {
    let is_vector = tensor.dim() == 1 && tensor.is_contiguous() && tensor.numel() > 0;
    ensure!(
        is_vector && tensor.kind() == Kind::Uint8,
        "expected a contiguous vector of bytes, and got {:?} of shape {:?}",
        tensor.kind(),
        tensor.size()
    );
    Ok(tensor.numel())
}

/// Queues a copy on this thread's stream of `gpu`, and makes it the `latest` of its buffer.
fn queue_copy(target: &Tensor, source: &Tensor, gpu: Device, latest: &mut Option<(GpuStream, GpuEvent)>) -> Result<()> {
    let stream = GpuStream::current(gpu)?;
    // The host waits only for the latest copy, so that has to follow the earlier ones.
    if let Some((_, earlier)) = latest.as_ref().filter(|(earlier_stream, _)| *earlier_stream != stream) {
        stream.wait(earlier)?;
    }
    // SAFETY: both pointers are live tensors.
    unsafe { shim::tidepool_queue_copy(target.as_ptr(), source.as_ptr()) }.into_result()?;
    *latest = Some((stream, stream.record()?));
    Ok(())
}

//! Main memory through which tensors travel to and from a device.

use anyhow::Result;
use tch::{Device, Tensor};

use crate::host::Elements;
use crate::shim;

/// Bytes that start on a page, as direct disk access needs. For a GPU they are pinned, and reused by libtorch.
pub struct HostBuffer(Backing);

enum Backing {
    /// Not a tensor, because those count as the CPU device's own memory.
    Plain(Vec<Page>),
    Pinned(Tensor),
}

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Page([u8; HostBuffer::PAGE_BYTES]);

impl HostBuffer {
    /// What sizes and addresses are multiples of.
    pub const PAGE_BYTES: usize = 4096;

    /// At least `bytes` bytes, for copies to and from `device`.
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
        unsafe {
            shim::tidepool_pinned_bytes((pages * Self::PAGE_BYTES) as i64, &mut tensor).into_result()?;
            let tensor = Tensor::from_ptr(tensor);
            tensor.data_ptr().cast::<u8>().write_bytes(0, tensor.numel());
            Ok(Self(Backing::Pinned(tensor)))
        }
    }

    /// All of it.
    pub fn bytes(&mut self) -> &mut [u8] {
        let (start, len) = match &mut self.0 {
            Backing::Plain(pages) => (pages.as_mut_ptr().cast(), size_of_val(&pages[..])),
            Backing::Pinned(tensor) => (tensor.data_ptr().cast(), tensor.numel()),
        };
        // SAFETY: the memory is ours alone, and no copy is in progress between calls.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    /// Orders this thread's later copies after all that has been queued on `device` so far.
    pub fn follow_compute(device: Device) -> Result<()> {
        let Device::Cuda(index) = device else { return Ok(()) };
        // SAFETY: the call takes no pointer.
        Ok(unsafe { shim::tidepool_follow_compute_stream(index.try_into()?) }.into_result()?)
    }

    /// Fills its start from `source`, a vector of bytes that is not empty and that nothing is writing.
    pub fn copy_from(&mut self, source: &Tensor) -> Result<()> {
        if let Backing::Pinned(pinned) = &self.0 {
            return copy_beside_compute(&pinned.narrow(0, 0, source.numel() as i64), source);
        }
        let elements = Elements::of(source);
        // SAFETY: the caller's promise. A plain copy leaves libtorch's threads to compute.
        self.bytes()[..source.numel()].copy_from_slice(unsafe { elements.all() });
        Ok(())
    }

    /// The bytes of `source`, which is as for [`copy_from`](Self::copy_from). They are copied only from a GPU.
    pub fn read<'a>(&'a mut self, source: &'a Tensor) -> Result<&'a [u8]> {
        if let Backing::Plain(_) = self.0 {
            // SAFETY: the bytes are the tensor's, which is borrowed for as long, and the caller promises no write.
            return Ok(unsafe { &*std::ptr::from_ref(Elements::<u8>::of(source).all()) });
        }
        self.copy_from(source)?;
        Ok(&self.bytes()[..source.numel()])
    }

    /// Fills `target`, a vector of bytes that is not empty and that nothing else is using, from its start.
    pub fn copy_to(&mut self, target: &mut Tensor) -> Result<()> {
        let len = target.numel();
        if let Backing::Pinned(pinned) = &self.0 {
            return copy_beside_compute(target, &pinned.narrow(0, 0, len as i64));
        }
        let elements = Elements::of(target);
        // SAFETY: the caller's promise.
        unsafe { elements.part(0..len) }.copy_from_slice(&self.bytes()[..len]);
        Ok(())
    }
}

/// Copies on a stream of its own, and waits for that stream alone.
fn copy_beside_compute(target: &Tensor, source: &Tensor) -> Result<()> {
    // SAFETY: both pointers are live tensors, and the copy has ended when the call returns.
    Ok(unsafe { shim::tidepool_copy_on_transfer_stream(target.as_ptr(), source.as_ptr()) }.into_result()?)
}

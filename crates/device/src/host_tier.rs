//! The buffers that hold offloaded resources in main memory.

use std::collections::HashMap;

use anyhow::Result;
use tch::{Device, Tensor};
use tidepool_torch::HostBuffer;

/// Gives out one buffer for each chunk.
///
/// A GPU's are kept for reuse here rather than by libtorch. All their copies are on one stream, so a buffer can be
/// given out again while its last copy is still queued. libtorch would pin more memory instead, beyond the budget.
pub(crate) struct HostTier {
    device: Device,
    /// Buffers that are free for reuse, by capacity.
    spare: HashMap<usize, Vec<HostBuffer>>,
}

impl HostTier {
    pub fn new(device: Device) -> Self {
        Self { device, spare: HashMap::new() }
    }

    /// A buffer for each of `chunks`, or an error if the host has no memory for them all.
    pub fn take(&mut self, chunks: &[Tensor]) -> Result<Vec<HostBuffer>> {
        let mut buffers = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            match self.take_one(chunk.numel()) {
                Ok(buffer) => buffers.push(buffer),
                Err(error) => {
                    self.release(buffers);
                    return Err(error);
                }
            }
        }
        Ok(buffers)
    }

    pub fn release(&mut self, buffers: Vec<HostBuffer>) {
        if self.device.is_cuda() {
            for buffer in buffers {
                self.spare.entry(buffer.capacity()).or_default().push(buffer);
            }
        }
    }

    fn take_one(&mut self, bytes: usize) -> Result<HostBuffer> {
        if !self.device.is_cuda() {
            return HostBuffer::new(bytes, self.device);
        }
        // libtorch pins a power of two in any case.
        let capacity = bytes.next_power_of_two().max(HostBuffer::PAGE_BYTES);
        match self.spare.get_mut(&capacity).and_then(Vec::pop) {
            Some(buffer) => Ok(buffer),
            None => HostBuffer::new(capacity, self.device),
        }
    }
}

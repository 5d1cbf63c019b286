//! Buffers through which bytes pass between a device and a file or a sink.

use std::ops::Range;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};
use tidepool_torch::HostBuffer;

/// Tensors travel in pieces of at most this size.
pub(crate) const CHUNK_BYTES: usize = 4 << 20;

/// A GPU has two buffers, so that it copies one chunk while the host reads or writes another.
pub(crate) struct StagingBuffers {
    device: Device,
    /// Empty until they are first needed.
    buffers: Vec<HostBuffer>,
}

impl StagingBuffers {
    pub fn new(device: Device) -> Self {
        Self { device, buffers: Vec::new() }
    }

    /// Allocates the buffers, if that has not been done.
    pub fn reserve(&mut self) -> Result<()> {
        let count = if self.device.is_cuda() { 2 } else { 1 };
        while self.buffers.len() < count {
            let buffer = HostBuffer::new(CHUNK_BYTES, self.device).context("the host has no memory for transfers")?;
            self.buffers.push(buffer);
        }
        Ok(())
    }

    /// The buffer through which the chunk at `index` passes.
    pub fn buffer(&mut self, index: usize) -> Result<&mut HostBuffer> {
        self.reserve()?;
        let turn = index % self.buffers.len();
        Ok(&mut self.buffers[turn])
    }

    /// Calls `consume` for each of `chunks` in order, with a buffer that starts with its bytes, and with its length.
    pub fn download(&mut self, chunks: &[Tensor], mut consume: impl FnMut(&[u8], usize) -> Result<()>) -> Result<()> {
        self.reserve()?;
        let num_buffers = self.buffers.len();
        for (buffer, chunk) in self.buffers.iter_mut().zip(chunks) {
            buffer.copy_from(chunk)?;
        }
        for (index, chunk) in chunks.iter().enumerate() {
            let buffer = self.buffer(index)?;
            consume(buffer.bytes()?, chunk.numel())?;
            if let Some(later_chunk) = chunks.get(index + num_buffers) {
                buffer.copy_from(later_chunk)?;
            }
        }
        Ok(())
    }
}

/// The bytes of `tensors` in order, as vectors of at most [`CHUNK_BYTES`].
/// Those of a contiguous tensor are views of it.
pub(crate) fn byte_chunks(tensors: &[Tensor]) -> Vec<Tensor> {
    let filled = tensors.iter().filter(|tensor| tensor.numel() > 0);
    filled
        .flat_map(|tensor| tensor.contiguous().view(-1).view_dtype(Kind::Uint8).split(CHUNK_BYTES as i64, 0))
        .collect()
}

/// Cuts a `range` of one tensor's bytes into pieces, each of which lies within one of its [chunks](byte_chunks).
pub(crate) fn within_chunks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let chunks = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
    let pieces =
        chunks.map(move |chunk| range.start.max(chunk * CHUNK_BYTES)..range.end.min((chunk + 1) * CHUNK_BYTES));
    pieces.filter(|piece| !piece.is_empty())
}

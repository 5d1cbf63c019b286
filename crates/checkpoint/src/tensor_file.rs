//! Writes a safetensors file from a stream of bytes.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{OFlags, fcntl_setfl};
pub use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::format::Entry;
use crate::{Checksum, wait_for_room};

const PAGE_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 8 << 20;
/// Small enough to stay in a core's cache while it is checked, summed and copied.
const PIECE_BYTES: usize = 128 << 10;

/// What a safetensors file of `tensors` starts with, and how many bytes follow that.
pub fn tensor_header(dtype: Dtype, tensors: impl IntoIterator<Item = (String, Vec<i64>)>) -> Result<(Vec<u8>, usize)> {
    let mut data_bytes = 0;
    let tensors = tensors.into_iter().map(|(name, shape)| {
        let start = data_bytes;
        let shape = Vec::from_iter(shape.into_iter().map(|size| size as usize));
        data_bytes += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, data_bytes) })
    });
    let metadata = Metadata::new(Some([("format".into(), "pt".into())].into()), tensors.collect())?;
    let mut header = serde_json::to_vec(&metadata)?;
    // Readers that map the file need the data aligned.
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(([&(header.len() as u64).to_le_bytes(), &header[..]].concat(), data_bytes))
}

/// A file whose header has been written. It bypasses the page cache where it can, so that it takes no memory.
pub struct TensorFile {
    file: File,
    dtype: Dtype,
    /// The bytes from `start` to `end` wait to be written. `start` is aligned to a page, as direct writes require.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    checksum: Checksum,
    bytes: u64,
    expected_bytes: u64,
}

impl TensorFile {
    /// Starts a file of f32 or bf16 `tensors`, given by name and shape in the order of their data.
    pub fn create(path: &Path, dtype: Dtype, tensors: impl IntoIterator<Item = (String, Vec<i64>)>) -> Result<Self> {
        let (header, data_bytes) = tensor_header(dtype, tensors)?;
        let expected_bytes = header.len() + data_bytes;

        let file = wait_for_room(|| File::create(path))?;
        let _ = fcntl_setfl(&file, OFlags::DIRECT);
        let buffer = vec![0; expected_bytes.next_multiple_of(PAGE_BYTES).min(BUFFER_BYTES) + PAGE_BYTES];
        let start = buffer.as_ptr().align_offset(PAGE_BYTES);
        let checksum = Checksum::default();
        let expected_bytes = expected_bytes as u64;
        let mut created = Self { file, dtype, buffer, start, end: start, checksum, bytes: 0, expected_bytes };
        created.push(&header)?;
        Ok(created)
    }

    /// Appends whole elements. One that is not finite is an error, since such a file would be of no use.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(PIECE_BYTES) {
            require_finite(self.dtype, piece)?;
            self.push(piece)?;
        }
        Ok(())
    }

    /// Writes the buffered bytes, and checks that the file is as long as its header says.
    pub fn finish(self) -> Result<()> {
        self.into_entry().map(drop)
    }

    pub(crate) fn into_entry(mut self) -> Result<Entry> {
        let Self { bytes, expected_bytes, .. } = self;
        ensure!(bytes == expected_bytes, "it got {bytes} bytes, where its header describes {expected_bytes}");
        self.use_page_cache()?;
        self.flush()?;
        Ok(Entry { bytes, xxh3_128: self.checksum.text() })
    }

    fn push(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.checksum.add(bytes);
        self.bytes += bytes.len() as u64;
        let limit = self.start + self.buffer.len() - PAGE_BYTES;
        while !bytes.is_empty() {
            let count = (&mut self.buffer[self.end..limit]).write(bytes)?;
            self.end += count;
            bytes = &bytes[count..];
            if self.end == limit {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut at = self.start;
        let mut has_fallen_back = false;
        while at < self.end {
            match wait_for_room(|| self.file.write(&self.buffer[at..self.end])) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => at += count,
                // The file system took the flag, but not this alignment.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput && !has_fallen_back => {
                    self.use_page_cache()?;
                    has_fallen_back = true;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.end = self.start;
        Ok(())
    }

    fn use_page_cache(&self) -> io::Result<()> {
        Ok(fcntl_setfl(&self.file, OFlags::empty())?)
    }
}

pub(crate) fn require_finite(dtype: Dtype, bytes: &[u8]) -> Result<()> {
    const EXPONENT: u32 = 0x7f80_0000;
    // No early exit, so that the loops are vectorised.
    let any = |seen: bool, bits: u32| seen | (bits & EXPONENT == EXPONENT);
    let has_fault = match dtype {
        Dtype::BF16 => {
            bytes.as_chunks().0.iter().map(|&half| u32::from(u16::from_le_bytes(half)) << 16).fold(false, any)
        }
        _ => bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).fold(false, any),
    };
    ensure!(!has_fault, "its weights are not finite; lower the learning rate");
    Ok(())
}

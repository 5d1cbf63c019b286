//! A safetensors file of which each rank writes its own elements. It has the same bytes as if one had written it all.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::format::Entry;
use crate::tensor_file::require_finite;
use crate::{Checksum, Dtype, tensor_header, wait_for_room};

/// One rank's handle on a safetensors file that all ranks write.
pub struct SharedFile {
    file: File,
    data_start: u64,
    word_sum: u64,
}

impl SharedFile {
    /// Opens or creates a file of f32 `tensors`. Only rank 0 writes the header.
    pub(crate) fn open(path: &Path, tensors: Vec<(String, Vec<i64>)>, is_rank_0: bool) -> Result<Self> {
        let (header, data_bytes) = tensor_header(Dtype::F32, tensors)?;
        let file = wait_for_room(|| File::options().write(true).create(true).truncate(false).open(path))?;
        if is_rank_0 {
            wait_for_room(|| file.set_len((header.len() + data_bytes) as u64))?;
            wait_for_room(|| file.write_all_at(&header, 0))?;
        }
        Ok(Self { file, data_start: header.len() as u64, word_sum: 0 })
    }

    /// Writes whole, finite elements, from the file's element number `first` on.
    pub fn write(&mut self, first: u64, bytes: &[u8]) -> Result<()> {
        require_finite(Dtype::F32, bytes)?;
        self.word_sum = self.word_sum.wrapping_add(word_sum(bytes));
        let offset = self.data_start + first * size_of::<f32>() as u64;
        Ok(wait_for_room(|| self.file.write_all_at(bytes, offset))?)
    }

    /// Puts this rank's part on disk. Returns a sum of it that adds up, with the others', to that of the file.
    pub fn finish(self) -> Result<u64> {
        self.file.sync_all()?;
        Ok(self.word_sum)
    }
}

fn word_sum(bytes: &[u8]) -> u64 {
    bytes.as_chunks().0.iter().fold(0, |sum: u64, &word| sum.wrapping_add(u32::from_le_bytes(word).into()))
}

/// Reads the file back. A checksum of what a file system has lost would hide the loss, so the `sums` are checked too.
pub(crate) fn verify(path: &Path, sums: impl Iterator<Item = u64>) -> Result<Entry> {
    let mut file = File::open(path)?;
    let mut checksum = Checksum::default();
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix)?;
    let mut chunk = Vec::new();
    let mut found = 0_u64;
    (&mut file).take(u64::from_le_bytes(prefix)).read_to_end(&mut chunk)?;
    checksum.add(&prefix);
    while !chunk.is_empty() {
        checksum.add(&chunk);
        chunk.clear();
        (&mut file).take(1 << 20).read_to_end(&mut chunk)?;
        found = found.wrapping_add(word_sum(&chunk));
    }
    ensure!(
        found == sums.fold(0, u64::wrapping_add),
        "it does not hold what the ranks wrote; they must share one file system"
    );
    Ok(Entry { bytes: file.metadata()?.len(), xxh3_128: checksum.text() })
}

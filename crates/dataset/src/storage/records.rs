//! A list of byte strings in a temporary file. Memory holds only an offset for each.

use anyhow::{Context, Result};

use super::{ScratchFile, SharedFile};

/// Appends records to a temporary file, and then gives them as [`Records`].
pub(crate) struct RecordWriter {
    file: ScratchFile,
    offsets: Vec<u64>,
}

/// Records that are read in any order.
pub(crate) struct Records {
    file: SharedFile,
    /// Where each record starts, and then where the last ends.
    offsets: Vec<u64>,
}

impl RecordWriter {
    pub fn new() -> Self {
        Self { file: ScratchFile::new(), offsets: vec![0] }
    }

    pub fn push(&mut self, record: &[u8]) -> Result<()> {
        self.file.write(record)?;
        let start = self.offsets[self.offsets.len() - 1];
        self.offsets.push(start + record.len() as u64);
        Ok(())
    }

    pub fn finish(self) -> Result<Records> {
        Ok(Records { file: self.file.finish()?, offsets: self.offsets })
    }
}

impl Records {
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The record at `index`, which must be less than [`Self::len`].
    pub fn get(&self, index: usize) -> Result<Vec<u8>> {
        let start = self.offsets[index];
        let length = self.offsets[index + 1] - start;
        self.file.read_range(start, length as usize).context("cannot read a row back from its temporary file")
    }
}

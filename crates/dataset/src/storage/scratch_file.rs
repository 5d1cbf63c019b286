//! A temporary file that is written once and then read.

use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use rustix::fs::Access;
use tempfile::SpooledTempFile;
use tidepool_checkpoint::is_in_memory;

use super::SharedFile;

/// Up to this size no file is made, so a small data set needs no disk.
const MOST_BYTES_IN_MEMORY: usize = 8 << 20;
const BUFFER_BYTES: usize = 256 << 10;
/// The temporary folder that Linux systems keep on a disk even where `/tmp` is in memory.
const FOLDER_ON_DISK: &str = "/var/tmp";

/// The file has no name, so nothing else can change it, and it is gone however the process ends.
pub(crate) struct ScratchFile {
    writer: BufWriter<SpooledTempFile>,
    folder: PathBuf,
}

impl ScratchFile {
    pub fn new() -> Self {
        let is_chosen = std::env::var_os("TMPDIR").is_some();
        let folder = if is_chosen { std::env::temp_dir() } else { folder_on_disk(std::env::temp_dir()) };
        let file = SpooledTempFile::new_in(MOST_BYTES_IN_MEMORY, &folder);
        Self { writer: BufWriter::with_capacity(BUFFER_BYTES, file), folder }
    }

    /// A copy of all that `reader` gives. `cannot_read` words its errors, which have another remedy than a full disk.
    pub fn copy_of(mut reader: impl Read, cannot_read: impl Fn(io::Error) -> anyhow::Error) -> Result<SharedFile> {
        let mut copy = Self::new();
        let mut chunk = Vec::new();
        while reader.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut chunk).map_err(&cannot_read)? > 0 {
            copy.write(&chunk)?;
            chunk.clear();
        }
        copy.finish()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).map_err(|error| cannot_write(&self.folder, &error))
    }

    /// A reader of all that was written.
    pub fn finish(self) -> Result<SharedFile> {
        let file = self.writer.into_inner().map_err(|error| cannot_write(&self.folder, error.error()))?;
        Ok(SharedFile::new(file)?)
    }
}

fn cannot_write(folder: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot keep the rows in a temporary file in {}: {error}; set TMPDIR to a folder with room for the uncompressed data",
        folder.display()
    )
}

/// `usual`, unless its files are held in memory and there is a folder on a disk to use instead.
fn folder_on_disk(usual: PathBuf) -> PathBuf {
    let can_use_disk = || rustix::fs::access(FOLDER_ON_DISK, Access::WRITE_OK).is_ok();
    if is_in_memory(&usual) && can_use_disk() { FOLDER_ON_DISK.into() } else { usual }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_folder_in_memory_is_passed_over() {
        assert_eq!(folder_on_disk("/dev/shm".into()), Path::new(FOLDER_ON_DISK));
        assert_eq!(folder_on_disk("/no/such/folder".into()), Path::new("/no/such/folder"));
    }
}

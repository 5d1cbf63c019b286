//! The disk tier: one file that has no name, so that it is gone when the process is, however that ends.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Advice, FallocateFlags, OFlags};
use tch::Tensor;
use tidepool_checkpoint::{is_in_memory, wait_for_room};
use tidepool_torch::HostBuffer;

use crate::staging::StagingBuffers;

/// Where the spill file goes.
#[derive(Debug, Clone)]
pub struct SpillFolder(pub PathBuf);

impl SpillFolder {
    /// Whether its files are held in memory, so that spilling to it frees none.
    pub fn is_in_memory(&self) -> bool {
        is_in_memory(self.existing_part())
    }

    /// The room on its disk.
    pub fn free_bytes(&self) -> Option<u64> {
        rustix::fs::statvfs(self.existing_part()).ok().map(|facts| facts.f_bavail.saturating_mul(facts.f_frsize))
    }

    /// The folder may not have been made yet.
    fn existing_part(&self) -> &Path {
        self.0.ancestors().find(|folder| folder.exists()).unwrap_or(".".as_ref())
    }
}

/// A range of the file. Its room is a power of two, so that ranges are reused; what is never written takes no disk.
pub(crate) struct Extent {
    start: u64,
    room: u64,
}

pub(crate) struct SpillFile {
    folder: SpillFolder,
    /// Opened by the first write.
    open: Option<OpenFile>,
    /// The starts of released extents, by room.
    released: HashMap<u64, Vec<u64>>,
    end: u64,
}

struct OpenFile {
    file: File,
    /// Whether access bypasses the page cache, which would otherwise hold what was spilled to free memory.
    is_direct: bool,
}

impl SpillFile {
    pub fn new(folder: SpillFolder) -> Self {
        Self { folder, open: None, released: HashMap::new(), end: 0 }
    }

    pub fn write(&mut self, chunks: &[Tensor], staging: &mut StagingBuffers) -> Result<Extent> {
        let room = chunks.iter().map(|chunk| padded(chunk.numel())).sum::<usize>().next_power_of_two() as u64;
        let start = self.released.get_mut(&room).and_then(Vec::pop).unwrap_or_else(|| {
            self.end += room.max(HostBuffer::PAGE_BYTES as u64);
            self.end - room.max(HostBuffer::PAGE_BYTES as u64)
        });
        self.write_at(start, chunks, staging).map_err(|error| {
            let folder = self.folder.0.display();
            anyhow::anyhow!("cannot spill to {folder}: {error:#}; free some room there, set `devices.spill_folder`, or raise `devices.memory`")
        })?;
        Ok(Extent { start, room })
    }

    /// Gives `take` each chunk and its index. `lengths` are those of the chunks that were written.
    pub fn read(
        &mut self,
        extent: &Extent,
        lengths: &[usize],
        staging: &mut StagingBuffers,
        mut take: impl FnMut(&mut HostBuffer, usize) -> Result<()>,
    ) -> Result<()> {
        let mut at = extent.start;
        for (index, &length) in lengths.iter().enumerate() {
            let buffer = staging.buffer(index)?;
            self.read_pages(at, length, buffer)?;
            at += padded(length) as u64;
            take(buffer, index)?;
        }
        self.leave_page_cache()
    }

    /// Copies some `bytes` of an extent that holds one tensor to `target`, through `buffer`. They lie within one chunk.
    pub fn read_part(
        &self,
        extent: &Extent,
        bytes: Range<usize>,
        buffer: &mut HostBuffer,
        target: &mut Tensor,
    ) -> Result<()> {
        let within_page = bytes.start % HostBuffer::PAGE_BYTES;
        self.read_pages(extent.start + (bytes.start - within_page) as u64, within_page + bytes.len(), buffer)?;
        buffer.copy_part_to(within_page, target)
    }

    /// Frees the memory in which the kernel may have kept what was read.
    pub fn leave_page_cache(&self) -> Result<()> {
        self.open.as_ref().map_or(Ok(()), OpenFile::leave_page_cache)
    }

    /// Fills the start of `buffer` with the pages that hold `length` bytes, from the page `at` a byte of the file on.
    fn read_pages(&self, at: u64, length: usize, buffer: &mut HostBuffer) -> Result<()> {
        let open = self.open.as_ref().expect("an extent comes from a write");
        let read = open.file.read_exact_at(&mut buffer.bytes()?[..padded(length)], at);
        read.with_context(|| format!("cannot read the spill file in {}", self.folder.0.display()))
    }

    pub fn release(&mut self, extent: Extent) {
        if let Some(open) = &self.open {
            // Where this is not supported, the blocks stay until the extent is reused.
            let _ = rustix::fs::fallocate(
                &open.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                extent.start,
                extent.room,
            );
        }
        self.released.entry(extent.room).or_default().push(extent.start);
    }

    fn write_at(&mut self, mut at: u64, chunks: &[Tensor], staging: &mut StagingBuffers) -> Result<()> {
        let open = match &mut self.open {
            Some(open) => open,
            closed => closed.insert(OpenFile::create(&self.folder.0)?),
        };
        staging.download(chunks, |bytes, length| {
            wait_for_room(|| open.file.write_all_at(&bytes[..padded(length)], at))?;
            at += padded(length) as u64;
            Ok(())
        })?;
        open.leave_page_cache()
    }
}

impl OpenFile {
    fn create(folder: &Path) -> Result<Self> {
        wait_for_room(|| std::fs::create_dir_all(folder))?;
        let file = wait_for_room(|| tempfile::tempfile_in(folder))?;
        let is_direct = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
        Ok(Self { file, is_direct })
    }

    fn leave_page_cache(&self) -> Result<()> {
        if !self.is_direct {
            self.file.sync_data()?;
            let _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
        }
        Ok(())
    }
}

fn padded(length: usize) -> usize {
    length.next_multiple_of(HostBuffer::PAGE_BYTES)
}

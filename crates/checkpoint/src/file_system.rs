//! What kind of storage a folder is on.

use std::path::Path;

/// The types that `statfs` gives for tmpfs and ramfs.
const IN_MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// Whether the files in `folder` are held in memory, so that writing data there frees none.
pub fn is_in_memory(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|file_system| IN_MEMORY_FILE_SYSTEMS.contains(&(file_system.f_type as u32)))
}

//! Changes to files that a crash or a power cut leaves either whole or not made.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::wait_for_room;

/// Waits until a file, or a folder's list of names, is on disk.
pub fn sync(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network and FUSE file systems cannot sync a folder.
        Err(error)
            if path.is_dir() && matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

/// Gives a file or a folder its final name, once all that it holds is on disk.
pub fn sync_and_rename(from: &Path, to: &Path) -> io::Result<()> {
    sync_all_within(from)?;
    wait_for_room(|| fs::rename(from, to))?;
    sync(to.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref()))
}

/// Writes `path`, and any folders above it that are missing. It waits for a full disk.
pub fn write_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    wait_for_room(|| {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, contents)
    })
}

/// Writes `path`, in place of any file that is there.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    wait_for_room(|| fs::write(&partial, contents))?;
    sync_and_rename(&partial, path)
}

fn sync_all_within(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync_all_within(&entry?.path()))?;
    }
    sync(path)
}

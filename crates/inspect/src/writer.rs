//! Writes a run's `inspect` folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::process::now;
use crate::run::{EVENTS, OLDER_EVENTS, SNAPSHOT, folder_of};
use crate::{Event, Snapshot};

/// The event log is two files, of which the older is dropped when the newer has half of the room.
#[derive(Debug)]
pub struct Writer {
    folder: PathBuf,
    most_bytes: u64,
}

impl Writer {
    /// For one `rank` of the run in `run_folder`. Its events may take `most_bytes`.
    pub fn new(run_folder: &Path, rank: usize, most_bytes: u64) -> Self {
        Self { folder: folder_of(run_folder, rank), most_bytes }
    }

    /// Removes what an earlier launch has said of itself.
    pub fn withdraw_snapshot(run_folder: &Path, rank: usize) {
        let _ = fs::remove_file(folder_of(run_folder, rank).join(SNAPSHOT));
    }

    /// Adds `events`, and replaces the snapshot in one step. Nothing is synced, since nothing depends on these files.
    pub fn write(&self, events: &[Event], mut snapshot: Snapshot) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let (path, mut text) = (self.folder.join(EVENTS), Vec::new());
        let append = |text: &[u8]| File::options().create(true).append(true).open(&path)?.write_all(text);
        let mut room = (self.most_bytes / 2).saturating_sub(path.metadata().map_or(0, |file| file.len()));
        for event in events {
            // The break comes first, which also ends any line that a crash has torn.
            let line = [&b"\n"[..], &serde_json::to_vec(event)?].concat();
            if line.len() as u64 > room {
                append(&std::mem::take(&mut text)).and_then(|()| fs::rename(&path, self.folder.join(OLDER_EVENTS)))?;
                room = self.most_bytes / 2;
            }
            room = room.saturating_sub(line.len() as u64);
            text.extend(line);
        }
        append(&text)?;
        snapshot.written_at = now();
        let partial = self.folder.join(SNAPSHOT).with_added_extension("partial");
        fs::write(&partial, serde_json::to_vec(&snapshot)?)?;
        fs::rename(partial, self.folder.join(SNAPSHOT))
    }
}

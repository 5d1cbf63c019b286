//! Writes a run's `inspect` folder.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tidepool_checkpoint::{append_to_log, wait_for_room};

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
        wait_for_room(|| fs::create_dir_all(&self.folder))?;
        let path = self.folder.join(EVENTS);
        let mut text = Vec::new();
        let mut room = (self.most_bytes / 2).saturating_sub(path.metadata().map_or(0, |file| file.len()));
        for event in events {
            // The break comes first, which also ends any line that a crash has torn.
            let line = [&b"\n"[..], &serde_json::to_vec(event)?].concat();
            if line.len() as u64 > room {
                append_to_log(&path, &std::mem::take(&mut text))?;
                wait_for_room(|| fs::rename(&path, self.folder.join(OLDER_EVENTS)))?;
                room = self.most_bytes / 2;
            }
            room = room.saturating_sub(line.len() as u64);
            text.extend(line);
        }
        append_to_log(&path, &text)?;
        snapshot.written_at = now();
        let partial = self.folder.join(SNAPSHOT).with_added_extension("partial");
        wait_for_room(|| {
            fs::write(&partial, serde_json::to_vec(&snapshot)?)?;
            fs::rename(&partial, self.folder.join(SNAPSHOT))
        })
    }
}

//! Reads a run's folder, at any moment of its life.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value};
use tidepool_config::input_error;

use crate::process::lock_holder;
use crate::{Event, EventKind, FORMAT, Snapshot, Status};

pub(crate) const FOLDER: &str = "inspect";
pub(crate) const SNAPSHOT: &str = "snapshot.json";
pub(crate) const EVENTS: &str = "events.jsonl";
pub(crate) const OLDER_EVENTS: &str = "events.older.jsonl";
/// The log of metrics in a run folder.
pub const METRICS: &str = "metrics.jsonl";
pub(crate) const ROLLOUTS: &str = "rollouts.jsonl";
const MOST_RANKS: usize = 4096;
/// A block of a log is searched several times, so it should stay in the processor's cache.
const BLOCK_BYTES: usize = 256 << 10;

/// Where one rank publishes.
pub(crate) fn folder_of(run_folder: &Path, rank: usize) -> PathBuf {
    if rank == 0 { run_folder.join(FOLDER) } else { run_folder.join(FOLDER).join(format!("rank_{rank}")) }
}

/// The folder of a run, or of a plan.
#[derive(Debug, Clone)]
pub struct RunFiles {
    pub(crate) folder: PathBuf,
}

impl RunFiles {
    /// Fails unless `folder` holds one.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::at(folder).ok_or_else(|| {
            input_error!(
                "{} holds no run; name a folder such as runs/1, or one that `plan --out` wrote",
                folder.display()
            )
        })
    }

    pub(crate) fn at(folder: &Path) -> Option<Self> {
        let marks = [Path::new(FOLDER).join(SNAPSHOT), METRICS.into(), "inputs.json".into()];
        marks.iter().any(|mark| folder.join(mark).is_file()).then(|| Self { folder: folder.into() })
    }

    /// The run's name in every view.
    pub(crate) fn name(&self) -> String {
        self.folder.display().to_string()
    }

    /// The log called `name`, if the run has begun one.
    pub(crate) fn open_log(&self, name: &str) -> io::Result<Option<File>> {
        match File::open(self.folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// The latest snapshot, with what only a reader can tell of its status.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let mut snapshot = self.snapshot_of(0)?;
        for rank in 1..snapshot.ranks.min(MOST_RANKS) {
            snapshot.add_rank(self.snapshot_of(rank)?);
        }
        // A new launch has the folder, and has published nothing yet.
        if lock_holder(&self.folder.join(".lock")).is_some_and(|pid| pid != snapshot.process.pid)
            && snapshot.status != Status::Running
        {
            snapshot = Snapshot { status: Status::Running, last_step: snapshot.last_step, ..self.snapshot_from_logs() };
        }
        Ok(snapshot)
    }

    fn snapshot_of(&self, rank: usize) -> Result<Snapshot> {
        let path = folder_of(&self.folder, rank).join(SNAPSHOT);
        let unreadable = |cause: &dyn std::fmt::Display| input_error!("cannot read {}: {cause}", path.display());
        let mut snapshot = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.snapshot_from_logs(),
            // A power cut can leave it so, since it is never synced.
            Ok(bytes) if bytes.iter().all(|&byte| byte == 0) => self.snapshot_from_logs(),
            bytes => {
                let document: Value = serde_json::from_slice(&bytes.map_err(|error| unreadable(&error))?)
                    .map_err(|error| unreadable(&error))?;
                if document["format"].as_u64().is_none_or(|format| format > FORMAT.into()) {
                    return Err(unreadable(&format!(
                        "its format is not {FORMAT}; use the Tidepool that wrote it, or a later one"
                    )));
                }
                serde_json::from_value::<Snapshot>(document).map_err(|error| unreadable(&error))?
            }
        };
        if snapshot.status == Status::Running && !snapshot.process.is_alive(snapshot.written_at) {
            snapshot.status = Status::Crashed;
        }
        Ok(snapshot)
    }

    fn snapshot_from_logs(&self) -> Snapshot {
        let step = self.tail(METRICS, 1 << 20).last().and_then(|line| line.get("step")?.as_u64()).unwrap_or(0);
        let status = if self.folder.join("finished").exists() { Status::Finished } else { Status::Unknown };
        Snapshot { format: FORMAT, status, step, last_step: step, ..Snapshot::default() }
    }

    /// The events of `steps` that the log still has, on one clock, in which each launch starts where the last ended.
    pub fn events(&self, steps: &RangeInclusive<u64>) -> Vec<Event> {
        let ranks = self.snapshot_of(0).map_or(1, |snapshot| snapshot.ranks.clamp(1, MOST_RANKS));
        (0..ranks)
            .flat_map(|rank| self.events_of(rank, steps).into_iter().filter_map(move |event| event.on_rank(rank)))
            .collect()
    }

    fn events_of(&self, rank: usize, steps: &RangeInclusive<u64>) -> Vec<Event> {
        let mut events = Vec::<Event>::new();
        let mut offset = 0.0;
        for name in [OLDER_EVENTS, EVENTS] {
            let bytes = fs::read(folder_of(&self.folder, rank).join(name)).unwrap_or_default();
            let is_wanted = |line: &&[u8]| {
                step_of(line).is_some_and(|step| steps.contains(&step)) || line.ends_with(b"\"launch\"}")
            };
            for mut event in
                lines(&bytes).filter(is_wanted).filter_map(|line| serde_json::from_slice::<Event>(line).ok())
            {
                if let EventKind::Launch = event.what {
                    events.retain(|earlier| earlier.step <= event.step && event.step > 0);
                    offset = events.iter().map(|earlier| earlier.end).fold(0.0, f64::max);
                } else {
                    event.start += offset;
                    event.end += offset;
                    events.push(event);
                }
            }
        }
        events
    }

    /// The whole lines among the last `most_bytes` of a log.
    pub(crate) fn tail(&self, name: &str, most_bytes: u64) -> Vec<Map<String, Value>> {
        let mut bytes = Vec::new();
        let _ = File::open(self.folder.join(name)).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(most_bytes)))?;
            file.read_to_end(&mut bytes)
        });
        lines(&bytes)
            .filter(|line| step_of(line).is_some())
            .filter_map(|line| serde_json::from_slice(line).ok())
            .collect()
    }
}

/// Gives `visit` the whole lines among these `bytes` of a log, a block at a time, with each block's offset.
pub(crate) fn for_each_block(file: &File, bytes: Range<u64>, mut visit: impl FnMut(u64, &[u8])) -> io::Result<()> {
    let mut buffer = vec![0; BLOCK_BYTES];
    let mut offset = bytes.start;
    loop {
        let wanted = bytes.end.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let filled = file.read_at(&mut buffer[..wanted], offset)?;
        match memchr::memrchr(b'\n', &buffer[..filled]) {
            Some(newline) => {
                visit(offset, &buffer[..=newline]);
                offset += newline as u64 + 1;
            }
            None if filled == buffer.len() => buffer.resize(2 * filled, 0),
            // What remains is a line that is still being written.
            None => return Ok(()),
        }
    }
}

pub(crate) fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', bytes)
        .chain([bytes.len()])
        .map(move |end| &bytes[std::mem::replace(&mut start, end + 1)..end])
}

/// Every log's lines start with their step.
pub(crate) fn step_of(line: &[u8]) -> Option<u64> {
    let text = line.strip_prefix(b"{\"step\":")?;
    str::from_utf8(&text[..memchr::memchr2(b',', b'}', text)?]).ok()?.trim().parse().ok()
}

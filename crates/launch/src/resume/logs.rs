//! Winds a run's logs back to a checkpoint, so that they have no gap and no duplicate.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use tidepool_checkpoint::sync_and_rename;
use tidepool_systems::Restored;

use crate::checkpoints::run_folder_of;
use crate::run_folder::{METRICS, ROLLOUTS, is_same_path};

/// Brings the logs of `folder` to the step that the run starts with. It can be repeated after a crash.
pub fn prepare_logs(folder: &Path, restored: Option<&Restored>) -> Result<()> {
    let step = restored.map_or(0, |restored| restored.checkpoint.record.step);
    let source = restored.and_then(|restored| run_folder_of(restored.checkpoint.folder()));
    if let Some(source) = source.filter(|source| !is_same_path(source, folder)) {
        copy_history(source, folder, step)?;
    }
    rewind(folder, step)
}

/// The metrics of `step` in the run folder `folder`, if they were logged.
pub fn logged_metrics(folder: &Path, step: u64) -> Option<Map<String, Value>> {
    let mut file = File::open(folder.join(METRICS)).ok()?;
    let Range { start, end } = lines_of(&file, step).ok()?;
    file.seek(SeekFrom::Start(start)).ok()?;
    let mut line: Map<_, _> = serde_json::from_reader(BufReader::new(file.take(end - start))).ok()?;
    line.remove("step").map(|_| line)
}

/// Leaves in `folder` what precedes the end of `step`. That step's metrics are logged again as it finishes.
///
/// Later lines move to `*.undone.jsonl`. They are the only record of what went wrong, if the run now goes another way.
fn rewind(folder: &Path, step: u64) -> Result<()> {
    for name in [METRICS, ROLLOUTS] {
        let path = folder.join(name);
        if path.exists() {
            rewind_log(&path, step).with_context(|| format!("cannot wind {} back to step {step}", path.display()))?;
        }
    }
    Ok(())
}

fn rewind_log(path: &Path, step: u64) -> io::Result<()> {
    let mut file = File::options().read(true).write(true).open(path)?;
    let own_lines = lines_of(&file, step)?;
    file.seek(SeekFrom::Start(own_lines.end))?;
    let mut later_lines = whole_lines(&file).peekable();
    if later_lines.peek().is_some() {
        let mut undone = File::options().create(true).append(true).open(path.with_extension("undone.jsonl"))?;
        for line in later_lines {
            io::Write::write_all(&mut undone, &line?)?;
        }
    }
    file.set_len(if path.ends_with(METRICS) { own_lines.start } else { own_lines.end })
}

/// Starts each log that `folder` lacks with that of `source`, up to `step`.
fn copy_history(source: &Path, folder: &Path, step: u64) -> Result<()> {
    for name in [ROLLOUTS, METRICS] {
        let from = source.join(name);
        let to = folder.join(name);
        if from.exists() && !to.exists() {
            copy_log(&from, &to, step).with_context(|| format!("cannot copy {}", from.display()))?;
        }
    }
    Ok(())
}

fn copy_log(from: &Path, to: &Path, step: u64) -> io::Result<()> {
    let mut file = File::open(from)?;
    let end = lines_of(&file, step)?.end;
    file.rewind()?;
    let partial = to.with_added_extension("partial");
    io::copy(&mut file.take(end), &mut File::create(&partial)?)?;
    sync_and_rename(&partial, to)
}

/// The bytes that the lines of `step` take, or where they would be. A line that a crash tore counts as later.
fn lines_of(file: &File, step: u64) -> io::Result<Range<u64>> {
    #[derive(Deserialize)]
    struct Line {
        step: u64,
    }
    let mut range = 0..0;
    for line in whole_lines(file) {
        let line = line?;
        let number = serde_json::from_slice(&line).map(|line: Line| line.step).ok();
        if number.is_some_and(|number| number > step) {
            break;
        }
        range.end += line.len() as u64;
        if number.is_some_and(|number| number < step) {
            range.start = range.end;
        }
    }
    Ok(range)
}

fn whole_lines(file: &File) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut reader = BufReader::new(file);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        reader.read_until(b'\n', &mut line).map(|_| line.ends_with(b"\n").then_some(line)).transpose()
    })
}

//! Winds a run's logs back to a checkpoint, so that they have no gap and no duplicate.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use tidepool_checkpoint::sync_and_rename;

use crate::run_folder::{METRICS, ROLLOUTS};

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
pub fn rewind(folder: &Path, step: u64) -> Result<()> {
    [METRICS, ROLLOUTS]
        .into_iter()
        .map(|name| (name, folder.join(name)))
        .filter(|(_, path)| path.exists())
        .try_for_each(|(name, path)| {
            let cut = || -> io::Result<()> {
                let mut file = File::options().read(true).write(true).open(&path)?;
                let own = lines_of(&file, step)?;
                file.seek(SeekFrom::Start(own.end))?;
                let mut undone = None;
                for line in whole_lines(&file) {
                    let open = || File::options().create(true).append(true).open(path.with_extension("undone.jsonl"));
                    let mut log = undone.take().map_or_else(open, Ok)?;
                    io::Write::write_all(&mut log, &line?)?;
                    undone = Some(log);
                }
                file.set_len(if name == METRICS { own.start } else { own.end })
            };
            cut().with_context(|| format!("cannot wind {} back to step {step}", path.display()))
        })
}

/// Starts each log that `folder` lacks with that of `source`, up to `step`.
pub fn copy_history(source: &Path, folder: &Path, step: u64) -> Result<()> {
    [ROLLOUTS, METRICS]
        .into_iter()
        .filter(|name| source.join(name).exists() && !folder.join(name).exists())
        .try_for_each(|name| {
            let copy = || {
                let (mut file, partial) =
                    (File::open(source.join(name))?, folder.join(name).with_added_extension("partial"));
                let end = lines_of(&file, step)?.end;
                file.rewind()?;
                io::copy(&mut file.take(end), &mut File::create(&partial)?)?;
                sync_and_rename(&partial, &folder.join(name))
            };
            copy().with_context(|| format!("cannot copy {}", source.join(name).display()))
        })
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

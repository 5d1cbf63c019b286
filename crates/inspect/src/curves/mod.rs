//! Metrics over a whole run.
//!
//! A log can be hundreds of megabytes, so it is not parsed as JSON. Only the values that are asked for are found in
//! its bytes, and only once.

mod buckets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use memchr::memmem::Finder;
use serde_json::{Map, Value};

pub(crate) use self::buckets::Buckets;
use crate::RunFiles;
use crate::run::{METRICS, for_each_block, step_of};

/// How far a key may be before its place in the line above, and still be found by the quick search.
const DRIFT: usize = 48;

/// A step, and a metric's value in it. A value that was not finite is NaN.
pub(crate) type Point = (u64, f64);

/// What has been read of one run's log.
#[derive(Default)]
pub(crate) struct Curves {
    /// The keys of a sample of the lines.
    pub keys: BTreeSet<String>,
    curves: HashMap<String, Curve>,
    /// How much of the log has been searched for keys.
    read_bytes: u64,
    /// The last line that was read. If it is no longer there, a resume has wound the log back.
    last_line: Vec<u8>,
    /// How many keys the lines have had. Lines with equally many nearly always have the same ones.
    key_counts: BTreeSet<usize>,
}

struct Curve {
    /// Finds the key, with its quotes and its colon.
    finder: Finder<'static>,
    points: Vec<Point>,
    /// How much of the log has been searched for this key.
    read_bytes: u64,
}

/// A line of a block of the log.
struct Line {
    start: usize,
    end: usize,
    step: Option<u64>,
}

impl Curves {
    /// Reads what the log of `run` has gained, for `keys`.
    pub fn update(&mut self, run: &RunFiles, keys: &[String]) -> io::Result<()> {
        let Some(file) = run.open_log(METRICS)? else {
            *self = Self::default();
            return Ok(());
        };
        if self.is_wound_back(&file) {
            *self = Self::default();
        }
        for key in keys {
            self.curves.entry(key.clone()).or_insert_with(|| Curve::new(key));
        }
        let start = keys.iter().map(|key| self.curves[key].read_bytes).min().unwrap_or(self.read_bytes);
        for_each_block(&file, start..u64::MAX, |offset, block| {
            let lines = lines_of(block);
            self.note_keys(offset, block, &lines);
            for (_, curve) in self.curves.iter_mut().filter(|(key, _)| keys.contains(key)) {
                curve.read(offset, block, &lines);
            }
        })
    }

    /// The values of `key` in the order of their steps, as of the last update that asked for it.
    pub fn points(&self, key: &str) -> &[Point] {
        self.curves.get(key).map_or(&[], |curve| &curve.points)
    }

    /// The step of the last line.
    pub fn last_step(&self) -> Option<u64> {
        step_of(&self.last_line)
    }

    fn is_wound_back(&self, file: &File) -> bool {
        let mut found = vec![0; self.last_line.len()];
        let offset = self.read_bytes - found.len() as u64;
        file.read_exact_at(&mut found, offset).is_err() || found != self.last_line
    }

    fn note_keys(&mut self, offset: u64, block: &[u8], lines: &[Line]) {
        let new_lines = &lines[lines_before(lines, offset, self.read_bytes)..];
        // A line with a key that its neighbours lack is longer than they are.
        let longest = new_lines.iter().max_by_key(|line| line.end - line.start);
        for line in new_lines.first().into_iter().chain(longest).chain(new_lines.last()) {
            let text = &block[line.start..line.end];
            if self.key_counts.insert(memchr::memchr_iter(b':', text).count()) {
                let metrics = serde_json::from_slice::<Map<_, _>>(text).unwrap_or_default();
                self.keys.extend(metrics.into_iter().map(|(key, _)| key).filter(|key| key != "step"));
            }
        }
        if let Some(last) = new_lines.last() {
            self.last_line = block[last.start..last.end].into();
            self.read_bytes = offset + last.end as u64;
        }
    }
}

impl Curve {
    fn new(key: &str) -> Self {
        let finder = Finder::new(&format!("{}:", Value::from(key))).into_owned();
        Self { finder, points: Vec::new(), read_bytes: 0 }
    }

    /// Takes its values from `block`, which starts at `offset` in the log.
    fn read(&mut self, offset: u64, block: &[u8], lines: &[Line]) {
        let key_bytes = self.finder.needle().len();
        let mut rest = &lines[lines_before(lines, offset, self.read_bytes)..];
        let mut column = 0_usize;
        while let Some(next) = rest.first() {
            // Neighbouring lines have their keys in one order, so a key is mostly near where it was in the last.
            let near = (next.start + column.saturating_sub(DRIFT)).min(next.end);
            let find_in = |start: usize, end: usize| Some(start + self.finder.find(&block[start..end])?);
            let Some(found) = find_in(near, next.end).or_else(|| find_in(next.start, block.len())) else { break };

            let index = rest.iter().take_while(|line| line.end <= found).count();
            let line = &rest[index];
            let value = &block[found + key_bytes..line.end];
            self.points.extend(line.step.zip(metric_at(value)));
            column = found - line.start;
            rest = &rest[index + 1..];
        }
        self.read_bytes = self.read_bytes.max(offset + block.len() as u64);
    }
}

/// The value that `text` starts with. The log has null for one that is not finite.
fn metric_at(text: &[u8]) -> Option<f64> {
    if text.starts_with(b"null") {
        return Some(f64::NAN);
    }
    fast_float2::parse_partial(text).ok().map(|(value, _)| value)
}

fn lines_of(block: &[u8]) -> Vec<Line> {
    let mut start = 0;
    let line_ending_at = |newline: usize| {
        let line = Line { start, end: newline + 1, step: step_of(&block[start..newline]) };
        start = line.end;
        line
    };
    memchr::memchr_iter(b'\n', block).map(line_ending_at).collect()
}

/// How many of the `lines` of a block at `offset` start before `read_bytes`.
fn lines_before(lines: &[Line], offset: u64, read_bytes: u64) -> usize {
    lines.partition_point(|line| offset + (line.start as u64) < read_bytes)
}

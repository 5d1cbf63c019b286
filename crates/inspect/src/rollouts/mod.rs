//! Finds completions in `rollouts.jsonl`. That file can be gigabytes, so a step is found by bisection.

mod completion;
mod page;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::ops::Range;
use std::time::SystemTime;

use memchr::memmem::Finder;
use serde::Serialize;

pub(crate) use self::completion::Completion;
use self::completion::Gatherer;
pub(crate) use self::page::{Order, Page};
use crate::RunFiles;
use crate::run::{ROLLOUTS, for_each_block, lines, step_of};

/// Where every row has one prompt, as in a game, following it would otherwise load the whole log.
pub(crate) const MOST_FOLLOWED: usize = 16_384;

/// A run's log of rollouts, whose lines are in the order of their steps.
pub(crate) struct RolloutLog {
    file: File,
    length: u64,
}

/// A step that the log has, and its neighbours there.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct LoggedStep {
    pub step: u64,
    pub earlier: Option<u64>,
    pub later: Option<u64>,
    pub latest: u64,
    #[serde(skip)]
    pub bytes: Range<u64>,
}

/// The place between the lines of two steps.
struct Boundary {
    offset: u64,
    step_before: Option<u64>,
    step_after: Option<u64>,
}

impl RolloutLog {
    pub fn open(run: &RunFiles) -> io::Result<Option<Self>> {
        let Some(file) = run.open_log(ROLLOUTS)? else { return Ok(None) };
        Ok(Some(Self { length: file.metadata()?.len(), file }))
    }

    /// The log's length and its time of change. One of them changes whenever the log does.
    pub fn version(&self) -> io::Result<(u64, SystemTime)> {
        Ok((self.length, self.file.metadata()?.modified()?))
    }

    /// The last logged step that is not after `wanted`, or else the first logged step.
    pub fn find(&self, wanted: u64) -> io::Result<Option<LoggedStep>> {
        let nearest = self.boundary(|step| step > wanted)?;
        let Some(step) = nearest.step_before.or(nearest.step_after) else { return Ok(None) };
        let start = self.boundary(|other| other >= step)?;
        let end = self.boundary(|other| other > step)?;
        let latest = self.boundary(|_| false)?.step_before.unwrap_or(step);
        let bytes = start.offset..end.offset;
        Ok(Some(LoggedStep { step, earlier: start.step_before, later: end.step_after, latest, bytes }))
    }

    /// The completions that these `bytes` of the log hold.
    pub fn read(&self, bytes: Range<u64>) -> io::Result<Vec<Completion>> {
        let mut gatherer = Gatherer::default();
        for_each_block(&self.file, bytes, |_, block| lines(block).for_each(|line| gatherer.add(line)))?;
        Ok(gatherer.finish())
    }

    /// The completions in all steps that have the same prompt as `example`, or the latest [`MOST_FOLLOWED`] or so.
    pub fn follow(&self, example: &Completion) -> io::Result<Vec<Completion>> {
        let mut found = Vec::new();
        for bytes in self.groups_with(&example.mark())?.into_iter().rev() {
            found.extend(self.read(bytes)?.into_iter().rev().filter(|completion| completion.has_prompt_of(example)));
            if found.len() >= MOST_FOLLOWED {
                break;
            }
        }
        found.reverse();
        Ok(found)
    }

    /// The bytes of each group that has `mark` in one of its lines.
    fn groups_with(&self, mark: &str) -> io::Result<Vec<Range<u64>>> {
        let finder = Finder::new(mark);
        let mut groups = Vec::<Range<u64>>::new();
        let mut group_name = Vec::new();
        let mut group_start = 0;
        for_each_block(&self.file, 0..self.length, |mut offset, block| {
            for line in lines(&block[..block.len() - 1]) {
                // Every line starts with its step and its group.
                let name = &line[..memchr::memchr_iter(b',', line).nth(1).unwrap_or(0)];
                if name != group_name {
                    group_name = name.into();
                    group_start = offset;
                }
                offset += line.len() as u64 + 1;
                match groups.last_mut() {
                    Some(group) if group.start == group_start => group.end = offset,
                    _ if finder.find(line).is_some() => groups.push(group_start..offset),
                    _ => {}
                }
            }
        })?;
        Ok(groups)
    }

    /// The start of the first line whose step `is_late`, or the end of the log.
    fn boundary(&self, is_late: impl Fn(u64) -> bool) -> io::Result<Boundary> {
        let mut boundary = Boundary { offset: self.length, step_before: None, step_after: None };
        let mut low = 0;
        let mut high = self.length;
        while low < high {
            let middle = low.midpoint(high);
            match self.line_from(middle)? {
                Some((_, step)) if !is_late(step) => {
                    boundary.step_before = Some(step);
                    low = middle + 1;
                }
                Some((offset, step)) => {
                    boundary = Boundary { offset, step_after: Some(step), ..boundary };
                    high = middle;
                }
                None => high = middle,
            }
        }
        Ok(boundary)
    }

    /// The offset and the step of the first whole line that starts at or after `offset`.
    fn line_from(&self, offset: u64) -> io::Result<Option<(u64, u64)>> {
        let mut reader = BufReader::new(&self.file);
        reader.seek(SeekFrom::Start(offset.saturating_sub(1)))?;
        if offset > 0 {
            reader.skip_until(b'\n')?;
        }
        loop {
            let start = reader.stream_position()?;
            let mut line = Vec::new();
            reader.read_until(b'\n', &mut line)?;
            if !line.ends_with(b"\n") {
                return Ok(None);
            } else if let Some(step) = step_of(&line) {
                return Ok(Some((start, step)));
            }
        }
    }
}

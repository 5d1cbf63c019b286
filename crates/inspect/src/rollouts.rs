//! Finds one step's completions in `rollouts.jsonl`, by bisection, since that file can be gigabytes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};

use serde_json::{Map, Value};

use crate::RunFiles;
use crate::run::{ROLLOUTS, step_of};

const MOST_COMPLETIONS: usize = 1024;

impl RunFiles {
    /// The rollouts of the last logged step that is not after `step`, or else of the first logged step.
    ///
    /// Each list of token ids is replaced by its length.
    pub(crate) fn rollouts(&self, step: u64) -> io::Result<Vec<Map<String, Value>>> {
        let Ok(file) = File::open(self.folder.join(ROLLOUTS)) else { return Ok(Vec::new()) };
        let length = file.metadata()?.len();
        let mut reader = BufReader::new(file);
        let (_, earlier) = bisect(&mut reader, length, |found| found > step)?;
        let (start, _) = bisect(&mut reader, length, |found| Some(found) >= earlier)?;
        let wanted = line_after(&mut reader, start)?;
        reader.seek(SeekFrom::Start(start))?;
        let lines = reader
            .split(b'\n')
            .map_while(Result::ok)
            .skip(usize::from(start > 0))
            .take_while(|line| step_of(line) == wanted);
        let brief = |mut line: Map<String, Value>| {
            let tokens = line.get("completion_ids").and_then(Value::as_array).map_or(0, Vec::len);
            line.retain(|key, _| !["prompt_ids", "completion_ids", "logprobs", "loss_mask"].contains(&&**key));
            line.insert("tokens".into(), tokens.into());
            line
        };
        Ok(lines.filter_map(|line| serde_json::from_slice(&line).ok()).take(MOST_COMPLETIONS).map(brief).collect())
    }
}

/// The least offset after which comes a line whose step `is_late`, and the step of the line before that.
fn bisect(reader: &mut BufReader<File>, length: u64, is_late: impl Fn(u64) -> bool) -> io::Result<(u64, Option<u64>)> {
    let mut low = 0;
    let mut high = length;
    let mut earlier = None;
    while low < high {
        let middle = low.midpoint(high);
        match line_after(reader, middle)? {
            Some(step) if !is_late(step) => (low, earlier) = (middle + 1, Some(step)),
            _ => high = middle,
        }
    }
    Ok((low, earlier))
}

/// The step of the first line that starts after `offset`, or of the file's first line for 0.
fn line_after(reader: &mut BufReader<File>, offset: u64) -> io::Result<Option<u64>> {
    reader.seek(SeekFrom::Start(offset))?;
    Ok(reader.split(b'\n').nth(usize::from(offset > 0)).transpose()?.and_then(|line| step_of(&line)))
}

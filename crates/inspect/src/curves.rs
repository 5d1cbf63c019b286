//! Metrics over a whole run. Its log can be hundreds of megabytes, so only the keys asked for are parsed, and once.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use memchr::memmem::Finder;
use serde_json::{Map, Value};

use crate::RunFiles;
use crate::run::{METRICS, number_at, step_of};

/// More than a screen has pixels for.
const MOST_POINTS: usize = 1200;

type Points = Vec<(u64, f64)>;

/// What has been read of one run's log.
#[derive(Default)]
pub(crate) struct Curves {
    /// Every key that has been seen.
    pub keys: BTreeSet<String>,
    points: HashMap<String, Points>,
    offset: u64,
    /// The line before `offset`. If it is no longer there, a resume has wound the log back.
    last_line: Vec<u8>,
}

impl Curves {
    /// The curves of `keys`, thinned so that their peaks remain.
    pub fn read(&mut self, run: &RunFiles, keys: &[String]) -> io::Result<HashMap<String, Points>> {
        let Ok(file) = File::open(run.folder.join(METRICS)) else { return Ok(HashMap::new()) };
        let mut reader = BufReader::with_capacity(1 << 20, file);
        let mut found = Vec::new();
        reader.seek(SeekFrom::Start(self.offset - self.last_line.len() as u64))?;
        reader.by_ref().take(self.last_line.len() as u64).read_to_end(&mut found)?;
        if found != self.last_line || keys.iter().any(|key| !self.points.contains_key(key)) {
            *self = Self {
                points: keys.iter().chain(self.points.keys()).map(|key| (key.clone(), Vec::new())).collect(),
                ..Self::default()
            };
            reader.rewind()?;
        }
        let mut wanted = Vec::from_iter(
            self.points
                .iter_mut()
                .map(|(key, points)| (Finder::new(&format!("{}:", Value::from(&**key))).into_owned(), points)),
        );
        let mut line = Vec::new();
        let mut key_counts = BTreeSet::new();
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            if let Some(step) = step_of(&line) {
                for (finder, points) in &mut wanted {
                    points.extend(
                        finder
                            .find(&line)
                            .and_then(|at| number_at(&line[at + finder.needle().len()..]))
                            .map(|value| (step, value)),
                    );
                }
                // Lines with the same number of keys nearly always have the same keys.
                if key_counts.insert(memchr::memchr_iter(b':', &line).count()) {
                    self.keys.extend(
                        serde_json::from_slice::<Map<_, _>>(&line)
                            .into_iter()
                            .flatten()
                            .map(|(key, _)| key)
                            .filter(|key| key != "step"),
                    );
                }
            }
            self.offset += line.len() as u64;
            std::mem::swap(&mut self.last_line, &mut line);
            line.clear();
        }
        Ok(keys.iter().map(|key| (key.clone(), thinned(&self.points[key]))).collect())
    }
}

fn thinned(points: &[(u64, f64)]) -> Points {
    if points.len() <= MOST_POINTS {
        return points.into();
    }
    let by_value = |a: &&(u64, f64), b: &&(u64, f64)| a.1.total_cmp(&b.1);
    let extremes = points
        .chunks(points.len().div_ceil(MOST_POINTS / 2))
        .flat_map(|chunk| [chunk.iter().min_by(by_value), chunk.iter().max_by(by_value)]);
    let mut kept = Vec::from_iter(extremes.chain([points.first(), points.last()]).flatten().copied());
    kept.sort_by_key(|&(step, _)| step);
    kept.dedup_by_key(|&mut (step, _)| step);
    kept
}

//! The file in which `tidepool eval --save` keeps its completions.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use tidepool_config::input_error;
use tidepool_systems::Rollouts;

/// A file that did not exist before. It is removed again if nothing is written to it.
pub struct CompletionsFile {
    path: PathBuf,
    writer: BufWriter<File>,
    is_empty: bool,
}

#[derive(Serialize)]
struct Line<'a, R> {
    run: &'a str,
    temperature: f64,
    #[serde(flatten)]
    rollout: R,
}

impl CompletionsFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create_new(path).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => {
                input_error!("{} exists, and nothing is overwritten; give `--save` a new file", path.display())
            }
            _ => input_error!("cannot create {}: {error}; give `--save` another file", path.display()),
        })?;
        Ok(Self { path: path.into(), writer: BufWriter::new(file), is_empty: true })
    }

    /// Adds the `completions` of `run`, each round with its temperature.
    pub fn append(&mut self, run: &str, completions: &[(f64, Rollouts)]) -> Result<()> {
        if completions.is_empty() {
            tracing::warn!(
                "{run:?} was scored by its loss, so it has no completions to save; `--reward` gives it some"
            );
        }
        completions.iter().try_for_each(|(_, round)| round.save_images(&self.path))?;
        self.write(run, completions).with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write(&mut self, run: &str, completions: &[(f64, Rollouts)]) -> io::Result<()> {
        for &(temperature, ref round) in completions {
            for rollout in round.lines() {
                serde_json::to_writer(&mut self.writer, &Line { run, temperature, rollout })?;
                self.writer.write_all(b"\n")?;
                self.is_empty = false;
            }
        }
        self.writer.flush()
    }
}

impl Drop for CompletionsFile {
    fn drop(&mut self) {
        if self.is_empty {
            let _ = fs::remove_file(&self.path);
        }
    }
}

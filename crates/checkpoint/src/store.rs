//! A run's `checkpoints` folder. Only what Tidepool wrote there is ever removed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use tidepool_config::input_error;

use crate::format::{MANIFEST, Manifest};
use crate::{Checkpoint, UnusableCheckpoint};

pub(crate) const PARTIAL: &str = "partial";
/// The extension of a checkpoint that is being removed.
const RETIRED: &str = "retired";

/// The checkpoints of one run.
#[derive(Debug, Clone)]
pub struct Store(PathBuf);

/// What a search from the newest checkpoint backwards found.
#[derive(Debug)]
pub struct CheckpointSearch {
    /// The newest checkpoint that is whole, or `None` if there is no checkpoint at all.
    pub checkpoint: Option<Checkpoint>,
    /// The step of each later checkpoint, with a sentence that names its damage.
    pub damaged: Vec<(u64, String)>,
}

impl Store {
    /// The store of the run in `run_folder`.
    pub fn of(run_folder: &Path) -> Self {
        Self(run_folder.join("checkpoints"))
    }

    /// Where the checkpoint of `step` goes.
    pub fn path(&self, step: u64) -> PathBuf {
        self.0.join(format!("step_{step}"))
    }

    /// The steps that have a checkpoint, whole or not.
    pub fn steps(&self) -> Result<BTreeSet<u64>> {
        Ok(self.with_suffix("")?.into_iter().filter(|&step| Checkpoint::is_at(&self.path(step))).collect())
    }

    /// Finds the newest whole checkpoint. It is an error if there are some, and none is whole.
    pub fn newest(&self) -> Result<CheckpointSearch> {
        let mut damaged = Vec::new();
        for step in self.with_suffix("")?.into_iter().rev() {
            let path = self.path(step);
            let describe = |error: UnusableCheckpoint| format!("the checkpoint {} {error}", path.display());
            match Checkpoint::open(&path) {
                Ok(checkpoint) if checkpoint.record.step == step => {
                    return Ok(CheckpointSearch { checkpoint: Some(checkpoint), damaged });
                }
                Ok(other) => damaged.push((
                    step,
                    describe(UnusableCheckpoint::Damaged(format!("it holds step {}", other.record.step))),
                )),
                Err(error @ UnusableCheckpoint::Damaged(_)) => damaged.push((step, describe(error))),
                Err(error) => return Err(input_error!("{}", describe(error))),
            }
        }
        if damaged.is_empty() {
            return Ok(CheckpointSearch { checkpoint: None, damaged });
        }
        let errors: Vec<_> = damaged.into_iter().map(|(_, error)| error).collect();
        Err(input_error!(
            "{}. None is whole: restore one from a copy, or start again in a new folder",
            errors.join("; ")
        ))
    }

    /// Renames a damaged checkpoint, so that it is kept but no longer counts.
    pub fn set_aside(&self, step: u64) -> Result<()> {
        let path = self.path(step);
        let names = (1..).map(|number| path.with_added_extension(format!("damaged{number}")));
        let free = names.into_iter().find(|name| !name.exists()).expect("the names do not run out");
        fs::rename(&path, free).with_context(|| format!("cannot rename {}", path.display()))
    }

    /// Removes a checkpoint. Files that someone else put in it stay, in `step_N.retired`.
    pub fn remove(&self, step: u64) -> Result<()> {
        let path = self.path(step);
        let retired = self.path(step).with_added_extension(RETIRED);
        // A link to a checkpoint was made by hand, and what it points to is not ours.
        if path.is_symlink() {
            return Ok(());
        }
        let outcome = fs::rename(&path, &retired).and_then(|()| remove_listed_files(&retired));
        outcome.with_context(|| format!("cannot remove {}", path.display()))
    }

    /// Clears up after a process that was killed while it wrote or removed a checkpoint.
    pub fn sweep(&self) -> Result<()> {
        let sweep = |extension, remove: fn(&Path) -> io::Result<()>| {
            self.with_suffix(&format!(".{extension}"))?.into_iter().try_for_each(|step| {
                let path = self.path(step).with_added_extension(extension);
                remove(&path).with_context(|| format!("cannot remove {}", path.display()))
            })
        };
        sweep(PARTIAL, |path| fs::remove_dir_all(path))?;
        sweep(RETIRED, remove_listed_files)
    }

    /// The numbers of the folders called `step_N` and then `suffix`.
    fn with_suffix(&self, suffix: &str) -> Result<BTreeSet<u64>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        let entries = entries.map_err(|error| input_error!("cannot list {}: {error}", self.0.display()))?;
        let number = |entry: &fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let digits = name.strip_prefix("step_")?.strip_suffix(suffix)?;
            digits.parse().ok().filter(|step: &u64| step.to_string() == digits && entry.path().is_dir())
        };
        Ok(entries.iter().filter_map(number).collect())
    }
}

fn remove_listed_files(folder: &Path) -> io::Result<()> {
    if let Ok(manifest) = Manifest::read(&folder.join(MANIFEST)) {
        // The manifest goes last, so that a removal that is cut short can be finished.
        for name in manifest.files.keys().map(String::as_str).chain([MANIFEST]) {
            match fs::remove_file(folder.join(name)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            for parent in Path::new(name).ancestors().skip(1) {
                // It fails unless the folder is empty.
                let _ = fs::remove_dir(folder.join(parent));
            }
        }
    }
    let _ = fs::remove_dir(folder);
    Ok(())
}

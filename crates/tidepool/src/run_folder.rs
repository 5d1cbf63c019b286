//! The folder that a run writes to.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tidepool_config::{Run, input_error};

pub const CONFIG: &str = "config.ron";
pub const METRICS: &str = "metrics.jsonl";
pub const ROLLOUTS: &str = "rollouts.jsonl";
pub const MODEL: &str = "model";

/// Refuses a folder in which a run would overwrite something, or that cannot be one.
pub fn check(folder: &Path) -> Result<()> {
    if let Some(file) = folder.ancestors().find(|path| path.exists() && !path.is_dir()) {
        return Err(input_error!("{} is a file, so the run cannot go there; give `--out` a folder", file.display()));
    }
    match [CONFIG, METRICS, ROLLOUTS, MODEL].into_iter().find(|name| folder.join(name).symlink_metadata().is_ok()) {
        Some(name) => Err(input_error!("{} already has a run's `{name}`; give `--out` a new folder", folder.display())),
        None => Ok(()),
    }
}

/// Creates `requested`, or else the first free one of `runs/1`, `runs/2` and so on, and writes `run` into it.
pub fn create(requested: Option<&Path>, run: &Run) -> Result<PathBuf> {
    let cannot_create =
        |folder: &Path, error| input_error!("cannot create {}: {error}; give `--out` another folder", folder.display());
    let parent = requested.unwrap_or("runs".as_ref());
    fs::create_dir_all(parent).map_err(|error| cannot_create(parent, error))?;
    let folder = match requested {
        Some(folder) => folder.into(),
        None => first_free(parent).map_err(|error| cannot_create(parent, error))?,
    };
    // Exclusive, so that of two runs that raced for the folder only one goes on.
    let path = folder.join(CONFIG);
    let mut file = fs::File::create_new(&path).map_err(|error| cannot_create(&path, error))?;
    file.write_all(run.to_ron()?.as_bytes()).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(folder)
}

fn first_free(parent: &Path) -> std::io::Result<PathBuf> {
    let mut number = 1;
    loop {
        let folder = parent.join(number.to_string());
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            outcome => return outcome.map(|()| folder),
        }
    }
}

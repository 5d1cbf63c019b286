//! Finds the checkpoint or the config that a folder on the command line stands for.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tidepool_checkpoint::{CONFIG, Checkpoint, CheckpointSearch, Store};
use tidepool_config::input_error;

use crate::run_folder::holds_run;

/// Opens the checkpoint at `path`, or the newest whole one of the run there.
pub fn open_named(path: &Path) -> Result<Checkpoint> {
    if Checkpoint::is_at(path) {
        return Checkpoint::open(path).map_err(|fault| input_error!("the checkpoint {} {fault}", path.display()));
    }
    newest(&Store::of(path))?.checkpoint.ok_or_else(|| {
        input_error!(
            "{} is no checkpoint and holds none; name one such as `runs/1/checkpoints/step_10`",
            path.display()
        )
    })
}

/// The newest whole checkpoint of `store`, with a warning for each later one that is damaged.
pub fn newest(store: &Store) -> Result<CheckpointSearch> {
    let found = store.newest()?;
    for (_, fault) in &found.damaged {
        tracing::warn!("{}; an earlier one is used", fault.replace(char::is_control, " "));
    }
    Ok(found)
}

/// The run folder that holds `checkpoint`, unless the checkpoint has been moved out of it.
pub fn run_folder_of(checkpoint: &Path) -> Option<&Path> {
    checkpoint.ancestors().nth(2).filter(|folder| holds_run(folder))
}

/// The config that `tidepool run` takes when it is given none: that of the run in `out`, or else that of `from`.
pub fn stored_config(out: Option<&Path>, from: Option<&Path>) -> Result<Option<PathBuf>> {
    let folder = match (out.filter(|out| holds_run(out)), from) {
        (Some(out), _) => out,
        (None, Some(from)) if from.join(CONFIG).exists() => from,
        (None, Some(from)) => return open_named(from).map(|checkpoint| checkpoint.file(CONFIG)),
        (None, None) => return Ok(None),
    };
    Ok(Some(folder.join(CONFIG)))
}

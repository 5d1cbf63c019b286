//! Where the run in a folder began, and whether it has gone any further.

use std::path::Path;

use anyhow::Result;
use tidepool_checkpoint::{Checkpoint, Store};
use tidepool_config::{Resume, input_error, setting_error};

use super::logs;
use crate::run_folder::{EarlierRun, is_same_path};

/// Whether neither the checkpoints nor the logs of `earlier` go past the step at which it began.
pub(super) fn is_untrained(earlier: &EarlierRun) -> Result<bool> {
    let first_step = match earlier.run.checkpoint.resume.named().map(Checkpoint::open_verified) {
        None => 0,
        Some(Ok(start)) => start.record.step,
        // With its start gone, the folder may hold the only copy of those weights.
        Some(Err(_)) => return Ok(false),
    };
    let folder = &earlier.folder.path;
    let last_saved = Store::of(folder).steps()?.last().copied().max(earlier.finished_at);
    Ok(last_saved <= Some(first_step) && logs::logged_metrics(folder, first_step + 1).is_none())
}

/// Whether `path` is the folder of `earlier`, or lies in it.
pub(super) fn is_within(path: &Path, earlier: &EarlierRun) -> bool {
    path.ancestors().any(|folder| is_same_path(folder, &earlier.folder.path))
}

/// A run keeps the starting point that it was first given, and cannot be sent back over its own later checkpoints.
pub(super) fn keep_lineage(resume: &mut Resume, earlier: &EarlierRun, store: &Store) -> Result<()> {
    let recorded = &earlier.run.checkpoint.resume;
    let folder = earlier.folder.path.display();
    let newest = store.steps()?.last().map(|&step| store.path(step));
    // A checkpoint may be named by its own folder, or by that of its run, which is two levels up.
    let names = |path: &Path, checkpoint: &Path| {
        let mut folders = [checkpoint].into_iter().chain(checkpoint.ancestors().nth(2));
        folders.any(|folder| folder == path || is_same_path(folder, path))
    };
    let is_known = |path: &Path| recorded.named().into_iter().chain(newest.as_deref()).any(|known| names(path, known));
    match resume.named() {
        None if *resume == Resume::Never => Err(setting_error!(
            "checkpoint.resume",
            "is `Never`, and {folder} already holds a run; give `--out` a new folder"
        )),
        Some(path) if !is_known(path) => Err(input_error!(
            "{folder} holds a run that did not start from {}, or has gone past it; give `--out` a new folder",
            path.display()
        )),
        _ => {
            *resume = if recorded.named().is_some() { recorded.clone() } else { Resume::Auto };
            Ok(())
        }
    }
}

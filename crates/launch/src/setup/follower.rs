//! Set-up on every rank but 0, which takes the config, the folder and the checkpoint that rank 0 has chosen.

use std::time::{Duration, Instant};

use anyhow::Result;
use tidepool_checkpoint::Checkpoint;
use tidepool_config::{Config, input_error};
use tidepool_systems::Restored;

use super::prepared::{PreparedRun, StartingPoint};
use crate::hardware::Target;
use crate::inputs::Task;
use crate::library::Library;
use crate::ranks::{CheckpointChoice, RunBroadcast};
use crate::resolve::resolve;
use crate::resume::plan_restoring;
use crate::run_folder::RunFolder;

/// The longest wait for a network file system to show the folder that rank 0 has made.
const MOST_FOLDER_WAIT_S: f64 = 90.0;

pub(super) fn set_up(
    broadcast: &RunBroadcast,
    library: &Library,
    target: Target<'_>,
) -> Result<(PreparedRun, StartingPoint)> {
    let started = Instant::now();
    let config = Config::from_text("rank 0's config", &broadcast.config, "".as_ref(), &[])?;
    let prepared = PreparedRun::new(resolve(config.run, Task::Train, library, target)?, library, started)?;
    for (name, checksum) in &broadcast.fingerprints {
        if prepared.fingerprints.get(name) != Some(checksum) {
            return Err(input_error!("the files of `{name}` are not those that rank 0 has; copy them again"));
        }
    }
    let patience_s = (prepared.inputs().run.devices.timeout_s / 2.0).min(MOST_FOLDER_WAIT_S);
    let folder = RunFolder::shared(&broadcast.folder, Duration::from_secs_f64(patience_s))?;
    let restored =
        broadcast.checkpoint.as_ref().map(|choice| open_checkpoint(choice, &prepared, library)).transpose()?;
    Ok((prepared, StartingPoint { folder, restored, changes: Vec::new() }))
}

fn open_checkpoint(choice: &CheckpointChoice, prepared: &PreparedRun, library: &Library) -> Result<Restored> {
    let checkpoint = Checkpoint::open_verified(&choice.folder)
        .map_err(|fault| input_error!("the checkpoint {} {fault}", choice.folder.display()))?;
    plan_restoring(checkpoint, choice.is_foreign, prepared.inputs(), &prepared.fingerprints, library)
}

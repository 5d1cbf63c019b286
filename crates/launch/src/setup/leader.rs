//! Set-up on rank 0, which decides what the run continues, resolves it, and takes its folder.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use tidepool_config::{InputError, Run};
use tidepool_systems::Wandb;

use super::prepared::{PreparedRun, StartingPoint};
use crate::hardware::Target;
use crate::idle_settings;
use crate::inputs::Task;
use crate::library::Library;
use crate::resolve::{PlannedRun, resolve};
use crate::resume::{NothingTrained, Start, prepare_logs};

/// What rank 0 is asked to set up.
pub(super) struct Leader<'a> {
    pub run: &'a Run,
    pub task: Task,
    /// The file that `run` was loaded from.
    pub config_file: Option<&'a Path>,
    /// The run folder that the user has named.
    pub out: Option<&'a Path>,
    pub library: &'a Library,
    pub target: Target<'a>,
}

/// A run that has passed every check. Nothing on disk has changed for it yet.
struct CheckedRun {
    prepared: PreparedRun,
    start: Start,
    changes: Vec<String>,
}

impl Leader<'_> {
    pub fn set_up(&self) -> Result<(PreparedRun, StartingPoint)> {
        let CheckedRun { prepared, start, changes } = match self.check(Start::find) {
            // The config is resolved anew, since it must not keep what it took over from the run that it replaces.
            Err(error) if error.is::<NothingTrained>() => self.check(Start::replacing)?,
            outcome => outcome?,
        };
        let inputs = prepared.inputs();
        let (folder, restored) = start.take_folder(inputs, &prepared.fingerprints, self.out, self.library)?;
        folder.describe(&inputs.run, &prepared.fingerprints, self.config_file)?;
        prepare_logs(&folder.path, restored.as_ref())?;
        Ok((prepared, StartingPoint { folder, restored, changes }))
    }

    /// Resolves the run from the start that `find_start` gives, and compares it with the run that it continues.
    fn check(&self, find_start: fn(&mut Run, Option<&Path>, &Library) -> Result<Start>) -> Result<CheckedRun> {
        let started = Instant::now();
        let mut run = self.run.clone();
        let start = find_start(&mut run, self.out, self.library)?;
        let planned = self.resolve(run, &start)?;

        let inputs = planned.resolved.inputs();
        idle_settings::warn(inputs, self.library);
        if planned.plan.streamed_bytes() > 0 {
            tracing::warn!(
                "generation will stream weights, which is slow; `tidepool plan` lists what would avoid that"
            );
        }
        planned.plan.check_spill_folder(self.out.unwrap_or(".".as_ref()))?;
        if inputs.run.log.wandb.is_some() {
            Wandb::check()?;
        }
        let prepared = PreparedRun::new(planned, self.library, started)?;
        // A run that has begun is held to its own record of its models.
        if start.is_afresh() {
            prepared.inputs().models.require_trained_bases()?;
        }
        let changes = start.compare(&prepared.inputs().run, &prepared.fingerprints)?;
        Ok(CheckedRun { prepared, start, changes })
    }

    /// Keeps the shapes that `run` took over, so that it rounds as before. If they no longer suit, chooses new ones.
    fn resolve(&self, run: Run, start: &Start) -> Result<PlannedRun> {
        let streams = |planned: &PlannedRun| planned.plan.streamed_bytes() > 0;
        let inherited = resolve(run.clone(), self.task, self.library, self.target);
        let may_not_suit = match &inherited {
            Ok(planned) => streams(planned),
            Err(error) => InputError::caused(error),
        };
        let Some(run) = start.without_inherited_shapes(run).filter(|_| may_not_suit) else { return inherited };

        let afresh = resolve(run, self.task, self.library, self.target);
        // Inherited shapes that fit are given up only if new ones keep all the weights on the device.
        let avoids_streaming = afresh.as_ref().is_ok_and(|planned| !streams(planned));
        if inherited.is_err() || avoids_streaming { afresh } else { inherited }
    }
}

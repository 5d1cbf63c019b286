//! Compares a resolved run with the one that it continues.

use anyhow::Result;
use tidepool_checkpoint::Fingerprints;
use tidepool_config::{Run, input_error, setting_error};

use super::errors::{AlreadyFinished, NothingTrained};
use super::hub_inputs::{self, HUB_RULES};
use super::start::{RecordedRun, Start};
use super::{encodings, settings};
use crate::inputs::CODE_SUFFIX;
use crate::run_folder::EarlierRun;

impl Start {
    /// Refuses a `run` that is not the recorded one, unless it is a new branch. Returns the changes, for a person to
    /// read.
    pub fn compare(&self, run: &Run, fingerprints: &Fingerprints) -> Result<Vec<String>> {
        let Some(RecordedRun { run: recorded, fingerprints: recorded_inputs }) = &self.recorded else {
            return Ok(Vec::new());
        };
        let differences = settings::differences(recorded, run)?;
        // Code that has stopped the run has to be mended before it can go on.
        let step = self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.record.step);
        let may_mend = self.earlier.as_ref().is_some_and(|earlier| earlier.code_failed_after == Some(step));
        let mut mended = Vec::new();
        let mut drifted = Vec::new();
        for name in settings::drifted(recorded_inputs, fingerprints).into_iter().filter(|&name| name != HUB_RULES) {
            let change = format!("the files of `{name}` have changed");
            let correction = hub_inputs::correction(name, recorded, recorded_inputs, run);
            match correction.or_else(|| encodings::restatement(name, recorded, run)) {
                Some(correction) => mended.push(correction),
                None if may_mend && name.ends_with(CODE_SUFFIX) => mended.push(change),
                None => drifted.push(change),
            }
        }
        let (allowed, refused): (Vec<_>, Vec<_>) =
            differences.iter().partition(|one| settings::may_change(one, fingerprints));
        let refused: Vec<_> = refused.iter().map(ToString::to_string).chain(drifted).collect();
        if !refused.is_empty() && !self.is_new_branch(run) {
            return Err(if self.folder_is_untrained()? { NothingTrained.into() } else { self.refusal(&refused) });
        }
        if recorded.algorithm.name != run.algorithm.name && recorded.algorithm.parts() == run.algorithm.parts() {
            tracing::warn!(
                "the stored config spells out every part, so a new `algorithm.name` alone changes none; \
                 use `--set 'algorithm=(name: {:?})'`",
                run.algorithm.name
            );
        }
        let has_new_data = recorded_inputs.get("data.train") != fingerprints.get("data.train");
        self.require_steps_left(run, self.begins_new_stage || (has_new_data && self.is_new_branch(run)))?;
        Ok(allowed.iter().map(ToString::to_string).chain(mended).chain(refused).collect())
    }

    /// The error for a run that differs from the recorded one in the `refused` ways.
    fn refusal(&self, refused: &[String]) -> anyhow::Error {
        let own_folder = self.earlier.as_ref().map(|earlier| earlier.folder.path.as_path());
        let checkpoint_folder = self.checkpoint.as_ref().map(|checkpoint| checkpoint.folder());
        let place = own_folder.or(checkpoint_folder).expect("a run is recorded in a folder or a checkpoint");
        let remedy = match checkpoint_folder {
            Some(folder) => format!("to branch, add `--from {}` and", folder.display()),
            None => "to start another,".into(),
        };
        input_error!(
            "{} holds a different run: {}. Undo that to resume it; {remedy} give `--out` a new folder",
            place.display(),
            refused.join("; ")
        )
    }

    /// Fails if `run` ends before the step that it would start from.
    ///
    /// `must_train` is for a branch that would be pointless if it only exported its checkpoint.
    fn require_steps_left(&self, run: &Run, must_train: bool) -> Result<()> {
        let steps = run.steps;
        let saved = self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.record.step);
        if let Some(EarlierRun { finished_at: Some(last), folder, .. }) = &self.earlier {
            let folder = folder.path.display();
            // A plugin may have ended it early. The folder's own config may have been edited since.
            let planned = self.recorded.as_ref().map_or(0, |recorded| recorded.run.steps).max(*last);
            if steps <= planned {
                let message = format!(
                    "the run in {folder} finished at step {last}; raise `steps` above {planned} to train it further"
                );
                return Err(AlreadyFinished(message).into());
            } else if saved < *last && self.damaged.is_empty() {
                return Err(input_error!(
                    "the run in {folder} finished at step {last}, which has no checkpoint to go on from; \
                     give `--out` a new folder, and set `policy.model` to {folder}/model or use `--from`"
                ));
            }
        }
        if steps < saved || (steps == saved && must_train) {
            return Err(setting_error!(
                "steps",
                "the checkpoint is at step {saved}, so {steps} is too few; steps count from the start of training"
            ));
        }
        Ok(())
    }
}

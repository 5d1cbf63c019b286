//! Where a run starts: afresh, from its own newest checkpoint, or from one that it names.

use std::path::Path;

use anyhow::Result;
use tidepool_checkpoint::{Checkpoint, Fingerprints, Store};
use tidepool_config::{Resume, Run, input_error};
use tidepool_systems::Restored;

use super::errors::NothingTrained;
use super::former_defaults::keep_former_defaults;
use super::lineage::{is_untrained, is_within, keep_lineage};
use super::{reference, restarts, restoring, settings};
use crate::checkpoints::{newest, open_named};
use crate::inputs::Inputs;
use crate::library::Library;
use crate::models;
use crate::run_folder::{EarlierRun, RunFolder};

/// The config and the checksums of inputs that a run folder or a checkpoint has stored.
pub(super) struct RecordedRun {
    pub run: Run,
    pub fingerprints: Fingerprints,
}

/// What a run continues. Finding that out changes nothing on disk.
#[derive(Default)]
pub struct Start {
    /// The run in the folder, which this one resumes.
    pub(super) earlier: Option<EarlierRun>,
    /// The run in the folder, if it has trained no step and gives way to this one.
    replaced: Option<EarlierRun>,
    pub(super) checkpoint: Option<Checkpoint>,
    /// The steps of the folder's checkpoints that are damaged and later than `checkpoint`.
    pub(super) damaged: Vec<u64>,
    /// Whether `checkpoint` is another run's.
    is_foreign: bool,
    /// Whether this is a new branch, into another kind of training.
    pub(super) begins_new_stage: bool,
    /// The settings and inputs to compare with.
    pub(super) recorded: Option<RecordedRun>,
}

impl Start {
    /// Looks at `out` and at any checkpoint that `run` names, and has `run` take over what was settled there.
    pub fn find(run: &mut Run, out: Option<&Path>, library: &Library) -> Result<Self> {
        if out.is_none() {
            restarts::require_single_launch()?;
        }
        let mut start = Self { earlier: out.map(EarlierRun::find).transpose()?.flatten(), ..Self::default() };
        if let Some(earlier) = &start.earlier {
            let store = Store::of(&earlier.folder.path);
            if let Err(error) = keep_lineage(&mut run.checkpoint.resume, earlier, &store) {
                let names_another_start = run.checkpoint.resume.named().is_some_and(|path| !is_within(path, earlier));
                return Err(if names_another_start && is_untrained(earlier)? { NothingTrained.into() } else { error });
            }
            let found = newest(&store)?;
            start.damaged = found.damaged.into_iter().map(|(step, _)| step).collect();
            start.checkpoint = found.checkpoint;
        }
        start.take_over(run, library)
    }

    /// Starts `run` in `out`, in place of a run that has trained no step. Only that run's starting point is kept.
    pub fn replacing(run: &mut Run, out: Option<&Path>, library: &Library) -> Result<Self> {
        let replaced = out.map(EarlierRun::find).transpose()?.flatten();
        if let Some(earlier) = &replaced {
            // Another process may have had the folder meanwhile.
            if !is_untrained(earlier)? {
                return Err(input_error!("{} holds a different run", earlier.folder.path.display()));
            }
            tracing::info!("the run that was in this folder had trained no step, so this one takes its place");
            if run.checkpoint.resume.named().is_none_or(|path| is_within(path, earlier)) {
                let recorded = &earlier.run.checkpoint.resume;
                run.checkpoint.resume = if recorded.named().is_some() { recorded.clone() } else { Resume::Auto };
            }
            let was_chosen = earlier.run.checkpoint.resume.named().is_some();
            run.policy
                .reference
                .take_if(|folder| was_chosen && Some(&*folder) == earlier.run.policy.reference.as_ref());
        }
        Self { replaced, ..Self::default() }.take_over(run, library)
    }

    /// Opens any checkpoint that `run` names, unless the folder has its own, and gives `run` what was settled before.
    fn take_over(mut self, run: &mut Run, library: &Library) -> Result<Self> {
        if self.checkpoint.is_none() {
            self.open_named_checkpoint(run)?;
        }
        if let Some(mut recorded) = self.read_record()? {
            // Its parts are built to learn their defaults, and no part is built with a masked secret.
            recorded.run.restore_secrets(run);
            recorded.run = settings::with_current_defaults(recorded.run, library);
            models::keep_starting_weights(run, &recorded.run, &recorded.fingerprints);
            self.recorded = Some(recorded);
        }
        models::locate_models(run)?;
        self.choose_reference(run, library);
        if let Some(recorded) = &self.recorded {
            self.inherit_settings(run, &recorded.run)?;
        }
        Ok(self)
    }

    fn open_named_checkpoint(&mut self, run: &mut Run) -> Result<()> {
        let (Resume::From(path) | Resume::Branch(path)) = &mut run.checkpoint.resume else { return Ok(()) };
        let checkpoint = open_named(path)?;
        // A run folder gains checkpoints, so the config has to say which one it was.
        *path = checkpoint.folder().into();
        self.checkpoint = Some(checkpoint);
        self.is_foreign = true;
        Ok(())
    }

    /// The record to compare with: that of the folder's own checkpoint, of the folder, or of another run's checkpoint.
    fn read_record(&self) -> Result<Option<RecordedRun>> {
        Ok(match (&self.earlier, &self.checkpoint) {
            (Some(earlier), checkpoint) if checkpoint.is_none() || self.is_foreign => {
                Some(RecordedRun { run: earlier.run.clone(), fingerprints: earlier.fingerprints.clone() })
            }
            (_, Some(checkpoint)) => {
                Some(RecordedRun { run: checkpoint.run()?, fingerprints: checkpoint.fingerprints()? })
            }
            _ => None,
        })
    }

    /// Gives `run` the values of `recorded` for the settings that it leaves open.
    fn inherit_settings(&self, run: &mut Run, recorded: &Run) -> Result<()> {
        let is_new_branch = self.is_new_branch(run);
        if !self.folder_is_untrained()? && !is_new_branch {
            keep_former_defaults(run, recorded);
        }
        settings::inherit(run, recorded);

        let branch_point = self.checkpoint.as_ref().filter(|_| is_new_branch);
        let has_new_training_data = run.data.train != recorded.data.train;
        run.data.start_step = match branch_point {
            Some(checkpoint) if has_new_training_data => checkpoint.record.step,
            _ => recorded.data.start_step,
        };
        if let Some(critic) = run.critic.as_mut().filter(|critic| critic.start_step == 0) {
            let has_critic = |checkpoint: &Checkpoint| checkpoint.names().any(|name| name.starts_with("critic/"));
            critic.start_step = match branch_point {
                Some(checkpoint) if !has_critic(checkpoint) => checkpoint.record.step,
                _ => recorded.critic.as_ref().map_or(0, |critic| critic.start_step),
            };
        }
        if is_new_branch && (has_new_training_data || run.data.eval != recorded.data.eval) {
            settings::reopen_inherited_shapes(run, recorded);
        }
        Ok(())
    }

    /// A branch into another kind of training takes its checkpoint as the reference. Any other run keeps what it had.
    fn choose_reference(&mut self, run: &mut Run, library: &Library) {
        let is_new_branch = self.is_new_branch(run);
        let Some(RecordedRun { run: recorded, .. }) = &mut self.recorded else { return };
        match &self.checkpoint {
            Some(checkpoint) if is_new_branch && reference::begins_new_stage(run, recorded, library) => {
                reference::start_at(checkpoint, run, recorded);
                self.begins_new_stage = true;
            }
            checkpoint => {
                let own_folder = self.earlier.as_ref().map(|earlier| earlier.folder.path.as_path());
                reference::keep(run, recorded, checkpoint.as_ref(), own_folder);
            }
        }
    }

    /// `run` with the shapes that it took over left open again. `None` if it continues no run, and so took none.
    pub fn without_inherited_shapes(&self, mut run: Run) -> Option<Run> {
        settings::reopen_inherited_shapes(&mut run, &self.recorded.as_ref()?.run);
        Some(run)
    }

    /// Whether the folder holds a run that has trained no step.
    pub(super) fn folder_is_untrained(&self) -> Result<bool> {
        self.earlier.as_ref().map_or(Ok(false), is_untrained)
    }

    /// Makes or reopens the run's folder.
    pub fn take_folder(
        self,
        inputs: &Inputs,
        fingerprints: &Fingerprints,
        out: Option<&Path>,
        library: &Library,
    ) -> Result<(RunFolder, Option<Restored>)> {
        let restored = self
            .checkpoint
            .map(|checkpoint| restoring::plan_restoring(checkpoint, self.is_foreign, inputs, fingerprints, library))
            .transpose()?;
        self.replaced.iter().try_for_each(EarlierRun::discard)?;
        let folder = match self.earlier.or(self.replaced) {
            Some(earlier) => earlier.reopen()?,
            None => RunFolder::create(out)?,
        };
        self.damaged.iter().try_for_each(|&step| Store::of(&folder.path).set_aside(step))?;
        reference::store(inputs, &folder.path)?;
        Ok((folder, restored))
    }

    /// Whether the run continues no other.
    pub fn is_afresh(&self) -> bool {
        self.recorded.is_none()
    }

    pub(super) fn is_new_branch(&self, run: &Run) -> bool {
        self.earlier.is_none() && matches!(run.checkpoint.resume, Resume::Branch(_))
    }
}

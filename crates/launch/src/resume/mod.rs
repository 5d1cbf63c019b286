//! Where a run starts: afresh, from its own newest checkpoint, or from one that it names.

mod encodings;
mod former_defaults;
mod hub_inputs;
mod logs;
mod reference;
mod restarts;
mod restoring;
mod settings;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tidepool_checkpoint::{CONFIG, Checkpoint, Fingerprints, Found, Store};
use tidepool_config::{InputError, Resume, Run, input_error, setting_error};
use tidepool_systems::Restored;

use self::former_defaults::keep_former_defaults;
use self::hub_inputs::HUB_RULES;
pub use self::hub_inputs::hub_rules;
pub use self::restoring::plan as plan_restoring;
use crate::run_folder::{EarlierRun, RunFolder, holds_run, is_same_path};
use crate::workload::{CODE, Workload};
use crate::{Library, models};

/// The error of setting up a run in a folder where it has already ended. Nothing has been changed.
#[derive(Debug, Clone)]
pub struct AlreadyFinished(pub(crate) String);

impl fmt::Display for AlreadyFinished {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for AlreadyFinished {}

/// The error of resuming a different run, which has trained no step. [`Start::replacing`] takes its folder.
#[derive(Debug, Clone)]
pub struct NothingTrained;

impl fmt::Display for NothingTrained {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the folder holds a different run, which has trained no step")
    }
}

impl std::error::Error for NothingTrained {}

/// What a run continues. Finding that out changes nothing on disk.
#[derive(Default)]
pub struct Start {
    earlier: Option<EarlierRun>,
    /// The run in the folder, if it has trained no step and gives way to this one.
    replaced: Option<EarlierRun>,
    checkpoint: Option<Checkpoint>,
    /// The steps of the folder's checkpoints that are damaged and later than `checkpoint`.
    damaged: Vec<u64>,
    /// Whether `checkpoint` is another run's.
    is_foreign: bool,
    /// Whether this is a new branch, into another kind of training.
    begins_new_stage: bool,
    /// The settings and inputs to compare with.
    recorded: Option<(Run, Fingerprints)>,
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
    fn take_over(self, run: &mut Run, library: &Library) -> Result<Self> {
        let mut start = self;
        if let (None, Some(path)) = (&start.checkpoint, run.checkpoint.resume.named()) {
            let checkpoint = open_named(path)?;
            // A run folder gains checkpoints, so the config has to say which one it was.
            if let Resume::From(path) | Resume::Branch(path) = &mut run.checkpoint.resume {
                *path = checkpoint.folder().into();
            }
            (start.checkpoint, start.is_foreign) = (Some(checkpoint), true);
        }
        let recorded = match (&start.earlier, &start.checkpoint) {
            (Some(earlier), checkpoint) if checkpoint.is_none() || start.is_foreign => {
                Some((earlier.run.clone(), earlier.fingerprints.clone()))
            }
            (_, Some(checkpoint)) => Some((checkpoint.run()?, checkpoint.fingerprints()?)),
            _ => None,
        };
        start.recorded = recorded.map(|(mut recorded, inputs)| {
            // Its parts are built to learn their defaults, and no part is built with a masked secret.
            recorded.restore_secrets(run);
            (settings::with_current_defaults(recorded, library), inputs)
        });
        if let Some((recorded, inputs)) = &start.recorded {
            models::keep_starting_weights(run, recorded, inputs);
        }
        models::locate(run)?;
        start.choose_reference(run, library);
        if let Some((recorded, _)) = &start.recorded {
            let has_trained_nothing = start.earlier.as_ref().map_or(Ok(false), is_untrained)?;
            if !start.is_new_branch(run) && !has_trained_nothing {
                keep_former_defaults(run, recorded);
            }
            settings::inherit(run, recorded);
            run.data.start_step = match &start.checkpoint {
                Some(origin) if start.is_new_branch(run) && run.data.train != recorded.data.train => origin.record.step,
                _ => recorded.data.start_step,
            };
            let lacks_critic = |checkpoint: &&Checkpoint| !checkpoint.names().any(|name| name.starts_with("critic/"));
            let added_at = start.checkpoint.as_ref().filter(|_| start.is_new_branch(run)).filter(lacks_critic);
            let start_step = added_at
                .map(|checkpoint| checkpoint.record.step)
                .or(recorded.critic.as_ref().map(|critic| critic.start_step));
            if let Some(critic) = run.critic.as_mut().filter(|critic| critic.start_step == 0) {
                critic.start_step = start_step.unwrap_or(0);
            }
            if start.is_new_branch(run)
                && (&run.data.train, &run.data.eval) != (&recorded.data.train, &recorded.data.eval)
            {
                settings::unsettle(run, recorded);
            }
        }
        Ok(start)
    }

    /// A branch into another kind of training takes its checkpoint as the reference. Any other run keeps what it had.
    fn choose_reference(&mut self, run: &mut Run, library: &Library) {
        let is_new_branch = self.is_new_branch(run);
        let Some((recorded, _)) = &mut self.recorded else { return };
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

    /// Tries `settle` with the shapes that `run` took over. If they no longer suit, they are settled again.
    pub fn keeping_shapes<T>(&self, mut run: Run, settle: impl Fn(Run) -> Result<T>) -> Result<T> {
        let Some((recorded, _)) = &self.recorded else { return settle(run) };
        match settle(run.clone()) {
            Err(error) if InputError::caused(&error) => {
                settings::unsettle(&mut run, recorded);
                settle(run)
            }
            outcome => outcome,
        }
    }

    /// Refuses a `run` that is not the recorded one, unless it is a new branch. Returns the changes, for a person to read.
    pub fn compare(&self, run: &Run, fingerprints: &Fingerprints) -> Result<Vec<String>> {
        let Some((recorded, recorded_inputs)) = &self.recorded else { return Ok(Vec::new()) };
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
                None if may_mend && name.ends_with(CODE) => mended.push(change),
                None => drifted.push(change),
            }
        }
        let (allowed, refused): (Vec<_>, Vec<_>) =
            differences.iter().partition(|one| settings::may_change(one, fingerprints));
        let refused: Vec<_> = refused.iter().map(ToString::to_string).chain(drifted).collect();
        if !refused.is_empty() && !self.is_new_branch(run) {
            if self.earlier.as_ref().map_or(Ok(false), is_untrained)? {
                return Err(NothingTrained.into());
            }
            let (place, remedy) = match (&self.checkpoint, &self.earlier) {
                (Some(checkpoint), earlier) => (
                    earlier.as_ref().map_or(checkpoint.folder(), |earlier| &earlier.folder.path),
                    format!("to branch, add `--from {}` and", checkpoint.folder().display()),
                ),
                (None, earlier) => {
                    (&*earlier.as_ref().expect("something was recorded").folder.path, "to start another,".into())
                }
            };
            return Err(input_error!(
                "{} holds a different run: {}. Undo that to resume it; {remedy} give `--out` a new folder",
                place.display(),
                refused.join("; ")
            ));
        }
        if recorded.algorithm.name != run.algorithm.name && recorded.algorithm.parts() == run.algorithm.parts() {
            tracing::warn!(
                "the stored config spells out every part, so a new `algorithm.name` alone changes none; use `--set 'algorithm=(name: {:?})'`",
                run.algorithm.name
            );
        }
        let has_new_data = recorded_inputs.get("data.train") != fingerprints.get("data.train");
        self.require_steps_left(run, self.begins_new_stage || (has_new_data && self.is_new_branch(run)))?;
        Ok(allowed.iter().map(ToString::to_string).chain(mended).chain(refused).collect())
    }

    /// Makes or reopens the run's folder.
    pub fn take_folder(
        self,
        workload: &Workload,
        fingerprints: &Fingerprints,
        out: Option<&Path>,
    ) -> Result<(RunFolder, Option<Restored>)> {
        let restored = self
            .checkpoint
            .map(|checkpoint| restoring::plan(checkpoint, self.is_foreign, workload, fingerprints))
            .transpose()?;
        self.replaced.iter().try_for_each(EarlierRun::discard)?;
        let folder = match self.earlier.or(self.replaced) {
            Some(earlier) => earlier.reopen()?,
            None => RunFolder::create(out)?,
        };
        self.damaged.iter().try_for_each(|&step| Store::of(&folder.path).set_aside(step))?;
        reference::store(workload, &folder.path)?;
        Ok((folder, restored))
    }

    /// Whether the run continues no other.
    pub fn is_afresh(&self) -> bool {
        self.recorded.is_none()
    }

    fn is_new_branch(&self, run: &Run) -> bool {
        self.earlier.is_none() && matches!(run.checkpoint.resume, Resume::Branch(_))
    }

    /// `must_train` is for a branch that would be pointless if it only exported its checkpoint.
    fn require_steps_left(&self, run: &Run, must_train: bool) -> Result<()> {
        let (steps, saved) = (run.steps, self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.record.step));
        if let Some(EarlierRun { finished_at: Some(last), folder, .. }) = &self.earlier {
            let folder = folder.path.display();
            // A plugin may have ended it early. The folder's own config may have been edited since.
            let planned = self.recorded.as_ref().map_or(0, |(recorded, _)| recorded.steps).max(*last);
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

/// Brings the logs of `folder` to the step that the run starts with. It can be repeated after a crash.
pub fn prepare_logs(folder: &Path, restored: Option<&Restored>) -> Result<()> {
    let step = restored.map_or(0, |restored| restored.checkpoint.record.step);
    let source = restored.and_then(|restored| run_folder_of(restored.checkpoint.folder()));
    if let Some(source) = source.filter(|source| !is_same_path(source, folder)) {
        logs::copy_history(source, folder, step)?;
    }
    logs::rewind(folder, step)
}

/// Whether neither the checkpoints nor the logs of `earlier` go past the step at which it began.
fn is_untrained(earlier: &EarlierRun) -> Result<bool> {
    let first_step = match earlier.run.checkpoint.resume.named().map(Checkpoint::open_verified) {
        None => 0,
        Some(Ok(origin)) => origin.record.step,
        // With its origin gone, the folder may hold the only copy of those weights.
        Some(Err(_)) => return Ok(false),
    };
    let folder = &earlier.folder.path;
    let last_saved = Store::of(folder).steps()?.last().copied().max(earlier.finished_at);
    Ok(last_saved <= Some(first_step) && logs::logged_metrics(folder, first_step + 1).is_none())
}

/// Whether `path` is the folder of `earlier`, or lies in it.
fn is_within(path: &Path, earlier: &EarlierRun) -> bool {
    path.ancestors().any(|folder| is_same_path(folder, &earlier.folder.path))
}

/// A run keeps the starting point that it was first given, and cannot be sent back over its own later checkpoints.
fn keep_lineage(resume: &mut Resume, earlier: &EarlierRun, store: &Store) -> Result<()> {
    let (recorded, folder) = (&earlier.run.checkpoint.resume, earlier.folder.path.display());
    let newest = store.steps()?.last().map(|&step| store.path(step));
    let is_known = |path: &Path| {
        recorded
            .named()
            .into_iter()
            .chain(newest.as_deref())
            .any(|known| known.ancestors().step_by(2).take(2).any(|one| one == path || is_same_path(one, path)))
    };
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

fn newest(store: &Store) -> Result<Found> {
    let found = store.newest()?;
    for (_, fault) in &found.damaged {
        tracing::warn!("{}; an earlier one is used", fault.replace(char::is_control, " "));
    }
    Ok(found)
}

fn run_folder_of(checkpoint: &Path) -> Option<&Path> {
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

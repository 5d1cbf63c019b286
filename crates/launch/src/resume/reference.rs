//! The reference model of a branch: the policy as it was when this kind of training began.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use tidepool_algorithm::{Need, Objective};
use tidepool_checkpoint::{Checkpoint, sync_and_rename};
use tidepool_config::{Run, Schema};
use tidepool_systems::{Policy, Role};

use crate::checkpoints::run_folder_of;
use crate::inputs::Inputs;
use crate::library::Library;
use crate::run_folder::REFERENCE;

/// What a run learns from. A branch that changes this begins another stage of training.
#[derive(PartialEq)]
struct KindOfTraining {
    data: Schema,
    has_advantages: bool,
    has_teacher: bool,
}

impl KindOfTraining {
    /// The kind of `run`. `None` if its algorithm cannot be built, which set-up reports.
    fn of(run: &Run, library: &Library) -> Option<Self> {
        let objective = Objective::resolve(&mut run.clone(), &library.algorithms).ok()?;
        Some(Self {
            data: objective.schema,
            has_advantages: objective.needs(Need::Advantages),
            has_teacher: objective.needs(Need::TeacherLogprobs),
        })
    }
}

/// Whether `run` trains in another way than `recorded`, as GRPO does after SFT.
pub fn begins_new_stage(run: &Run, recorded: &Run, library: &Library) -> bool {
    KindOfTraining::of(run, library).zip(KindOfTraining::of(recorded, library)).is_some_and(|(new, old)| new != old)
}

/// Makes the policy of `checkpoint`, which `recorded` saved, the reference of `run`, unless that names its own.
pub fn start_at(checkpoint: &Checkpoint, run: &mut Run, recorded: &Run) {
    if is_left_open(run, recorded) {
        run.policy.reference = Some(checkpoint.folder().join(Policy::NAME));
    }
}

/// Gives `run` the reference of `recorded`, unless it names its own. The copy in the run's folder is preferred.
///
/// That folder is the one that holds `checkpoint`, if the record is a checkpoint's, and otherwise `own_folder`.
pub fn keep(run: &mut Run, recorded: &mut Run, checkpoint: Option<&Checkpoint>, own_folder: Option<&Path>) {
    let folder = own_folder.or_else(|| run_folder_of(checkpoint?.folder()));
    let copy = folder.and_then(|folder| std::path::absolute(folder.join(REFERENCE)).ok()).filter(|copy| copy.exists());
    // Once a run has been resumed, its config names the copy, while older checkpoints name the original.
    let names_copy = run.policy.reference.as_ref().is_some_and(|folder| folder.ends_with(REFERENCE));
    let is_own_copy = names_copy && own_folder.is_some() && copy.is_some();
    if recorded.policy.reference.is_none() || !(is_left_open(run, recorded) || is_own_copy) {
        return;
    }
    if let Some(copy) = copy {
        recorded.policy.reference = Some(copy);
    }
    run.policy.reference.clone_from(&recorded.policy.reference);
}

/// Gives `run_folder` its own copy of the reference, which outlasts the checkpoint that it came from.
pub fn store(inputs: &Inputs, run_folder: &Path) -> Result<()> {
    let name = inputs.network().trained_file();
    let source = inputs.run.policy.reference.as_ref().map(|folder| folder.join(name));
    let target = run_folder.join(REFERENCE);
    let Some(source) = source.filter(|source| source.exists() && !target.exists()) else { return Ok(()) };
    let partial = target.with_added_extension("partial");
    let write = || {
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        let file = partial.join(name);
        // A link takes no room, and a checkpoint's files never change.
        fs::hard_link(source.canonicalize()?, &file).or_else(|_| fs::copy(&source, &file).map(drop))?;
        sync_and_rename(&partial, &target)
    };
    write().with_context(|| format!("cannot copy the reference model to {}", target.display()))
}

/// Whether the user has named no reference. A stored config repeats what start-up chose, which is no choice of the
/// user's.
fn is_left_open(run: &Run, recorded: &Run) -> bool {
    run.policy.reference.is_none() || run.policy.reference == recorded.policy.reference
}

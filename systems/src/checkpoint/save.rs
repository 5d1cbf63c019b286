//! Decides when to save and what to remove. One checkpoint is written at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use bevy_app::AppExit;
use bevy_ecs::prelude::{
    Added, Commands, DetectChanges, Entity, Has, MessageReader, Name, Query, Res, ResMut, Resource, Single, With,
    Without,
};
use serde::{Deserialize, Serialize};
use tidepool_api::checkpoint::Retention;
use tidepool_api::train::OPTIMIZER_FILE;
use tidepool_api::world::{
    Device, Finished, Halted, Host, Job, Metrics, PartOf, Residency, Saved, Step, Stop, Uninterruptible, Waker, Whole,
};

use super::disk_thread::{DiskThread, TaskOutcome};
use super::restore::RestorePlugin;
use super::settings::CheckpointPlugin;
use super::state::Snapshot;
use super::write::{Files, StreamResources};

/// By metric, its value at each saved step.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
pub(super) struct Scores(BTreeMap<String, BTreeMap<u64, f64>>);

/// The steps that `keep_every_steps` has ever chosen. They stay even if a later launch leaves that setting out.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
pub(super) struct Milestones(BTreeSet<u64>);

pub(super) fn note_milestone(
    plugin: Res<CheckpointPlugin>,
    mut milestones: ResMut<Milestones>,
    opened: Single<&Step, Added<Step>>,
) {
    if !opened.is_first && opened.number.is_multiple_of(plugin.settings.keep_every_steps) {
        milestones.0.insert(opened.number);
    }
}

#[derive(Resource)]
pub(super) struct Saves {
    disk_thread: DiskThread,
    /// The steps that have a checkpoint.
    stored: BTreeSet<u64>,
    /// The last step that needs no more saving: it has been tried, or the run started with it.
    attempted: Option<u64>,
    last_started: Option<f64>,
    /// Whether the last whole step is to be saved as soon as the writer is free.
    is_due: bool,
    is_writing: bool,
    prunings: usize,
    /// Exists while a save is due or under way, or a removal is. It makes a step or a halted run wait.
    busy: Option<Entity>,
    failure: Option<anyhow::Error>,
}

pub(super) fn start(mut commands: Commands, plugin: Res<CheckpointPlugin>, waker: Res<Waker>) -> Result<()> {
    commands.insert_resource(Saves {
        disk_thread: DiskThread::start(waker.clone())?,
        stored: plugin.store.steps()?,
        attempted: None,
        last_started: None,
        is_due: false,
        is_writing: false,
        prunings: 0,
        busy: None,
        failure: None,
    });
    Ok(())
}

impl Saves {
    fn prune(&mut self, plugin: &CheckpointPlugin, scores: &mut Scores, milestones: &Milestones) {
        let scores = scores.0.entry(plugin.settings.best_metric.clone()).or_default();
        let surplus = Retention { settings: &plugin.settings, scores }.surplus(&self.stored);
        for step in surplus.into_iter().filter(|step| !milestones.0.contains(step)) {
            self.stored.remove(&step);
            scores.remove(&step);
            if plugin.writers.index() == 0 {
                self.prunings += 1;
                let store = plugin.store.clone();
                self.disk_thread.disk_tasks.submit(move || TaskOutcome::Pruned(store.remove(step)));
            }
        }
    }
}

pub(super) fn collect_outcomes(
    plugin: Res<CheckpointPlugin>,
    mut saves: ResMut<Saves>,
    mut scores: ResMut<Scores>,
    mut metrics: Single<&mut Metrics>,
    milestones: Res<Milestones>,
    stop: Res<Stop>,
) {
    while let Ok(outcome) = saves.disk_thread.outcomes.try_recv() {
        match outcome {
            TaskOutcome::Saved(step, Ok(elapsed)) => {
                tracing::info!("saved {}", plugin.store.path(step).display().to_string().escape_debug());
                metrics.add("timing/checkpoint_write_s", elapsed.as_secs_f64());
                saves.is_writing = false;
                saves.stored.insert(step);
                // A failing run that is launched again and again must not push out the checkpoints from before it
                // failed.
                if !stop.is_failure() {
                    saves.prune(&plugin, &mut scores, &milestones);
                }
            }
            TaskOutcome::Saved(step, Err(error)) => {
                let error = error.context(format!("cannot save {}", plugin.store.path(step).display()));
                tracing::warn!("{}; earlier checkpoints are kept", format!("{error:#}").escape_debug());
                metrics.add("checkpoint/failures", 1.0);
                saves.is_writing = false;
                saves.failure = Some(error);
            }
            TaskOutcome::Pruned(outcome) => {
                outcome.unwrap_or_else(|error| tracing::warn!("{}", format!("{error:#}").escape_debug()));
                saves.prunings -= 1;
            }
        }
    }
}

/// A step's evaluation is known only after it was whole, but nothing has changed the state since.
pub(super) fn rank_step(
    plugin: Res<CheckpointPlugin>,
    mut saves: ResMut<Saves>,
    mut scores: ResMut<Scores>,
    milestones: Res<Milestones>,
    finished: Single<(&Step, &Metrics), Added<Finished>>,
) {
    let settings = &plugin.settings;
    let (step, metrics) = *finished;
    let Some(score) = metrics.get(&settings.best_metric).filter(|score| score.is_finite()) else { return };
    let known = scores.0.entry(settings.best_metric.clone()).or_default();
    known.insert(step.number, score);
    let candidates =
        saves.stored.iter().copied().chain(saves.attempted.filter(|_| saves.is_writing)).chain([step.number]).collect();
    if saves.attempted != Some(step.number) {
        saves.is_due = Retention { settings, scores: known }.best(&candidates).contains(&step.number);
    }
    known.retain(|number, _| {
        saves.stored.contains(number) || Some(*number) == saves.attempted || *number == step.number
    });
    if saves.stored.contains(&step.number) && settings.keep_best > 0 {
        saves.prune(&plugin, &mut scores, &milestones);
    }
}

pub(super) fn start_save(
    mut commands: Commands,
    plugin: Res<CheckpointPlugin>,
    mut saves: ResMut<Saves>,
    snapshot: Option<Res<Snapshot>>,
    halted: Option<Res<Halted>>,
    restored: Option<Res<RestorePlugin>>,
    step: Single<(Entity, &Step, Has<Whole>)>,
    resources: Query<(Entity, &Saved, &Residency)>,
    device: Single<Entity, (With<Device>, Without<Host>)>,
) -> Result<()> {
    let settings = &plugin.settings;
    let (step_entity, step, is_whole) = *step;
    let Some(snapshot) = snapshot else { return Ok(()) };
    let number = snapshot.record.step;
    // Another run may remove its checkpoint at any time, so one that starts from there saves at once.
    let has_no_origin = step.is_first && restored.is_some_and(|restored| restored.0.is_foreign);
    if !has_no_origin {
        saves.attempted.get_or_insert(number);
    }
    if snapshot.is_changed() || halted.is_some() {
        let minutes = (snapshot.clock - *saves.last_started.get_or_insert(snapshot.clock)) / 60.0;
        let is_scheduled =
            [settings.every_steps, settings.keep_every_steps].iter().any(|&every| number.is_multiple_of(every))
                || (settings.every_minutes > 0.0 && minutes >= settings.every_minutes)
                || has_no_origin;
        // Ranks learn of a failure in different ticks, so they could not agree on trying again.
        let is_last_chance =
            plugin.writers.is_alone() && saves.failure.is_some() && halted.as_ref().is_some_and(Res::is_added);
        saves.is_due = is_last_chance || ((is_scheduled || halted.is_some()) && saves.attempted != Some(number));
    }
    // A plugin can make a step the last after it is whole.
    saves.is_due |= settings.at_end && step.is_last && is_whole && saves.attempted != Some(number);
    if saves.is_due && !saves.is_writing {
        saves.attempted = Some(number);
        saves.last_started = Some(snapshot.clock);
        let mut snapshot = snapshot.clone();
        snapshot.record.omits_optimizers = !settings.save_optimizer;
        let files = Arc::new(gather_files(&resources, settings.save_optimizer)?);
        let save = StreamResources {
            plugin: plugin.clone(),
            disk_tasks: saves.disk_thread.disk_tasks.clone(),
            snapshot,
            files,
        };
        commands.spawn((Job::new("checkpoint", *device, [save.into_stage()]), PartOf(step_entity), Uninterruptible));
        saves.is_due = false;
        saves.is_writing = true;
        saves.failure = None;
    }

    if saves.is_due || saves.is_writing || saves.prunings > 0 {
        let busy = *saves
            .busy
            .get_or_insert_with(|| commands.spawn((Name::new("a checkpoint to reach the disk"), Uninterruptible)).id());
        if is_whole && (saves.is_due || step.is_last || !settings.background) {
            commands.entity(busy).insert(PartOf(step_entity));
        } else {
            commands.entity(busy).remove::<PartOf>();
        }
    } else if let Some(busy) = saves.busy.take() {
        commands.entity(busy).despawn();
    }
    // Until the run halts, a failed save is no reason to lose the run, since the next may succeed.
    saves.failure.take_if(|_| halted.is_some()).map_or(Ok(()), Err)
}

/// Fails the run if its last save failed.
/// By now the model and the logs have been written, so the failure costs nothing else.
pub(super) fn report_last_failure(mut saves: ResMut<Saves>, exits: MessageReader<AppExit>) -> Result<()> {
    saves.failure.take_if(|_| !exits.is_empty()).map_or(Ok(()), Err)
}

fn gather_files(resources: &Query<(Entity, &Saved, &Residency)>, with_optimizers: bool) -> Result<Files> {
    let mut files = Files::new();
    for (resource, saved, &residency) in resources {
        if !saved.is_copy
            && residency != Residency::Unplaced
            && (with_optimizers || !saved.file.ends_with(OPTIMIZER_FILE))
        {
            files.entry(saved.file.clone()).or_default().push((resource, saved.clone()));
        }
    }
    // By name, so that the same state gives the same file whatever the entities are.
    files.values_mut().for_each(|resources| resources.sort_by(|a, b| a.1.tensors.first().cmp(&b.1.tensors.first())));
    (!files.is_empty()).then_some(files).context("nothing is marked as saved")
}

//! Counts finished updates, and ends the batches that have none left.

use std::collections::BTreeMap;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde::{Deserialize, Serialize};
use tch::Kind;
use tidepool_api::algorithm::explained_variance;
use tidepool_api::model::Model;
use tidepool_api::train::{MISMATCH_KEY, UpdateOutcome};
use tidepool_api::world::{AdvanceSystems, Job, Metrics, Step, Stop, Trained, Waker, WeightVersion};

use super::experience::{Consumed, Updates};
use super::mini_batches::TrainingSettings;
use super::train::ModelUpdate;
use crate::checkpoint::state::SaveResource;
use crate::reporting::metric_keys::{DRIFT, LOSS};

/// Above this mismatch, the gradient is for a noticeably different policy than the one that was sampled.
const MOST_MISMATCH: f64 = 1.05;

/// Advances weight versions, logs each update, and stops a run whose updates keep failing.
#[derive(Resource, Debug, Clone)]
pub struct TallyPlugin {
    /// The run saves and fails after this many skipped updates of one model in a row.
    pub max_skipped_updates: usize,
}

/// By model, how many of its latest updates were skipped in a row.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct SkippedInARow(BTreeMap<String, usize>);

impl Plugin for TallyPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .init_resource::<SkippedInARow>()
            .save_resource::<SkippedInARow>("skipped_updates")
            .add_systems(Update, (finish_updates, finish_batches).chain().in_set(AdvanceSystems::Models))
            .add_observer(|_: On<Add<Updates>>, waker: Res<Waker>| waker.wake())
            .add_systems(Update, warn_of_mismatch.in_set(AdvanceSystems::Record));
    }
}

fn finish_updates(
    mut commands: Commands,
    updates: Query<(Entity, &ModelUpdate, &UpdateOutcome)>,
    models: Query<(&Name, &Model, &TrainingSettings)>,
    mut versions: Query<&mut WeightVersion>,
    step: Single<(&Step, &mut Metrics)>,
    settings: Res<TallyPlugin>,
    stop: Res<Stop>,
    mut skipped: ResMut<SkippedInARow>,
) {
    let (step, mut metrics) = step.into_inner();
    for (entity, update, outcome) in updates.iter().sort_by_key::<&ModelUpdate, _>(|update| update.index) {
        let Ok((name, model, training)) = models.get(update.model) else { continue };
        let prefix = if training.is_critic() { "critic" } else { "train" };
        if !training.is_critic() {
            // The loss and the clip fraction are logged even for an update that ran no completion.
            metrics.add(LOSS, 0.0);
            if metrics.get("train/clip_fraction").is_none() {
                metrics.add("train/clip_fraction", 0.0);
            }
        }
        metrics.average(format!("{prefix}/grad_norm"), outcome.grad_norm, 1.0);
        metrics.set(format!("{prefix}/lr"), update.rates.lr);
        metrics.set(format!("{prefix}/weight_decay"), update.rates.weight_decay);
        metrics.add(format!("{prefix}/skipped_updates"), f64::from(!outcome.applied));
        let is_f16 = model.network.kind == Kind::Half;
        if is_f16 {
            metrics.set(format!("{prefix}/loss_scale"), outcome.loss_scale);
        }
        let in_a_row = skipped.0.entry(name.into()).or_default();
        *in_a_row = if outcome.applied { 0 } else { *in_a_row + 1 };
        if outcome.applied {
            for changed in model.trained().entities().chain([update.model]) {
                versions.get_mut(changed).into_iter().for_each(|mut version| version.0 += 1);
            }
        } else {
            let response = if is_f16 { ", and the loss scale cut" } else { "" };
            let number = step.number;
            tracing::warn!("step {number}: the {name}'s gradient is not finite, so the update was skipped{response}");
        }
        if *in_a_row >= settings.max_skipped_updates {
            let remedy = if is_f16 { "at a lower rate or with `policy.precision: F32`" } else { "at a lower rate" };
            stop.fail(format!(
                "the {name}'s gradient was not finite in {in_a_row} updates in a row (`train.max_skipped_updates`); \
                 branch from an earlier checkpoint with `--from`, {remedy}"
            ));
        }
        commands.entity(entity).despawn();
    }
}

fn finish_batches(
    mut commands: Commands,
    batches: Query<Entity, With<Updates>>,
    updates: Query<&ModelUpdate>,
    jobs: Query<&Job>,
    mut metrics: Single<&mut Metrics>,
) {
    for batch in &batches {
        if updates.iter().all(|update| update.batch != batch) && jobs.iter().all(|job| job.subject != Some(batch)) {
            log_explained_variance(&mut metrics);
            commands.entity(batch).insert(Consumed);
        }
    }
}

pub(crate) fn log_explained_variance(metrics: &mut Metrics) {
    for prefix in ["critic/", "eval/critic/"] {
        if let Some(share) = explained_variance(metrics, prefix) {
            metrics.set(format!("{prefix}explained_var"), share);
        }
    }
}

fn warn_of_mismatch(trained: Single<(&Step, &Metrics), Added<Trained>>) {
    let (step, metrics) = *trained;
    // Stale completions are meant to differ.
    let is_on_policy = metrics.get(&format!("{DRIFT}/max")) == Some(0.0);
    if let Some(mismatch) =
        metrics.get(MISMATCH_KEY).filter(|mismatch| is_on_policy && !(..=MOST_MISMATCH).contains(mismatch))
    {
        tracing::warn!(
            "step {}: sampler and trainer disagree ({MISMATCH_KEY} is {mismatch:.3}, above {MOST_MISMATCH}); \
             bf16 or a very low temperature can cause this",
            step.number
        );
    }
}

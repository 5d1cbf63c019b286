//! Computes gradients and updates the policy.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_algorithm::Loss;
use tidepool_model::Model;
use tidepool_train::{Gradients, LossInputs, MISMATCH_KEY, Optimizer, Pass, PassSettings, UpdateOutcome};
use tidepool_world::{AdvanceSystems, Job, Metrics, PartOf, Step, Stop, Trained, WeightVersion};

use crate::Policy;
use crate::experience::{Consumed, Updates};

/// Above this mismatch, the gradient is for a noticeably different policy than the one that was sampled.
const MOST_MISMATCH: f64 = 1.05;

/// Trains the policy on each batch's [`Updates`].
#[derive(Resource, Clone)]
pub struct TrainPlugin {
    /// What is minimised.
    pub loss: Arc<Loss>,
    /// How log-probabilities are taken.
    pub pass: PassSettings,
    /// The run saves and fails after this many skipped updates in a row.
    pub max_skipped_updates: usize,
}

/// One optimizer update. It has [`Gradients`], and is the subject of a `train` job and then of an `update` job.
#[derive(Component, Debug)]
#[non_exhaustive]
pub struct PolicyUpdate {
    /// The experience batch that it trains on.
    pub batch: Entity,
    /// Its place among that batch's updates, from 0.
    pub index: usize,
    /// Whether it is that batch's last.
    pub is_last: bool,
}

impl Plugin for TrainPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, finish_updates.in_set(AdvanceSystems::Models))
            .add_systems(Update, start_updates.in_set(AdvanceSystems::Train))
            .add_systems(Update, warn_of_mismatch.in_set(AdvanceSystems::Record));
    }
}

fn start_updates(
    mut commands: Commands,
    settings: Res<TrainPlugin>,
    batches: Query<(Entity, &Updates, &PartOf), Added<Updates>>,
    policy: Single<(Entity, &Model, &Optimizer), With<Policy>>,
) {
    let (policy, model, optimizer) = *policy;
    for (batch, Updates { all, .. }, &step) in &batches {
        for (index, update) in all.iter().enumerate() {
            let (gradients, mut stages) = Gradients::spawn(&mut commands, policy, model);
            for micro_batch in &update.micro_batches {
                let inputs = LossInputs {
                    loss: settings.loss.clone(),
                    totals: update.totals,
                    old_scores: micro_batch.old_scores,
                    reference_scores: micro_batch.reference_scores,
                    metric_share: 1.0 / all.len() as f64,
                };
                Pass::spawn(&mut commands, model, &micro_batch.batch, settings.pass).train(
                    &mut commands,
                    inputs,
                    &gradients,
                    &mut stages,
                );
            }
            let update_stages = optimizer.update_stages(&mut commands, model, &gradients);
            let subject =
                commands.spawn((PolicyUpdate { batch, index, is_last: index + 1 == all.len() }, gradients, step)).id();
            commands.spawn((Job::new("train", model.device, stages).about(subject), step));
            commands.spawn((Job::new("update", model.device, update_stages).about(subject), step));
        }
    }
}

fn finish_updates(
    mut commands: Commands,
    updates: Query<(Entity, &PolicyUpdate, &UpdateOutcome, &PartOf)>,
    policy: Single<(Entity, &Model, &Optimizer), With<Policy>>,
    mut versions: Query<&mut WeightVersion>,
    mut steps: Query<(&Step, &mut Metrics)>,
    (settings, stop, mut skipped): (Res<TrainPlugin>, Res<Stop>, Local<usize>),
) {
    let (policy, model, optimizer) = *policy;
    for (entity, update, outcome, &PartOf(step)) in
        updates.iter().sort_by_key::<&PolicyUpdate, _>(|update| update.index)
    {
        let Ok((step, mut metrics)) = steps.get_mut(step) else { continue };
        // An update that ran no completion has these too.
        metrics.add("train/loss", 0.0);
        metrics.add("train/clip_fraction", 0.0);
        metrics.average("train/grad_norm", outcome.grad_norm, 1.0);
        metrics.average("train/lr", optimizer.settings.lr, 1.0);
        metrics.add("train/skipped_updates", f64::from(!outcome.applied));
        if outcome.applied {
            for changed in model.trained().entities().chain([policy]) {
                versions.get_mut(changed).into_iter().for_each(|mut version| version.0 += 1);
            }
        } else {
            tracing::warn!("step {}: the gradient is not finite, so the update was skipped", step.number);
        }
        *skipped = if outcome.applied { 0 } else { *skipped + 1 };
        if *skipped >= settings.max_skipped_updates {
            stop.fail(format!(
                "the gradient was not finite in {} updates in a row (`train.max_skipped_updates`); \
                 branch from an earlier checkpoint with `--from`, at a lower rate",
                *skipped
            ));
        }
        if update.is_last {
            commands.entity(update.batch).insert(Consumed);
        }
        commands.entity(entity).despawn();
    }
}

fn warn_of_mismatch(trained: Single<(&Step, &Metrics), Added<Trained>>) {
    let (step, metrics) = *trained;
    if let Some(mismatch) = metrics.get(MISMATCH_KEY).filter(|mismatch| !(..=MOST_MISMATCH).contains(mismatch)) {
        tracing::warn!(
            "step {}: sampler and trainer disagree ({MISMATCH_KEY} is {mismatch:.3}, above {MOST_MISMATCH}); \
             bf16 or a very low temperature can cause this",
            step.number
        );
    }
}

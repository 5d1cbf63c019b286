//! The forward passes that come before a batch's first update.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_model::Model;
use tidepool_train::{Pass, PassSettings};
use tidepool_world::{AdvanceSystems, Job, PartOf};

use crate::experience::Updates;
use crate::{Policy, Reference};

/// Fills in the scores of [`Updates`].
#[derive(Resource, Debug, Clone)]
pub struct ScorePlugin {
    /// How log-probabilities are taken.
    pub pass: PassSettings,
}

impl Plugin for ScorePlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, (score_with_reference, score_with_old_weights).chain().in_set(AdvanceSystems::Score));
    }
}

fn score_with_reference(
    mut commands: Commands,
    settings: Res<ScorePlugin>,
    mut batches: Query<(Entity, &mut Updates, &PartOf), Added<Updates>>,
    reference: Single<&Model, With<Reference>>,
) {
    for (batch, mut updates, &step) in &mut batches {
        let mut job = Job::new("reference", reference.device, []).about(batch);
        for micro_batch in updates.all.iter_mut().flat_map(|update| &mut update.micro_batches) {
            let pass = Pass::spawn(&mut commands, &reference, &micro_batch.batch, settings.pass);
            micro_batch.reference_scores = Some(pass.score(&mut job.stages));
        }
        commands.spawn((job, step));
    }
}

/// The first update needs no such pass: its own forward pass has the old weights.
fn score_with_old_weights(
    mut commands: Commands,
    settings: Res<ScorePlugin>,
    mut batches: Query<(Entity, &mut Updates, &PartOf), Added<Updates>>,
    policy: Single<&Model, With<Policy>>,
) {
    for (batch, mut updates, &step) in &mut batches {
        let mut job = Job::new("score", policy.device, []).about(batch);
        for micro_batch in updates.all.iter_mut().skip(1).flat_map(|update| &mut update.micro_batches) {
            let pass = Pass::spawn(&mut commands, &policy, &micro_batch.batch, settings.pass);
            micro_batch.old_scores = Some(pass.score(&mut job.stages));
        }
        if let Some(probe) = &updates.probe {
            Pass::spawn(&mut commands, &policy, probe, settings.pass).compare(&mut job.stages);
        }
        commands.spawn((job, step));
    }
}

//! States what a training batch will need once it has been generated. Its jobs do not exist yet, so the queue cannot.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::model::Model;
use tidepool_api::train::Optimizer;
use tidepool_api::world::{Claim, TickSystems};

use crate::pipeline::experience::{Experience, Usage};
use crate::pipeline::roles::Policy;

/// Claims the weights of the other models, which score the batch first.
#[derive(Debug, Default)]
pub struct PrepareForInferencePlugin;

impl Plugin for PrepareForInferencePlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, prepare_for_inference.run_if(training_batch_started).in_set(TickSystems::Claim));
    }
}

/// Claims the optimizer's state, which the batch's updates need last.
#[derive(Debug, Default)]
pub struct PrepareForTrainingPlugin;

impl Plugin for PrepareForTrainingPlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, prepare_for_training.run_if(training_batch_started).in_set(TickSystems::Claim));
    }
}

fn training_batch_started(batches: Query<&Experience, Added<Experience>>) -> bool {
    batches.iter().any(|experience| experience.usage == Usage::Training)
}

fn prepare_for_inference(
    mut commands: Commands,
    models: Query<&Model, Without<Policy>>,
    policy: Single<&Model, With<Policy>>,
) {
    for shard in models.iter().flat_map(|model| model.resources_apart_from(&policy)) {
        commands.entity(shard).insert(Claim::Next);
    }
}

fn prepare_for_training(mut commands: Commands, models: Query<(&Model, &Optimizer)>) {
    for shard in models.iter().flat_map(|(model, optimizer)| optimizer.own_state(model)) {
        commands.entity(shard).insert(Claim::Later);
    }
}

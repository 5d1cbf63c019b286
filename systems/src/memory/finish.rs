//! Releases claims once the jobs that they stood for exist. That moves nothing, unless the room is wanted.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::model::Model;
use tidepool_api::train::Optimizer;
use tidepool_api::world::{Claim, TickSystems};

use crate::pipeline::experience::Updates;
use crate::pipeline::roles::Policy;

/// Releases the weights of the models other than the policy.
#[derive(Debug, Default)]
pub struct FinishInferencePlugin;

impl Plugin for FinishInferencePlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, finish_inference.run_if(any_match_filter::<Added<Updates>>).in_set(TickSystems::Claim));
    }
}

/// Releases the optimizer's state.
#[derive(Debug, Default)]
pub struct FinishTrainingPlugin;

impl Plugin for FinishTrainingPlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, finish_training.run_if(any_match_filter::<Added<Updates>>).in_set(TickSystems::Claim));
    }
}

fn finish_inference(
    mut commands: Commands,
    models: Query<&Model, Without<Policy>>,
    policy: Single<&Model, With<Policy>>,
) {
    for shard in models.iter().flat_map(|model| model.resources_apart_from(&policy)) {
        commands.entity(shard).remove::<Claim>();
    }
}

fn finish_training(mut commands: Commands, models: Query<(&Model, &Optimizer)>) {
    for shard in models.iter().flat_map(|(model, optimizer)| optimizer.own_state(model)) {
        commands.entity(shard).remove::<Claim>();
    }
}

//! Moves the metrics of a round that was generated ahead to the step that trains on it.
//!
//! Such a round logs under keys that start with [`NEXT_STEP_PREFIX`]. They leave the step once it is trained, and join
//! the next step when that opens.

use bevy_app::{App, Update};
use bevy_ecs::prelude::*;
use serde::{Deserialize, Serialize};
use tidepool_api::world::{AdvanceSystems, Metrics, Step, Trained};

use super::experience::NEXT_STEP_PREFIX;
use crate::checkpoint::state::SaveResource;

/// The metrics that wait for the next step. A checkpoint holds them, as it holds their groups.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct NextStepMetrics(Metrics);

pub(crate) fn carry_metrics_over(app: &mut App) {
    app.save_resource::<NextStepMetrics>("next_step_metrics")
        .add_systems(Update, (take_from_trained_step, give_to_opened_step).chain().in_set(AdvanceSystems::Retire));
}

fn take_from_trained_step(mut commands: Commands, mut metrics: Single<&mut Metrics, Added<Trained>>) {
    let taken = metrics.take_prefixed(NEXT_STEP_PREFIX);
    if taken.iter().next().is_some() {
        commands.insert_resource(NextStepMetrics(taken));
    }
}

fn give_to_opened_step(
    mut commands: Commands,
    mut metrics: Single<&mut Metrics, Added<Step>>,
    waiting: Option<Res<NextStepMetrics>>,
) {
    if let Some(waiting) = waiting {
        metrics.merge(waiting.0.clone());
        commands.remove_resource::<NextStepMetrics>();
    }
}

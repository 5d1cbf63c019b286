//! Moves the metrics of a round that was generated ahead to the step that trains on it.
//!
//! Such a round logs under keys that start with [`PREFIX`]. They leave the step once it is trained, and join the next
//! step when that opens.

use bevy_app::{App, Update};
use bevy_ecs::prelude::*;
use serde::{Deserialize, Serialize};
use tidepool_world::{AdvanceSystems, Metrics, Step, Trained};

use super::experience::Experience;
use crate::checkpoint::state::SaveResource;

const PREFIX: &str = "next_step/";

/// The metrics that wait for the next step. A checkpoint holds them, as it holds their groups.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct NextStepMetrics(Metrics);

impl Experience {
    /// The key that logs this round's `metric` under the step that trains on it.
    pub(crate) fn metric_key(&self, metric: &str) -> String {
        if self.is_ahead { format!("{PREFIX}{metric}") } else { metric.into() }
    }
}

pub(crate) fn carry_metrics_over(app: &mut App) {
    app.save_resource::<NextStepMetrics>("next_step_metrics")
        .add_systems(Update, (take_from_trained_step, give_to_opened_step).chain().in_set(AdvanceSystems::Retire));
}

fn take_from_trained_step(mut commands: Commands, mut metrics: Single<&mut Metrics, Added<Trained>>) {
    let taken = metrics.take_prefixed(PREFIX);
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

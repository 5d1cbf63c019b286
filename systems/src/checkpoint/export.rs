//! Writes the final policy.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::model::{Export, Model, idle};
use tidepool_api::train::Optimizer;
use tidepool_api::world::{Access, AdvanceSystems, Cadence, Failure, Job, Metrics, PartOf, Step, WeightVersion, Whole};

use crate::pipeline::roles::Policy;
use crate::reporting::metric_keys::SKIPPED_UPDATES;

/// Exports the master weights after the last update. That comes before the last evaluation, which could still fail.
#[derive(Resource, Debug, Clone)]
pub struct ExportPlugin {
    /// Where the weights go, and the files that go with them.
    pub export: Arc<Export>,
}

#[derive(Component)]
struct Exported;

impl Plugin for ExportPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, export_policy.in_set(AdvanceSystems::Record));
    }
}

fn export_policy(
    mut commands: Commands,
    settings: Res<ExportPlugin>,
    whole: Single<(Entity, &Step, &Metrics), (With<Whole>, Without<Exported>)>,
    policy: Single<(&Model, &Optimizer, &WeightVersion), With<Policy>>,
    mut failure: ResMut<Failure>,
) {
    let (step, Step { is_last: true, .. }, metrics) = *whole else { return };
    let (model, optimizer, version) = *policy;
    if version.0 == 0 && metrics.get(SKIPPED_UPDATES) > Some(0.0) {
        return failure
            .record(anyhow::anyhow!("no update had a finite gradient, so there is no trained model to write"));
    }
    commands.entity(step).insert(Exported);
    let stages = optimizer.with_whole(&mut commands, model, |whole| match model.mesh.rank {
        0 => settings.export.stages(model.network.whole(), whole),
        _ => whole.entities().map(|shard| idle().needs(Access::Read, [shard])).collect(),
    });
    commands.spawn((Job::new("export", model.device, stages).cadence(Cadence::Once), PartOf(step)));
}

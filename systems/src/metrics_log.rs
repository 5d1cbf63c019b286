//! Writes `metrics.jsonl`.

use std::path::PathBuf;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde_json::{Map, Value};
use tidepool_device::RegisterKernel;
use tidepool_world::{AdvanceSystems, Finished, Host, Job, Metrics, PartOf, Stage, Step};

use crate::json_lines;

/// Appends one flat object for each step. A value that is not finite is written as null.
#[derive(Debug, Clone)]
pub struct MetricsLogPlugin {
    /// The file.
    pub path: PathBuf,
}

struct WriteMetrics(Map<String, Value>);

impl Plugin for MetricsLogPlugin {
    fn build(&self, app: &mut App) {
        let path = self.path.clone();
        app.register_kernel(move |WriteMetrics(line), _| json_lines::append(&path, [line]))
            .add_systems(Update, log_metrics.in_set(AdvanceSystems::Record));
    }
}

fn log_metrics(
    mut commands: Commands,
    finished: Single<(Entity, &Step, &Metrics), Added<Finished>>,
    host: Single<Entity, With<Host>>,
) {
    let (entity, step, metrics) = *finished;
    let mut line: Map<_, _> = metrics.iter().map(|(key, value)| (key.into(), value.into())).collect();
    line.sort_keys();
    line.shift_insert(0, "step".into(), step.number.into());
    commands.spawn((Job::new("log", *host, [Stage::new(WriteMetrics(line))]), PartOf(entity)));
}

//! Writes `metrics.jsonl`. It is the run's record, which resuming depends on, so a step does wait for this sink.

use std::path::PathBuf;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, Commands, Entity, IntoScheduleConfigs, Single, With};
use serde_json::Map;
use tidepool_device::RegisterKernel;
use tidepool_world::{AdvanceSystems, Finished, Host, Job, Metrics, PartOf, Stage, Step};

use super::{MetricSink, StepRecord};

/// Appends one flat object for each step. A value that is not finite is written as null.
#[derive(Debug, Clone)]
pub struct MetricsLogPlugin {
    /// The file.
    pub path: PathBuf,
}

impl MetricSink for MetricsLogPlugin {
    fn record(&mut self, record: &StepRecord) -> Result<()> {
        let mut line: Map<_, _> = record.metrics.iter().map(|(key, value)| (key.into(), value.into())).collect();
        line.sort_keys();
        line.shift_insert(0, "step".into(), record.step.into());
        crate::json_lines::append(&self.path, [line])
    }
}

impl Plugin for MetricsLogPlugin {
    fn build(&self, app: &mut App) {
        let sink = self.clone();
        app.register_kernel(move |record: &StepRecord, _| sink.clone().record(record))
            .add_systems(Update, log_metrics.in_set(AdvanceSystems::Record));
    }
}

fn log_metrics(
    mut commands: Commands,
    finished: Single<(Entity, &Step, &Metrics), Added<Finished>>,
    host: Single<Entity, With<Host>>,
) {
    let (entity, step, metrics) = *finished;
    commands.spawn((
        Job::new("log", *host, [Stage::new(StepRecord::of(step, metrics, StepRecord::default()))]),
        PartOf(entity),
    ));
}

//! Writes `metrics.jsonl`. It is the run's record, which resuming depends on, so a step does wait for this sink.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, Commands, Entity, IntoScheduleConfigs, Single, With};
use serde_json::{Map, Value};
use tidepool_api::device::RegisterKernel;
use tidepool_api::world::{AdvanceSystems, Finished, Host, Job, Metrics, PartOf, Stage, Step, Stop};

use super::sink::StepRecord;

/// Appends one flat object for each step. A value that is not finite is written as null.
#[derive(Debug, Clone)]
pub struct MetricsLogPlugin {
    /// The path of the log.
    pub path: PathBuf,
}

impl Plugin for MetricsLogPlugin {
    fn build(&self, app: &mut App) {
        let path = self.path.clone();
        let stop = app.world().resource::<Stop>().clone();
        app.register_kernel(move |record: &StepRecord, _| {
            crate::reporting::json_lines::append(&path, [line_of(record)], &stop)
        })
        .add_systems(Update, log_metrics.in_set(AdvanceSystems::Record));
    }
}

fn line_of(record: &StepRecord) -> Map<String, Value> {
    let mut line: Map<_, _> = record.metrics.iter().map(|(key, value)| (key.into(), value.into())).collect();
    line.sort_keys();
    line.shift_insert(0, "step".into(), record.step.into());
    line
}

/// The number and the metrics of each of `steps` that the log at `path` has.
pub(super) fn logged_steps(path: &Path, steps: Range<u64>) -> impl Iterator<Item = (u64, Map<String, Value>)> {
    let file = (!steps.is_empty()).then(|| File::open(path).ok()).flatten();
    let lines = file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    lines.filter_map(move |line| {
        let mut metrics: Map<String, Value> = serde_json::from_str(&line).ok()?;
        let step = metrics.shift_remove("step")?.as_u64()?;
        steps.contains(&step).then_some((step, metrics))
    })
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

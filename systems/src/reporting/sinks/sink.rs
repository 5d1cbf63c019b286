//! Hands each finished step to the sinks, on their own threads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{
    Added, Commands, Component, Entity, IntoScheduleConfigs, Query, Res, ResMut, Resource, Single,
};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use serde::Serialize;
use tidepool_api::user_code::quietly;
use tidepool_api::world::{AdvanceSystems, Finished, Metrics, PartOf, Step};

use crate::pipeline::experience::{Experience, Prompts, Rewarded, Usage};

/// How many steps a sink may fall behind before it misses some.
const BACKLOG: usize = 4096;
/// How long the end of a run waits for its sinks.
const CLOSING_PATIENCE: Duration = Duration::from_secs(60);

/// Something that takes each step's metrics.
pub trait MetricSink: Send + 'static {
    /// Takes one step. A resumed run starts with its checkpoint's step again.
    /// An error is reported, and the run goes on.
    fn record(&mut self, record: &StepRecord) -> Result<()>;

    /// Is called last, when the app is dropped.
    fn close(&mut self) -> Result<()> {
        Ok(())
    }
}

/// One finished step.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct StepRecord {
    /// The step's number.
    pub step: u64,
    /// Whether the process started with it.
    pub is_first: bool,
    /// Whether the run ends with it.
    pub is_last: bool,
    /// The step's final metrics.
    pub metrics: Metrics,
    /// The first completion of each of its first training groups.
    pub samples: Vec<ShownCompletion>,
    /// The first completion of the step's evaluation.
    pub held_out_sample: Option<ShownCompletion>,
}

/// A completion, for a person to read.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ShownCompletion {
    /// The prompt's last message.
    pub prompt: String,
    /// The text that was scored.
    pub completion: String,
    /// The completion's total reward.
    pub reward: Option<f64>,
}

/// Adds sinks to an app.
pub trait AddSink {
    /// Has `sink` take every step, on a thread of its own. Warnings call it `name`.
    fn add_sink(&mut self, name: &str, sink: impl MetricSink) -> &mut Self;
}

struct SinkQueue {
    name: String,
    records: Sender<Arc<StepRecord>>,
    /// Disconnects when the thread ends.
    alive: Receiver<()>,
    missed: usize,
}

#[derive(Resource, Default)]
struct SinkQueues(Vec<SinkQueue>);

impl AddSink for App {
    fn add_sink(&mut self, name: &str, sink: impl MetricSink) -> &mut Self {
        let (records, queue) = crossbeam_channel::bounded(BACKLOG);
        let (guard, alive) = crossbeam_channel::bounded(0);
        let label = name.to_owned();
        let serve = move || {
            feed(&label, sink, &queue);
            drop::<Sender<()>>(guard);
        };
        match std::thread::Builder::new().name("sink".into()).spawn(serve) {
            Ok(_) => self.world_mut().get_resource_or_init::<SinkQueues>().0.push(SinkQueue {
                name: name.into(),
                records,
                alive,
                missed: 0,
            }),
            Err(error) => tracing::warn!("{name} gets no metrics, because its thread cannot start: {error}"),
        }
        self
    }
}

fn feed(name: &str, mut sink: impl MetricSink, queue: &Receiver<Arc<StepRecord>>) {
    let mut failures = 0_usize;
    for record in queue.iter().map(Some).chain([None]) {
        let outcome = quietly(|| match record {
            Some(record) => sink.record(&record),
            None => sink.close(),
        });
        if let Err(error) = outcome.unwrap_or_else(|panic| Err(anyhow!("{} (at {})", panic.message, panic.location))) {
            failures += 1;
            if failures.is_power_of_two() {
                tracing::warn!(
                    "{name} has failed {failures} time(s), and the run goes on: {}",
                    format!("{error:#}").replace(char::is_control, " ")
                );
            }
        }
    }
}

impl Drop for SinkQueues {
    fn drop(&mut self) {
        let deadline = Instant::now() + CLOSING_PATIENCE;
        for (name, alive) in Vec::from_iter(self.0.drain(..).map(|queue| (queue.name, queue.alive))) {
            if alive.recv_deadline(deadline) == Err(RecvTimeoutError::Timeout) {
                tracing::warn!(
                    "{name} has not taken the last metrics after {CLOSING_PATIENCE:?}; `metrics.jsonl` has them all"
                );
            }
        }
    }
}

/// Hands each finished step to the sinks.
#[derive(Resource, Debug, Clone)]
pub struct SinksPlugin {
    /// How many training completions go with each step.
    pub samples: usize,
}

/// What a step has to show so far.
#[derive(Component, Default, Clone)]
struct Shown(StepRecord);

/// The completions of the first round that was generated ahead, which the next step shows.
#[derive(Resource, Default)]
struct NextStepSamples(Vec<ShownCompletion>);

impl Plugin for SinksPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).init_resource::<SinkQueues>().init_resource::<NextStepSamples>().add_systems(
            Update,
            (show_early_samples, keep_samples, publish_step).chain().in_set(AdvanceSystems::Record),
        );
    }
}

fn show_early_samples(mut commands: Commands, step: Single<Entity, Added<Step>>, mut early: ResMut<NextStepSamples>) {
    let samples = std::mem::take(&mut early.0);
    commands.entity(*step).insert(Shown(StepRecord { samples, ..StepRecord::default() }));
}

fn keep_samples(
    mut commands: Commands,
    mut early: ResMut<NextStepSamples>,
    settings: Res<SinksPlugin>,
    rounds: Query<(&Experience, &Prompts, &Rewarded, &PartOf), Added<Rewarded>>,
) {
    for (&Experience { usage, first_group, is_ahead, .. }, Prompts(prompts), Rewarded(groups), &PartOf(step)) in &rounds
    {
        let count = if usage == Usage::Evaluation { 1 } else { settings.samples };
        let shown = prompts.iter().zip(groups.iter()).take(count).filter_map(|(prompt, group)| {
            let first = group.first()?;
            let prompt = prompt.example.prompt.text();
            Some(ShownCompletion { prompt, completion: first.text.clone(), reward: first.score.total })
        });
        let mut shown = Vec::from_iter(shown);
        if is_ahead {
            if usage == Usage::Training && early.0.is_empty() {
                early.0 = shown;
            }
            continue;
        }
        commands.entity(step).entry::<Shown>().or_default().and_modify(move |mut record| match usage {
            Usage::Training if first_group == 0 => record.0.samples = shown,
            Usage::Evaluation => record.0.held_out_sample = shown.pop(),
            _ => {}
        });
    }
}

fn publish_step(finished: Single<(&Step, &Metrics, Option<&Shown>), Added<Finished>>, mut queues: ResMut<SinkQueues>) {
    let (step, metrics, shown) = *finished;
    let record = Arc::new(StepRecord::of(step, metrics, shown.cloned().unwrap_or_default().0));
    for queue in &mut queues.0 {
        if queue.records.try_send(record.clone()).is_err() {
            queue.missed += 1;
            if queue.missed.is_power_of_two() {
                tracing::warn!("{} cannot keep up, and has missed {} step(s)", queue.name, queue.missed);
            }
        }
    }
}

impl StepRecord {
    pub(super) fn of(step: &Step, metrics: &Metrics, samples: Self) -> Self {
        Self { step: step.number, is_first: step.is_first, is_last: step.is_last, metrics: metrics.clone(), ..samples }
    }
}

//! What a person sees: progress on standard error, and the result on standard output.

use std::collections::VecDeque;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tidepool_api::world::{Job, TickSystems, record_failure};

use super::sink::{AddSink, MetricSink, StepRecord};
use super::step_line;
use crate::reporting::metric_keys::STEP_SECONDS;
use crate::reporting::setup_timing::SetupTiming;

/// How many of the latest steps the estimate of the time left is taken from.
const TIMED_STEPS: usize = 20;
const MOST_QUOTED_CHARACTERS: usize = 160;

/// Prints a line for each step under a progress bar, and the first and last evaluations at the end.
#[derive(Resource, Debug, Clone)]
pub struct ConsolePlugin {
    /// The progress bar. Whatever else writes to standard error should do so inside its `suspend`.
    pub bar: ProgressBar,
    /// The number of the last step.
    pub last_step: u64,
}

struct Console {
    plugin: ConsolePlugin,
    first_evaluation: Option<String>,
    /// When each of the latest steps ended.
    step_ends: VecDeque<Instant>,
}

impl Plugin for ConsolePlugin {
    fn build(&self, app: &mut App) {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {elapsed}  {wide_msg}");
        self.bar.set_style(style.expect("the template is valid"));
        self.bar.set_length(self.last_step);
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
        self.bar.enable_steady_tick(Duration::from_secs(1));
        app.insert_resource(self.clone())
            .add_sink(
                "the console",
                Console { plugin: self.clone(), first_evaluation: None, step_ends: VecDeque::new() },
            )
            .add_systems(Update, (print_setup.pipe(record_failure), show_phase).in_set(TickSystems::Report));
    }
}

impl ConsolePlugin {
    fn say(&self, text: &str) {
        // A closed pipe must not stop a run.
        let write = || drop(writeln!(std::io::stderr(), "{text}"));
        // A full pipe must not stop a run either, and `suspend` holds a lock that the tick takes.
        if self.bar.is_hidden() { write() } else { self.bar.suspend(write) }
    }
}

fn print_setup(console: Res<ConsolePlugin>, timings: Query<&SetupTiming, Added<SetupTiming>>) -> Result<()> {
    for timing in &timings {
        console.say(&timing.summary()?);
    }
    Ok(())
}

impl Console {
    /// Notes that `step` has ended. The pace is by the clock, so that it counts evaluations and checkpoints too.
    fn estimate_time_left(&mut self, step: u64) -> Duration {
        if self.step_ends.len() > TIMED_STEPS {
            self.step_ends.pop_front();
        }
        self.step_ends.push_back(Instant::now());
        let timed_steps = (self.step_ends.len() - 1).max(1);
        let pace = self.step_ends[0].elapsed().as_secs_f64() / timed_steps as f64;
        Duration::try_from_secs_f64(pace * self.plugin.last_step.saturating_sub(step) as f64).unwrap_or(Duration::MAX)
    }
}

impl MetricSink for Console {
    fn record(&mut self, record: &StepRecord) -> Result<()> {
        let StepRecord { step, metrics, .. } = record;
        let time_left = self.estimate_time_left(*step);
        let console = &self.plugin;
        if let Some(seconds) = metrics.get(STEP_SECONDS).filter(|_| !record.is_first) {
            let elapsed = Duration::try_from_secs_f64(seconds).unwrap_or_default();
            console.say(&step_line::format(*step, console.last_step, metrics, elapsed, time_left));
        }
        console.bar.set_position(*step);

        let scores = metrics.iter().filter_map(|(key, value)| {
            Some(format!("  {} {value:.3}", key.strip_prefix("eval/").filter(|name| !name.contains('/'))?))
        });
        let sample = record
            .held_out_sample
            .as_ref()
            .map(|shown| format!("\n  {} -> {}", quote(&shown.prompt), quote(&shown.completion)));
        let evaluation = Some(scores.collect::<String>()).filter(|scores| !scores.is_empty());
        let evaluation =
            evaluation.map(|scores| format!("held out, step {step}:{scores}{}", sample.unwrap_or_default()));
        if record.is_last {
            console.bar.finish_and_clear();
            for result in [self.first_evaluation.take(), evaluation].into_iter().flatten() {
                let _ = writeln!(std::io::stdout(), "{result}");
            }
        } else if let Some(evaluation) = evaluation {
            console.say(&evaluation);
            self.first_evaluation.get_or_insert(evaluation);
        }
        Ok(())
    }
}

fn show_phase(console: Res<ConsolePlugin>, jobs: Query<&Job>) {
    if let Some(job) = jobs.iter().min_by_key(|job| job.ticket()).filter(|job| console.bar.message() != job.phase) {
        console.bar.set_message(job.phase);
    }
}

/// Escaped, so that a model's output cannot drive the terminal.
fn quote(text: &str) -> String {
    match text.char_indices().nth(MOST_QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

//! What a person sees: progress on standard error, and the result on standard output.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tidepool_train::MISMATCH_KEY;
use tidepool_world::{Job, TickSystems, record_failure};

use super::{AddSink, MetricSink, StepRecord};
use crate::setup_timing::SetupTiming;

/// The metric, label and decimals of each column of a step's line.
const COLUMNS: [(&str, &str, usize); 9] = [
    ("train/reward", "reward", 3),
    ("train/loss", "loss", 4),
    ("train/grad_norm", "grad norm", 2),
    ("train/kl", "kl", 4),
    ("actor/accuracy_mean", "accuracy", 2),
    ("critic/explained_var", "explained", 2),
    ("train/entropy", "entropy", 2),
    ("train/mean_gen_tokens_per_sample", "tokens", 1),
    (MISMATCH_KEY, "mismatch", 3),
];
const MOST_QUOTED_CHARACTERS: usize = 160;

/// Prints a line for each step under a progress bar, and the first and last evaluations at the end.
#[derive(Resource, Debug, Clone)]
pub struct ConsolePlugin {
    /// The bar. Whatever else writes to standard error should do so inside its `suspend`.
    pub bar: ProgressBar,
    /// The number of the last step.
    pub last_step: u64,
}

struct Console {
    plugin: ConsolePlugin,
    first_evaluation: Option<String>,
}

impl Plugin for ConsolePlugin {
    fn build(&self, app: &mut App) {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {elapsed}  {wide_msg}");
        self.bar.set_style(style.expect("the template is valid"));
        self.bar.set_length(self.last_step);
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
        self.bar.enable_steady_tick(Duration::from_secs(1));
        app.insert_resource(self.clone())
            .add_sink("the console", Console { plugin: self.clone(), first_evaluation: None })
            .add_systems(Update, (print_setup.pipe(record_failure), show_phase).in_set(TickSystems::Report));
    }
}

impl ConsolePlugin {
    fn say(&self, text: &str) {
        // A closed pipe must not stop a run.
        let write = || drop(writeln!(std::io::stderr(), "{text}"));
        // A full one must not either, and `suspend` holds a lock that the tick takes.
        if self.bar.is_hidden() { write() } else { self.bar.suspend(write) }
    }
}

fn print_setup(console: Res<ConsolePlugin>, timings: Query<&SetupTiming, Added<SetupTiming>>) -> Result<()> {
    for timing in &timings {
        console.say(&timing.summary()?);
    }
    Ok(())
}

impl MetricSink for Console {
    fn record(&mut self, record: &StepRecord) -> Result<()> {
        let (console, StepRecord { step, metrics, .. }) = (&self.plugin, record);
        if let Some(seconds) = metrics.get("timing/step_s").filter(|_| !record.is_first) {
            let column = |&(key, label, decimals): &(_, _, usize)| {
                Some(format!("  {label} {:>1$.decimals$}", metrics.get(key)?, decimals + 3))
            };
            let (columns, last) =
                (COLUMNS.iter().filter_map(column).collect::<String>(), console.last_step.to_string());
            console.say(&format!("step {step:>0$}/{last}{columns}  {seconds:.1} s", last.len()));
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

//! What a person sees: progress on standard error, and the result on standard output.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tidepool_train::MISMATCH_KEY;
use tidepool_world::{AdvanceSystems, Finished, Job, Metrics, Step, TickSystems, record_failure};

use crate::experience::{Experience, Prompts, Rewarded, Usage};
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

#[derive(Resource, Default)]
struct Evaluations {
    /// The first held-out prompt and its answer, in the latest evaluation.
    sample: String,
    first: Option<String>,
}

impl Plugin for ConsolePlugin {
    fn build(&self, app: &mut App) {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {elapsed}  {wide_msg}");
        self.bar.set_style(style.expect("the template is valid"));
        self.bar.set_length(self.last_step);
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
        self.bar.enable_steady_tick(Duration::from_secs(1));
        let reports = (print_setup.pipe(record_failure), print_step, show_phase);
        app.insert_resource(self.clone())
            .init_resource::<Evaluations>()
            .add_systems(Update, keep_sample.in_set(AdvanceSystems::Record))
            .add_systems(Update, reports.chain().in_set(TickSystems::Report));
    }
}

impl ConsolePlugin {
    fn say(&self, text: &str) {
        // A closed pipe must not stop a run.
        let _ = self.bar.suspend(|| writeln!(std::io::stderr(), "{text}"));
    }
}

fn keep_sample(
    batches: Query<(&Experience, &Prompts, &Rewarded), Added<Rewarded>>,
    mut evaluations: ResMut<Evaluations>,
) {
    for (experience, Prompts(prompts), Rewarded(groups)) in &batches {
        if experience.usage == Usage::Evaluation {
            evaluations.sample =
                format!("\n  {} -> {}", quote(prompts[0].example.prompt.text()), quote(&groups[0][0].text));
        }
    }
}

fn print_setup(console: Res<ConsolePlugin>, timings: Query<&SetupTiming, Added<SetupTiming>>) -> Result<()> {
    for timing in &timings {
        console.say(&timing.summary()?);
    }
    Ok(())
}

fn print_step(
    console: Res<ConsolePlugin>,
    finished: Single<(&Step, &Metrics), Added<Finished>>,
    mut evaluations: ResMut<Evaluations>,
) {
    let (step, metrics) = *finished;
    if let Some(seconds) = metrics.get("timing/step_s").filter(|_| !step.is_first) {
        let column = |&(key, label, decimals): &(_, _, usize)| {
            Some(format!("  {label} {:>1$.decimals$}", metrics.get(key)?, decimals + 3))
        };
        let (columns, last) = (COLUMNS.iter().filter_map(column).collect::<String>(), console.last_step.to_string());
        console.say(&format!("step {:>1$}/{last}{columns}  {seconds:.1} s", step.number, last.len()));
    }
    console.bar.set_position(step.number);

    let scores = metrics.iter().filter_map(|(key, value)| {
        Some(format!("  {} {value:.3}", key.strip_prefix("eval/").filter(|name| !name.contains('/'))?))
    });
    let evaluation = Some(scores.collect::<String>()).filter(|scores| !scores.is_empty());
    let evaluation = evaluation.map(|scores| format!("held out, step {}:{scores}{}", step.number, evaluations.sample));
    if step.is_last {
        console.bar.finish_and_clear();
        for result in [evaluations.first.take(), evaluation].into_iter().flatten() {
            let _ = writeln!(std::io::stdout(), "{result}");
        }
    } else if let Some(evaluation) = evaluation {
        console.say(&evaluation);
        evaluations.first.get_or_insert(evaluation);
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

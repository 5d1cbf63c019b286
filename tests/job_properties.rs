//! What a job or a stage means is typed data, which a plugin gives as the built-in ones do.
//! A phase's name decides nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tidepool::Plan;
use tidepool::algorithm::NoArgs;
use tidepool::prelude::*;
use tidepool::tch::{Kind, Tensor};

use crate::support::Trial;

/// Runs a trial whose first `train` job is `changed`, and runs out of memory.
fn run_out_of_memory(change: fn(&mut Job, &Model)) -> tidepool::anyhow::Result<()> {
    struct Hog;
    let has_failed = AtomicBool::new(false);
    let sabotage = move |mut jobs: Query<&mut Job, Added<Job>>, policy: Single<&Model, With<Policy>>| {
        for mut job in &mut jobs {
            if job.phase == "train" && !has_failed.swap(true, Ordering::SeqCst) {
                job.stages.push(Stage::new(Hog));
                change(&mut job, &policy);
            }
        }
    };
    let outcome = Trial::new("llama").set("steps=1").try_run_with(|app| {
        app.add_systems(Update, sabotage.in_set(AdvanceSystems::Record)).register_kernel(|Hog, context| {
            let _ = Tensor::empty(1_i64 << 55, (Kind::Float, context.device()));
            Ok(())
        });
    });
    outcome.map(drop)
}

#[test]
fn a_job_is_redone_whatever_its_name_unless_it_forbids_that_or_changes_saved_state() {
    run_out_of_memory(|job, _| job.phase = "my_update").unwrap();
    let forbid = |job: &mut Job, _: &Model| job.redo = Redo::Never;
    let write_weights = |job: &mut Job, policy: &Model| {
        let hog = job.stages.pop().unwrap();
        job.stages.push(hog.needs(Access::Write, [policy.weights.get(Shard::Head)]));
    };
    for change in [forbid, write_weights] {
        assert!(format!("{:#}", run_out_of_memory(change).unwrap_err()).contains("out of memory"));
    }
}

#[derive(Component)]
struct Answer(f64);

struct Ask;

/// Makes each step wait for a kernel's output, and logs it.
#[derive(Clone)]
struct AskPlugin {
    saw_simulated_answer: Arc<AtomicBool>,
}

impl Plugin for AskPlugin {
    fn build(&self, app: &mut App) {
        let ask =
            |mut commands: Commands, step: Single<Entity, Added<Trained>>, policy: Single<&Model, With<Policy>>| {
                let subject = commands.spawn(PartOf(*step)).id();
                let stage = Stage::new(Ask).simulated_output(|| Answer(0.0));
                commands.spawn((Job::new("ask", policy.device, [stage]).about(subject), PartOf(*step)));
            };
        let saw_simulated_answer = self.saw_simulated_answer.clone();
        let log =
            move |mut commands: Commands, answer: Single<(Entity, &Answer)>, mut metrics: Single<&mut Metrics>| {
                let (subject, &Answer(value)) = *answer;
                saw_simulated_answer.fetch_or(value == 0.0, Ordering::SeqCst);
                metrics.set("answer", value);
                commands.entity(subject).despawn();
            };
        app.add_systems(Update, (ask, log).in_set(AdvanceSystems::Record)).register_kernel(|Ask, context| {
            context.output(Answer(42.0));
            Ok(())
        });
    }
}

#[test]
fn a_plan_gets_a_stages_simulated_output_and_a_run_gets_its_kernels() {
    let plugin = AskPlugin { saw_simulated_answer: Arc::default() };
    let saw_simulated_answer = plugin.saw_simulated_answer.clone();
    let mut library = Library::default();
    library.register_plugin("ask", move |NoArgs| Ok(plugin.clone()));
    let trial = Trial::new("llama").set_all(&["steps=1", "plugins.ask=()"]);
    Plan::with_library(&trial.config(), None, &library).unwrap();
    assert!(saw_simulated_answer.load(Ordering::SeqCst));

    trial.run_with_library(|own| *own = library, |_| {}).unwrap();
    assert_eq!(trial.outcome().metric(1, "answer"), 42.0);
}

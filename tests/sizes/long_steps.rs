//! A step of many micro-batches, whose stages are made as the device gets to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tidepool::prelude::*;
use tidepool_world::{JobProgress, StageEnded};

use crate::support::*;

/// Two windows, and the first stages of the jobs behind them.
const MOST_STAGES: usize = 2 * 2048 + 1024;

fn many_completions() -> Trial {
    Trial::new("llama").set_all(&[
        "steps=1",
        "data.chat=false",
        "rollout=(prompts_per_step: 64, completions_per_prompt: 16, max_new_tokens: 2)",
        KL_LOSS,
    ])
}

#[test]
fn a_long_step_holds_few_stages_at_once_and_gives_the_same_gradient() {
    let trial = many_completions().set("train.micro_batch_rows=1");
    let [most_held, most_resources, num_run] = [(); 3].map(|()| Arc::new(AtomicUsize::new(0)));
    let mut app = trial.app(|plugins| plugins.disable::<tidepool::plugins::InspectionPlugin>());
    let held = most_held.clone();
    let resources = most_resources.clone();
    let run = num_run.clone();
    let watch = move |jobs: Query<&Job>, footprints: Query<&Footprint>| {
        // The test's own job, which records scores, is made whole.
        let built_in = jobs.iter().filter(|job| job.phase != "record");
        held.fetch_max(built_in.map(|job| job.stages.len()).sum(), Ordering::Relaxed);
        if jobs.iter().all(|job| job.phase != "record") {
            resources.fetch_max(footprints.iter().len(), Ordering::Relaxed);
        }
    };
    app.add_systems(Update, watch.in_set(TickSystems::Report)).add_observer(move |ended: On<StageEnded>| {
        run.fetch_add(usize::from(ended.phase != "record"), Ordering::Relaxed);
    });
    let (in_many_passes, _) = trial.record_in(app);

    assert!(num_run.load(Ordering::Relaxed) > 2 * MOST_STAGES, "{num_run:?}");
    assert!(most_held.load(Ordering::Relaxed) < MOST_STAGES, "{most_held:?}");
    assert!(most_resources.load(Ordering::Relaxed) < MOST_STAGES, "{most_resources:?}");
    let (in_few_passes, _) = many_completions().record();
    assert!(relative_error(&in_many_passes.gradients[0], &in_few_passes.gradients[0]) < 1e-4);
}

#[test]
fn the_end_of_a_window_evicts_nothing_that_the_next_pass_needs() {
    // Under this budget, weights and gradients stay while the passes run, and the optimizer's state leaves once.
    let moved_bytes = |prompts: usize| {
        let trial = Trial::mid_sized().set_all(&[
            "data.chat=false",
            "rollout=(completions_per_prompt: 8, max_new_tokens: 2, decode_slots: 8, kv_cache_tokens: 256)",
            "train=(micro_batch_tokens: 32, micro_batch_rows: 1, vocabulary_slice: 64, recompute: false)",
            "algorithm.entropy_loss.args.entropy_coef=0.01",
            "devices=(kind: Cpu, threads: 1, memory: \"28MiB\", host_memory: \"1GiB\")",
        ]);
        trial.set(format!("rollout.prompts_per_step={prompts}")).run().metric(2, "memory/moved_bytes")
    };
    // A pass has 21 stages, so the first step is made whole and the second takes several windows.
    let short = moved_bytes(1);
    let long = moved_bytes(28);
    assert!(short > 0.0 && long < 1.1 * short, "{short} and {long}");
}

/// Runs out of memory the first time.
struct FailsOnce(AtomicBool);

/// The weights after a long step, in whose second window a stage with `retry` fails once.
fn weights_after_a_late_failure(retry: Option<Retry>) -> Tensors {
    let mut is_inserted = false;
    let insert = move |mut jobs: Query<(&mut Job, &JobProgress)>| {
        let Some(retry) = retry else { return };
        for (mut job, progress) in
            jobs.iter_mut().filter(|(job, progress)| job.phase == "train" && progress.dropped > 0)
        {
            if !std::mem::replace(&mut is_inserted, true) {
                job.stages.insert(progress.placements.len(), Stage::new(FailsOnce(AtomicBool::new(true))).retry(retry));
            }
        }
    };
    let trial = many_completions().set_all(&["train.micro_batch_rows=1", "rollout.prompts_per_step=32"]);
    let outcome = trial.run_with(|app| {
        app.add_systems(Update, insert.in_set(TickSystems::Claim)).register_kernel(|FailsOnce(is_first), context| {
            if is_first.swap(false, Ordering::Relaxed) {
                let _ = tch::Tensor::empty(1_i64 << 55, (tch::Kind::Float, context.device()));
            }
            Ok(())
        });
    });
    assert_eq!(outcome.metrics[1]["memory/retries"].as_f64(), retry.map(|_| 1.0));
    outcome.weights()
}

#[test]
fn an_allocation_that_fails_after_stages_were_dropped_is_recovered_from() {
    let unbroken = weights_after_a_late_failure(None);
    // The stage is repeated in the first case, and the batch is made again in the second.
    for retry in [Retry::Always, Retry::Never] {
        assert_eq!(relative_error(&weights_after_a_late_failure(Some(retry)), &unbroken), 0.0, "{retry:?}");
    }
}

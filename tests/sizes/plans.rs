//! A plan simulates a few groups and passes, and must still be true of the whole step.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;
use tidepool::experience::Samples;
use tidepool::prelude::*;
use tidepool::{Plan, algorithm::NoArgs};

use crate::support::*;

fn long_completions(prompts: usize, completions: usize, tokens: usize) -> Trial {
    Trial::new("llama").set(r#"policy.config_overrides={"max_position_embeddings": 16384}"#).set(format!(
        "rollout=(prompts_per_step: {prompts}, completions_per_prompt: {completions}, max_new_tokens: {tokens})"
    ))
}

#[test]
fn a_step_of_134_million_tokens_is_planned_under_a_cap_on_memory_and_time() {
    let trial = long_completions(1024, 16, 8192).set_all(&["devices.kind=Auto", "policy.precision=Auto", KL_LOSS]);
    let mut command = Command::new("prlimit");
    command.args(["--data=1073741824", "--cpu=120", env!("CARGO_BIN_EXE_tidepool")]);
    command.args(["plan", "config.ron", "--json", "--devices", "8xH100"]).current_dir(trial.folder.path());
    command.args(trial.overrides.iter().flat_map(|setting| ["--set", setting]));
    let plan: Value = serde_json::from_str(&Ended::from(command.output().unwrap()).succeeded().stdout).unwrap();

    assert_eq!(plan["fits"], true);
    // Every rank holds a whole column of reference log-probabilities, and all the samples.
    let tokens = 1024 * 16 * 8192;
    assert!(plan["phases"]["reference"]["peak_bytes"].as_u64().unwrap() > 4 * tokens);
    assert!((50 * tokens..52 * tokens).contains(&plan["sample_bytes"].as_u64().unwrap()), "{plan}");
}

/// The stages and the response tokens that all the simulations of a plan make.
fn simulated_work(trial: Trial) -> [usize; 2] {
    let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let mut library = Library::default();
    let shared = counts.clone();
    library.register_plugin("count", move |NoArgs {}| {
        let counts = shared.clone();
        Ok(move |app: &mut App| {
            let counts = counts.clone();
            let count = move |jobs: Query<&Job, Added<Job>>, batches: Query<&Samples, Added<Samples>>| {
                counts[0].fetch_add(jobs.iter().map(|job| job.stages.len()).sum(), Ordering::Relaxed);
                let samples = batches.iter().flat_map(Samples::all);
                counts[1].fetch_add(samples.map(|sample| sample.response.len()).sum(), Ordering::Relaxed);
            };
            app.add_systems(Update, count.in_set(TickSystems::Report));
        })
    });
    let trial = trial.set_all(&[r#"plugins={"count": ()}"#, "devices.kind=Auto", "policy.precision=Auto", KL_LOSS]);
    Plan::with_library(&trial.config(), Some("H100"), &library).unwrap();
    counts.each_ref().map(|count| count.load(Ordering::Relaxed))
}

#[test]
fn more_prompts_and_more_updates_cost_a_plan_nothing() {
    let usual = simulated_work(long_completions(1024, 16, 2048).set("train.updates_per_step=4"));
    let larger = simulated_work(long_completions(10240, 16, 2048).set("train.updates_per_step=40"));
    assert!(usual[0] > 0 && usual[1] > 0);
    assert_eq!(larger, usual);
}

#[test]
fn a_few_simulated_passes_give_the_moves_and_the_samples_of_the_whole_step() {
    // Prompts are alike, no completion stops early, and each has a gradient: the run is the plan's worst case.
    let rows = String::from_iter((10..58).map(|index| format!("{{\"prompt\": \"{index} and on\"}}\n")));
    let trial = Trial::mid_sized().set_file("data.train", &rows).set_all(&[
        "data.chat=false",
        "rollout=(prompts_per_step: 24, completions_per_prompt: 4, max_new_tokens: 8)",
        "train=(micro_batch_tokens: 32, micro_batch_rows: 2, updates_per_step: 3)",
        r#"devices.offload=["gradients", "optimizer_state"]"#,
        "devices.host_memory=1GiB",
        KL_LOSS,
    ]);
    let planned = plan(&trial).to_json();
    let outcome = trial.run();
    for (planned_key, metric) in
        [("moved_bytes_per_step", "memory/moved_bytes"), ("sample_bytes", "memory/sample_bytes")]
    {
        let ratio = planned[planned_key].as_f64().unwrap() / outcome.metric(2, metric);
        assert!((0.95..1.1).contains(&ratio), "{metric}: {ratio}");
    }
}

#[test]
fn a_few_long_held_out_rows_are_not_taken_for_all_of_them() {
    let row = |index: usize| {
        let answer = "and on ".repeat(if index.is_multiple_of(50) { 100 } else { 1 });
        format!("{}\n", serde_json::json!({"prompt": format!("{index}?"), "completion": answer}))
    };
    let trial = Trial::new("llama")
        .set_file("data.train", &String::from_iter((1..9).map(row)))
        .set_file("data.eval", &String::from_iter((0..3200).map(row)))
        .set_all(&[r#"algorithm=(name: "sft")"#, "rewards=[]", "rollout=()", "steps=1", "data.chat=false"]);
    let planned = plan(&trial).to_json()["sample_bytes"].as_f64().unwrap();
    let ratio = planned / trial.run().metric(0, "memory/sample_bytes");
    assert!((0.5..2.0).contains(&ratio), "{ratio}");
}

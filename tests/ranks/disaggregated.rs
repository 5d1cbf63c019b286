//! Some ranks generate, and others train.

use serde_json::Value;

use super::{assert_alike, finish, on_ranks, ppo, snapshot};
use crate::support::{Trial, read_json};

fn apart(trial: Trial, trainers: usize, generators: usize) -> Trial {
    on_ranks(trial, trainers + generators).set(format!("devices.generation_ranks={generators}")).set("sync.bucket=5KiB")
}

#[test]
fn in_step_they_give_the_colocated_run() {
    let trial = || ppo("llama").set("data.eval=[(path: \"builtin:sums/eval.jsonl\", take: 5)]");
    let outcome = finish(apart(trial(), 2, 2));
    assert_alike(&outcome, &trial().run(), "llama", &["policy", "critic"]);
    assert!(
        outcome
            .rollouts
            .iter()
            .all(|rollout| rollout["weight_version"].as_u64() == rollout["step"].as_u64().map(|step| step - 1))
    );

    let adapted = || Trial::new("llama").set_all(&["policy.lora=(rank: 2)", "policy.optimizer=(kind: Sgd, lr: 1.0)"]);
    let outcome = finish(apart(adapted(), 1, 1));
    assert_alike(&outcome, &adapted().run(), "llama", &["policy"]);
    let adapter_bytes: usize = outcome.weights().values().map(|tensor| 4 * tensor.numel()).sum();
    assert_eq!(outcome.metric(2, "sync/pushed_bytes"), adapter_bytes as f64);
}

#[test]
fn asynchronously_they_overlap_within_the_bound_and_correct_for_it() {
    let trial = apart(Trial::new("llama"), 1, 1).set_all(&[
        "steps=6",
        "sync.asynchronous=true",
        "sync.every_steps=2",
        "rollout.max_new_tokens=48",
        "policy.optimizer.lr=1e-2",
    ]);
    trial.launch().said(0, &["importance_sampling: tis"]);
    let models = snapshot(&trial, "out")["models"].clone();
    assert!(
        models.as_array().unwrap().iter().any(|model| model["name"] == "engine" && model["weight_version"] == 6),
        "{models}"
    );
    trial.tidepool("trace out --steps 3").succeeded();
    let trace: Value = read_json(trial.path("trace.json"));
    let has_job = |name: &str, process: u64| {
        trace["traceEvents"].as_array().unwrap().iter().any(|event| event["name"] == name && event["pid"] == process)
    };
    assert!(has_job("train", 2) && has_job("generate", 3) && !has_job("train", 3));

    let outcome = trial.outcome();
    assert_eq!(outcome.series("sample/model_version_drift/max"), [0.0, 1.0, 2.0, 1.0, 2.0, 1.0]);
    assert_eq!(outcome.series("sample/rounds"), [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert!(
        outcome.metric(1, "train/token_mult_prob_error") < 1.001
            && outcome.metric(3, "train/token_mult_prob_error") > 1.01
    );
    assert!((outcome.metric(3, "actor/importance_weight") - 1.0).abs() > 1e-5);
}

#[test]
fn an_asynchronous_run_resumes_to_the_bit() {
    let trial = || {
        apart(Trial::new("llama"), 1, 1).set_all(&[
            "steps=4",
            "sync.asynchronous=true",
            "checkpoint=(every_steps: 2, keep: 0)",
        ])
    };
    let unbroken = finish(trial());
    finish(trial().set(format!("checkpoint.resume=From({:?})", unbroken.folder.join("checkpoints/step_2"))))
        .assert_same_run(&unbroken);
    trial().set("sync.max_staleness=0").launch().said(2, &["up to 1 step(s) old"]);
}

#[test]
fn a_round_that_lasts_several_steps_is_used_up() {
    let sizes = ["steps=4", "rollout.prompts_per_step=3", "train.prompts_per_step=2", "sync.asynchronous=true"];
    let outcome = finish(apart(Trial::new("llama"), 1, 1).set_all(&sizes));
    assert_eq!(["groups", "dropped_groups"].map(|key| outcome.series(&format!("sample/{key}"))), [[2.0; 4], [0.0; 4]]);
}

#[test]
fn staleness_without_a_correction_is_pointed_out() {
    let trial = apart(Trial::new("llama"), 1, 1).set("sync.every_steps=2");
    trial.set(r#"algorithm.importance_sampling=(name: "none")"#).launch().said(0, &["nothing corrects for that"]);
}

//! One run after another: starting from what a run has trained, and from a folder where none has.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tidepool::prelude::{App, Config, Setup};

use crate::support::*;

const SFT: &str = r#"Run(
    steps: 3,
    policy: (model: "model", precision: F32, optimizer: (lr: 1e-2)),
    algorithm: (name: "sft"),
    data: (train: ["builtin:sums/demonstrations.jsonl"], eval: [(path: "builtin:sums/demonstrations.jsonl", take: 4)]),
    train: (prompts_per_step: 4),
    devices: (kind: Cpu, threads: 1),
)"#;

const GRPO: &str = r#"Run(
    steps: 2,
    policy: (model: "model", precision: F32, optimizer: (lr: 1e-2)),
    algorithm: (name: "grpo", kl_loss: (name: "k3", args: (kl_coef: 0.1))),
    data: (train: ["builtin:sums/train.jsonl"], eval: [(path: "builtin:sums/eval.jsonl", take: 4)]),
    rewards: [(name: "last_number"), (name: "length", weight: -0.1), (name: "regex", args: (pattern: "[a-m]"))],
    rollout: (prompts_per_step: 2, completions_per_prompt: 4, max_new_tokens: 6),
    devices: (kind: Cpu, threads: 1),
)"#;

const FULL: &str = "policy.lora=None";
const LORA: &str = "policy.lora=(rank: 2)";
/// Rounding aside, 0.
const NO_KL: f64 = 1e-8;

/// A folder with a tiny model and both configs.
fn with_configs() -> Trial {
    let trial = Trial::of_copy("llama");
    fs::write(trial.path("sft.ron"), SFT).unwrap();
    fs::write(trial.path("grpo.ron"), GRPO).unwrap();
    trial
}

/// The same, with the SFT run in `sft`.
fn after_sft(settings: &[&str]) -> Trial {
    let trial = with_configs();
    run(&trial, "sft.ron", "sft", settings).unwrap();
    trial
}

/// Runs `config` into `out`, in this process. In `settings`, `$` stands for the trial's folder.
fn run(trial: &Trial, config: &str, out: &str, settings: &[&str]) -> Result<()> {
    let folder = trial.folder.path().display().to_string();
    let settings = Vec::from_iter(settings.iter().map(|setting| setting.replace('$', &folder)));
    let setup = Setup::new(&Config::from_file(&trial.path(config), &settings)?, Some(&trial.path(out)))?;
    tidepool::run(App::new().add_plugins(setup.plugins()))
}

#[track_caller]
fn metric(trial: &Trial, run: &str, step: usize, key: &str) -> f64 {
    let log = fs::read_to_string(trial.path(run).join("metrics.jsonl")).unwrap();
    serde_json::from_str::<Value>(log.lines().nth(step).unwrap()).unwrap()[key].as_f64().unwrap()
}

/// The KL is 0 at `first_step`, and only there.
#[track_caller]
fn assert_kl_starts_at(trial: &Trial, run: &str, first_step: usize) {
    let [first, second] = [first_step, first_step + 1].map(|step| metric(trial, run, step, "train/kl"));
    assert!(first < NO_KL && second > 1e3 * NO_KL, "{run}: {first}, then {second}");
}

#[test]
fn sft_then_grpo_then_eval_and_serve_work_as_typed() {
    let trial = with_configs();
    trial.tidepool("run sft.ron --out sft").succeeded();
    trial.tidepool("run grpo.ron --set policy.model=sft --out grpo").succeeded();
    trial.tidepool("run grpo.ron --from sft --set steps=5 --out branch").succeeded();
    assert_kl_starts_at(&trial, "grpo", 1);
    assert_kl_starts_at(&trial, "branch", 4);

    let printed: Value = serde_json::from_str(&trial.tidepool("eval sft grpo --json").succeeded().stdout).unwrap();
    let loss = printed["runs"]["sft"]["sources"]["demonstrations"]["loss"].as_f64().unwrap();
    assert!((loss - metric(&trial, "sft", 3, "eval/loss")).abs() < 1e-5);
    assert_eq!(printed["runs"]["grpo"]["sources"]["eval"]["reward"], metric(&trial, "grpo", 2, "eval/reward"));

    let body = json!({"messages": [{"role": "user", "content": "Add 1 and 2."}], "max_tokens": 2});
    assert!(Server::start(&trial.path("grpo"), &[]).choice("chat/completions", &body)["message"].is_object());
}

#[test]
fn a_branch_from_sft_keeps_its_reference_when_resumed_or_branched_again() {
    const FROM_SFT: &str = r#"checkpoint.resume=Branch("$/sft")"#;
    for lora in [FULL, LORA] {
        let trial = after_sft(&[lora]);
        let grpo = |out, from, steps| run(&trial, "grpo.ron", out, &[lora, from, steps]);
        let refusal = grpo("idle", FROM_SFT, "steps=3").unwrap_err().to_string();
        assert!(refusal.contains("the checkpoint is at step 3"), "{refusal}");
        grpo("unbroken", FROM_SFT, "steps=5").unwrap();
        assert_kl_starts_at(&trial, "unbroken", 4);

        grpo("resumed", FROM_SFT, "steps=4").unwrap();
        fs::remove_dir_all(trial.path("sft")).unwrap();
        grpo("further", r#"checkpoint.resume=Branch("$/resumed")"#, "steps=5").unwrap();
        grpo("resumed", "checkpoint.resume=Auto", "steps=5").unwrap();
        let expected = metric(&trial, "unbroken", 5, "train/kl");
        assert_eq!(["resumed", "further"].map(|run| metric(&trial, run, 5, "train/kl")), [expected; 2]);
    }
}

#[test]
fn a_run_starts_from_another_runs_weights_and_keeps_those() {
    for lora in [FULL, LORA] {
        let trial = after_sft(&[lora]);
        let grpo = |out, steps| run(&trial, "grpo.ron", out, &["policy.model=$/sft", steps]).unwrap();
        grpo("grpo", "steps=0");
        let [first, trained] = ["grpo/model", "sft/model"].map(|folder| read_weights(&trial.path(folder)));
        assert_eq!(relative_error(&first, &trained), 0.0);
        grpo("grpo", "steps=1");

        run(&trial, "sft.ron", "sft", &[lora, "steps=4"]).unwrap();
        grpo("grpo", "steps=2");
        assert_kl_starts_at(&trial, "grpo", 1);
        assert!(fs::read_to_string(trial.path("grpo/config.ron")).unwrap().contains("sft/model_step_3"));
    }
}

#[test]
fn a_run_a_checkpoint_or_an_adapter_is_a_model_to_every_command_and_role() {
    let trial = after_sft(&[LORA, "policy.config_overrides.rope_theta=50"]);
    trial.tidepool("preview grpo.ron --set policy.model=sft/model").succeeded();
    trial.tidepool("plan grpo.ron --set policy.model=sft/checkpoints/step_3").succeeded();
    let grpo = |out, settings: &[&str]| run(&trial, "grpo.ron", out, &[settings, &["steps=1"]].concat());
    for (setting, words) in [
        ("policy.lora.rank=4", "the adapter has 2"),
        ("policy.lora.adapter=$/sft/checkpoints/step_3/policy", "is an adapter too"),
    ] {
        let refusal = grpo("refused", &["policy.model=$/sft", setting]).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }

    grpo("ppo", &["algorithm.name=ppo", "critic.model=$/sft"]).unwrap();
    let config = fs::read_to_string(trial.path("ppo/config.ron")).unwrap();
    assert!(config.contains("sft/model") && config.contains("rope_theta"), "{config}");

    // A student that is its own teacher has nothing to learn.
    let distillation = r#"algorithm=(name: "on_policy_distill")"#;
    grpo("same", &[distillation, "teacher.model=$/sft", "policy.model=$/sft"]).unwrap();
    grpo("other", &[distillation, "teacher.model=$/sft", LORA]).unwrap();
    assert!(metric(&trial, "same", 1, "train/grad_norm") < 1e-3 * metric(&trial, "other", 1, "train/grad_norm"));
}

#[test]
fn eval_scores_an_sft_run_on_prompts_too() {
    let trial = after_sft(&[]);
    trial
        .tidepool("eval sft --data builtin:sums/eval.jsonl --set data.eval[0].take=2 --set eval.max_new_tokens=4 --reward boxed")
        .said(0, &["source  rows  reward  accuracy  boxed\neval       2   0.000     0.000  0.000"]);
}

#[test]
fn a_corrected_config_takes_a_folder_where_no_step_was_trained() {
    let corrected = |trial: Trial| trial.set_all(&["steps=1", "rollout.temperature=0.7", LORA]);
    let untrained = Trial::new("llama");
    untrained.run_until(0);
    corrected(untrained).run().assert_same_run(&corrected(Trial::new("llama")).run());

    // Its step is in no checkpoint, but it was trained.
    let trained = Trial::new("llama");
    trained.run_until(1);
    fs::remove_dir_all(trained.path("out/checkpoints")).unwrap();
    assert!(corrected(trained).refusal().contains("holds a different run"));

    // A branch has its first checkpoint before it trains, and stays a branch.
    let trial = after_sft(&[]);
    run(&trial, "sft.ron", "branch", &[r#"checkpoint.resume=Branch("$/sft")"#]).unwrap();
    run(&trial, "grpo.ron", "branch", &["steps=5"]).unwrap();
    assert_kl_starts_at(&trial, "branch", 4);
}

#[test]
fn a_checkpoint_is_no_folder_for_a_run() {
    let trial = after_sft(&[]);
    let refusal = run(&trial, "grpo.ron", "sft/checkpoints/step_3", &[]).unwrap_err().to_string();
    assert!(refusal.contains("is a checkpoint; start from it with `--from`"), "{refusal}");
    run(&trial, "sft.ron", "sft", &["steps=4"]).unwrap();
}

#[test]
fn the_results_of_a_run_that_only_evaluated_outlast_it() {
    let trial = after_sft(&["steps=0"]);
    let results = fs::read_to_string(trial.path("sft/metrics.jsonl")).unwrap();
    run(&trial, "grpo.ron", "sft", &[]).unwrap();
    assert_eq!(fs::read_to_string(trial.path("sft/earlier_metrics.jsonl")).unwrap(), results);
}

#[test]
fn a_branch_on_other_data_trains_on_a_whole_epoch_of_it() {
    let trial = after_sft(&[]);
    fs::write(trial.path("epoch.ron"), SFT.replace("steps: 3,", "")).unwrap();
    let other_data = r#"data.train=[(path: "builtin:sums/demonstrations.jsonl", take: 8)]"#;
    run(&trial, "epoch.ron", "branch", &[other_data, r#"checkpoint.resume=Branch("$/sft")"#]).unwrap();
    let last_step = || fs::read_to_string(trial.path("branch/finished")).unwrap().trim().to_owned();
    assert_eq!(last_step(), "5");

    run(&trial, "epoch.ron", "branch", &[other_data, "epochs=2"]).unwrap();
    assert_eq!(last_step(), "7");
}

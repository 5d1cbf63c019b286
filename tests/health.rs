//! Runs that are broken in one way each, and what they say of it; and the defaults.

use std::fs;

use serde_json::json;
use tidepool::plugins::{Health, Signal};

use crate::support::*;

/// A third of the tokens end a completion, so that a random model's are short and not cut off.
fn stopping_early(model: &str) -> Trial {
    let stop_ids = Vec::from_iter((200..298).map(|id: u32| id.to_string())).join(", ");
    Trial::new(model).set(format!("rollout.stop_token_ids=[{stop_ids}]"))
}

fn health_of(trial: &Trial) -> Health {
    trial.try_run_with(|_| {}).unwrap().world().resource::<Health>().clone()
}

#[track_caller]
fn assert_finds(trial: Trial, signal: Signal, words: &[&str]) -> Vec<Signal> {
    let health = health_of(&trial);
    let findings = health.findings();
    let found = Vec::from_iter(findings.iter().filter(|finding| finding.signal == signal));
    assert!(found.len() == 1 && words.iter().all(|word| found[0].message.contains(word)), "{findings:#?}");
    findings.iter().map(|finding| finding.signal).collect()
}

#[test]
fn a_constant_reward_is_said_once_everywhere_and_the_run_does_not_claim_to_have_trained() {
    let trial = stopping_early("qwen3").set_all(&["rewards.0.args.pattern=unicorn", "steps=6"]);
    let ended = trial.launch().succeeded();
    let message = "step 5: rewards never vary: all 80 completions have got 0";
    assert_eq!([&ended.stderr, &ended.stdout].map(|text| text.matches(message).count()), [1, 1], "{}", ended.stderr);
    assert!(ended.stdout.contains("no step had a gradient") && !ended.stdout.contains("the trained model"));
    trial.tidepool("inspect out").said(0, &[message]);

    let resumed = trial.set("steps=7").launch().said(0, &["no step had a gradient"]);
    assert!(resumed.stdout.contains(message) && !resumed.stderr.contains("WARN"), "{}", resumed.stderr);
}

#[test]
fn a_run_that_learns_has_no_finding_and_its_console_fits_a_terminal() {
    let settings = ["steps=8", "policy.optimizer.lr=3e-3", r#"algorithm.kl_loss=(name: "k3", args: (kl_coef: 0.01))"#];
    let ended = stopping_early("qwen3").set_all(&settings).set("rewards.0.args.pattern=[a-m]").launch().said(
        0,
        &[
            "2300 rows, 0.01 epochs in 8 steps",
            "lr 3e-3",
            "kl_loss: k3 (kl_coef: 0.01)\n",
            "in the first steps",
            "the trained model",
        ],
    );
    assert!(!ended.stderr.contains("WARN") && !ended.stderr.contains("clip_range"), "{}", ended.stderr);
    let lines = Vec::from_iter(ended.stderr.lines().filter(|line| line.starts_with("step ")));
    let is_whole = |line: &&str| {
        line.len() <= 100 && ["cut off", "no signal", " kl ", " left"].iter().all(|word| line.contains(word))
    };
    assert!(lines.len() == 8 && lines.iter().all(is_whole), "{lines:#?}");
}

#[test]
fn completions_that_are_cut_off() {
    let trial = Trial::new("qwen3").set_all(&["steps=5", "rollout.max_new_tokens=4", "rewards.0.args.pattern=[a-m]"]);
    let signals = assert_finds(trial, Signal::CutOff, &["%", "`rollout.max_new_tokens`"]);
    assert_eq!(signals, [Signal::CutOff]);
}

#[test]
fn groups_without_signal() {
    let by_prompt = "def f(completions, answer, **_): return [int(one) % 2 for one in answer]";
    let trial = stopping_early("qwen3").python_reward(by_prompt, "").set("steps=5");
    let signals = assert_finds(trial, Signal::GroupsWithoutSignal, &["100%", "`rollout.completions_per_prompt`"]);
    assert_eq!(signals, [Signal::GroupsWithoutSignal]);
}

#[test]
fn entropy_that_collapses_and_kl_that_runs_away() {
    let one_token = "def f(completions, completion_ids, **_): return [-abs(ids[0] - 60) for ids in completion_ids]";
    let settings = ["steps=20", "policy.optimizer.lr=0.1", "rollout.max_new_tokens=1"];
    let reckless = || Trial::new("qwen3").python_reward(one_token, "").set_all(&settings);
    assert_finds(reckless(), Signal::EntropyCollapse, &["entropy has collapsed from", "`policy.optimizer.lr`"]);
    let with_kl = reckless().set(r#"algorithm.kl_loss=(name: "k2", args: (kl_coef: 1e-6))"#).set("steps=4");
    assert_finds(with_kl, Signal::RunawayKl, &["`algorithm.kl_loss.args.kl_coef`"]);
}

#[test]
fn length_that_runs_away() {
    let trial =
        stopping_early("qwen3").set_all(&[r#"rewards=[(name: "length")]"#, "steps=12", "policy.optimizer.lr=2e-2"]);
    assert_finds(trial, Signal::RunawayLength, &["length has run away from", "`length` reward"]);
}

#[test]
fn held_out_reward_that_falls_as_training_reward_rises() {
    let opposed = "def f(completions, prompts, **_):
        return [float(any(c in 'abcdefghijklm' for c in text) == ('Add' in prompts[0])) for text in completions]";
    let held_out =
        String::from_iter((0..40).map(|number| format!("{}\n", json!({"prompt": format!("Say {number}.")}))));
    let trial = stopping_early("qwen3").python_reward(opposed, "").set_file("data.eval", &held_out);
    let trial = trial.set_all(&["steps=10", "policy.optimizer.lr=2e-2", "eval.temperature=1", "eval.every_steps=5"]);
    assert_finds(trial, Signal::HeldOutFalling, &["held-out reward is falling", "`checkpoint.keep_best`"]);
}

/// A trial with only the settings that are required, and `more`.
fn with_defaults(more: &str) -> Trial {
    let trial = Trial::new("qwen3");
    fs::write(trial.path("config.ron"), format!("Run(devices: (kind: Cpu, threads: 1), {more})")).unwrap();
    trial
}

const GRPO: &str =
    r#"data: (train: ["builtin:sums/train.jsonl"]), rewards: [(name: "length")], rollout: (max_new_tokens: 2)"#;
const SFT: &str = r#"algorithm: (name: "sft"), data: (train: [(path: "builtin:sums/demonstrations.jsonl", take: 20)])"#;
const DPO: &str = r#"algorithm: (name: "dpo"), data: (train: [(path: "builtin:sums/preferences.jsonl", take: 9)])"#;

#[test]
fn the_defaults_suit_each_method() {
    for (config, setting, expected) in [
        (GRPO, "seed=0", &["in 100 steps", "lr 1e-6", "8 prompts x 16 ="][..]),
        (GRPO, "policy.lora=()", &["lr 1e-5"]),
        (GRPO, "algorithm.name=ppo", &["lr 1e-6", "of the critic AdamW, lr 1e-5"]),
        (GRPO, "algorithm.kl_loss.args.kl_coef=0.1", &["kl_loss: k2 (kl_coef: 0.1)"]),
        (SFT, "seed=0", &["20 rows, 1.20 epochs in 3 steps", "lr 1e-5"]),
        (SFT, "policy.lora=()", &["lr 1e-4"]),
        (SFT, "steps=100", &["in 100 steps"]),
        (DPO, "seed=0", &["in 2 steps", "lr 5e-7"]),
    ] {
        let summary = with_defaults(config).set(setting).set_up().unwrap().summary();
        assert!(expected.iter().all(|words| summary.contains(words)), "{setting}: {summary}");
    }
    let outcome = with_defaults(GRPO).set("steps=1").run();
    assert!(
        outcome.metrics[0].get("timing/load_reference_s").is_none() && outcome.metrics[1].get("train/kl").is_none()
    );
}

#[test]
fn a_run_that_began_under_the_former_defaults_keeps_them() {
    let former_grpo = ["rollout.completions_per_prompt=2", "algorithm.kl_loss.name=k2"];
    let former_sft = ["steps=100", "policy.optimizer.lr=1e-6"];
    for (config, former, kept) in
        [(GRPO, former_grpo, ["8 prompts x 2 =", "kl_loss: k2"]), (SFT, former_sft, ["in 100 steps", "lr 1e-6"])]
    {
        let mut trial = with_defaults(config).set_all(&former);
        trial.run_until(1);
        trial.overrides.retain(|setting| !former.contains(&setting.as_str()));
        let summary = trial.set_up().unwrap().summary();
        assert!(kept.iter().all(|words| summary.contains(words)) && !summary.contains("changed"), "{summary}");
    }
}

#[test]
fn a_corrected_config_gets_the_present_defaults() {
    let mut trial = with_defaults(GRPO).set("rollout.completions_per_prompt=2");
    trial.run_until(0);
    trial.overrides.retain(|setting| !setting.starts_with("rollout."));
    let summary = trial.set_up().unwrap().summary();
    assert!(summary.contains("8 prompts x 16 ="), "{summary}");
}

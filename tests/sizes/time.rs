//! A plan's estimate of time.

use std::fs;

use serde_json::{Value, json};
use tidepool::Plan;

use crate::support::*;

/// Qwen3-8B's sizes.
const PARAMETERS_IN_PRODUCTS: f64 = 7.57e9;
const KV_BYTES_PER_TOKEN: f64 = 36.0 * 2.0 * 8.0 * 128.0 * 2.0;

fn qwen_8b(settings: &[&str]) -> Trial {
    let trial = Trial::new("llama");
    let config = json!({
        "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 32768,
    });
    fs::write(trial.path("config.json"), config.to_string()).unwrap();
    let model = format!("policy.model={}", trial.folder.path().display());
    trial.set(model).set_all(&["policy.precision=Auto", "devices.host_memory=512GiB"]).set_all(settings)
}

fn estimate(trial: &Trial, card: &str) -> Value {
    Plan::new(&trial.config(), Some(card)).unwrap().to_json()["estimate"].take()
}

#[track_caller]
fn assert_near(figure: &Value, expected: f64, most_excess: f64) {
    let ratio = figure.as_f64().unwrap() / expected;
    assert!((1.0..1.0 + most_excess).contains(&ratio), "{figure} is {ratio} times {expected}");
}

#[test]
fn decoding_is_timed_by_bandwidth_and_training_by_arithmetic() {
    let trial = qwen_8b(&["rollout=(prompts_per_step: 16, completions_per_prompt: 8, max_new_tokens: 1024)"]);
    // Each rank has 16 completions, and room for its part of the optimizer.
    let h100 = estimate(&trial, "8xH100");
    let [flops_per_s, bytes_per_s] = ["flops_per_s", "bytes_per_s"].map(|key| h100[key].as_f64().unwrap());
    let pass_bytes = 2.0 * PARAMETERS_IN_PRODUCTS + 16.0 * 512.0 * KV_BYTES_PER_TOKEN;
    assert_near(&h100["phase_s"]["generate"], 1024.0 * pass_bytes / bytes_per_s, 0.15);
    assert_near(&h100["phase_s"]["train"], 6.0 * PARAMETERS_IN_PRODUCTS * 16.0 * 1024.0 / flops_per_s, 0.9);
    assert_eq!(h100["concurrency"], 16.0);
    let phases: f64 = h100["phase_s"].as_object().unwrap().values().map(|seconds| seconds.as_f64().unwrap()).sum();
    assert_near(&h100["step_s"], 0.999 * phases, 0.002);

    // An H200 differs only in its memory, which is 1.43 times as fast.
    let h200 = estimate(&trial, "8xH200");
    assert_near(&h100["phase_s"]["generate"], 1.35 * h200["phase_s"]["generate"].as_f64().unwrap(), 0.07);
}

#[test]
fn the_setting_that_would_help_most_gives_the_step_that_the_plan_says() {
    const BATCH: &str = "rollout=(prompts_per_step: 32, completions_per_prompt: 16, max_new_tokens: 512)";
    for (mistake, advised) in [
        ("rollout.decode_slots=16", "rollout.decode_slots=64"),
        ("rollout.kv_cache_tokens=4096", "rollout.kv_cache_tokens=None"),
        ("policy.precision=F32", "policy.precision=Bf16"),
        ("devices.host_memory=0B", "devices.host_memory="),
    ] {
        let trial = qwen_8b(&[BATCH, mistake]);
        let best = estimate(&trial, "H100")["best_setting"].take();
        let setting = best["setting"].as_str().unwrap_or_else(|| panic!("nothing is advised for {mistake}"));
        assert!(setting.starts_with(advised), "{mistake}: {setting}");
        assert_eq!(estimate(&trial.set(setting), "H100")["step_s"], best["step_s"], "{setting}");
    }
}

#[test]
fn a_plan_for_this_cpu_marks_its_times_as_estimates() {
    let text = plan(&Trial::new("llama")).to_string();
    for words in ["est. time", "estimated step", "16 completions at once", "would help most", "leaves out rewards"] {
        assert!(text.contains(words), "{words}: {text}");
    }
}

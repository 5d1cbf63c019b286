//! Recurrent layers in generation, and their place in the plan.

use serde_json::{Map, Value};
use tch::Kind;
use tidepool_model::Network;
use tidepool_rollout::EngineLimits;

use super::{TOLERANCE, assert_sampler_agrees, trial};
use crate::episodes::{GAME, game};
use crate::support::*;

fn released(name: &str) -> tidepool_model::Architecture {
    architecture(&read_json::<Value>(fixture(&format!("shapes/{name}/config.json"))), &Map::new()).unwrap()
}

/// Prompts of several chunks that share most of their tokens, in a cache that cannot keep them all.
fn crowded(model: &str) -> Trial {
    let trial = trial(model);
    let prompts =
        String::from_iter((0..6).map(|digit| format!("{{\"prompt\": \"{}{digit}{digit}\"}}\n", "7".repeat(150))));
    let path = trial.path("prompts.jsonl");
    std::fs::write(&path, prompts).unwrap();
    trial.set(format!("data=(train: [{path:?}], chat: false)")).set_all(&[
        "steps=1",
        "rollout=(prompts_per_step: 6, completions_per_prompt: 3, max_new_tokens: 10, decode_slots: 7, kv_cache_tokens: 185)",
        "train.micro_batch_tokens=100",
    ])
}

#[test]
fn sequences_that_fork_share_a_prefix_or_are_preempted_keep_their_own_states() {
    let outcome = crowded("qwen3_5_text").run();
    let gap = Twin::load(&model_folder("qwen3_5_text")).largest_gap(&outcome.rollouts_of(1), 1.0);
    assert!(f64::from(gap) < TOLERANCE, "{gap}");

    let on_gpu = crowded("nemotron_h");
    on_gpu.launch_on(&FakeGpu::mock()).succeeded();
    assert_sampler_agrees(&on_gpu.outcome(), 1.0 + TOLERANCE);
}

#[test]
fn an_episode_goes_on_from_its_state_turn_after_turn() {
    let model = format!("policy.model={}", model_folder("qwen3_5_moe").display());
    assert_sampler_agrees(&game(GAME).set_all(&[&model, "steps=1"]).run(), 1.0 + TOLERANCE);
}

#[test]
fn ranks_that_do_not_divide_the_heads_still_share_a_sequence() {
    let plain = trial("qwen3_5_text").run();
    let start = read_weights(&model_folder("qwen3_5_text"));
    let sliced = crate::ranks::on_ranks(trial("qwen3_5_text"), 3).set("devices.context_parallel=3");
    super::assert_same_but_for_rounding(&super::launched(with_least_budget(sliced)), &plain, &start);
}

#[test]
fn the_cache_of_qwen3_5_has_a_state_for_each_slot_and_pages_for_a_quarter_of_its_layers() {
    let network = Network::new(released("qwen3_5_9b"), Kind::BFloat16, 248_320, false, 1);
    let limits = EngineLimits {
        decode_slots: 64,
        kv_cache_tokens: 999,
        prompt_tokens_per_pass: 1,
        usual_longest: 1,
        memory_bytes: None,
    };
    let state_bytes = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2);
    let token_bytes = 8 * 2 * 4 * 256 * 2;
    assert_eq!(limits.cache_bytes(&network), 72 * state_bytes + 1000 * token_bytes);
}

#[test]
fn a_plan_takes_no_more_decode_slots_than_it_has_room_for_states() {
    let settings = [
        format!("policy.model={}", fixture("shapes/qwen3_5_9b").display()),
        r#"data.train=["builtin:sums/train.jsonl"]"#.into(),
        "steps=1".into(),
    ];
    let config = tidepool::Config::from_file(&fixture("../../assets/configs/hybrid.ron"), &settings).unwrap();
    let plan = tidepool::Plan::new(&config, Some("1xH100")).unwrap().to_json();
    assert_eq!(plan["fits"], true);
    assert_eq!(plan["shapes"]["decode_slots"], 512);
}

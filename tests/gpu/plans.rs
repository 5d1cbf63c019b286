//! What a plan for a GPU promises, against what the mock measures.

use std::fs;

use serde_json::json;
use tidepool::Plan;

use crate::support::*;

/// Prompts of some hundreds of tokens, so that attention's copies and masks outweigh a tiny model.
fn long_prompts(settings: &[&str]) -> Trial {
    let line =
        |index: usize| format!("{}\n", json!({"prompt": format!("{index}: {}", "count on, ".repeat(61 + index))}));
    Trial::new("qwen3")
        .set_file("data.train", &String::from_iter((0..4).map(line)))
        .set_all(&["devices.kind=Cuda", "steps=1", "algorithm.entropy_loss.args.entropy_coef=0.01"])
        .set_all(settings)
}

#[track_caller]
fn assert_within_plan(settings: &[&str]) {
    let trial = long_prompts(settings);
    let planned = plan(&trial).to_json();
    let outcome = trial.run();
    for phase in ["generate", "train"] {
        let measured = outcome.metric(1, &format!("memory/{phase}_peak_bytes"));
        let planned = planned["phases"][phase]["peak_bytes"].as_f64().unwrap();
        eprintln!("{settings:?}, {phase}: {:.2} of the plan", measured / planned);
        assert!(measured <= planned, "{settings:?}: `{phase}` took {measured} bytes, and {planned} were planned");
    }
}

/// cuBLAS's workspaces have room of their own in the budget, so here they are shrunk to almost nothing.
fn without_workspaces() -> FakeGpu {
    FakeGpu::mock().with("MOCK_GPU_SHRINK", 512)
}

#[test]
fn the_fast_path_stays_within_its_plan() {
    without_workspaces().run_test(|| {
        assert_within_plan(&["policy.precision=F32"]);
        assert_within_plan(&["policy.precision=Bf16"]);
        assert_within_plan(&["policy.precision=Bf16", "policy.lora=(rank: 16)", "train.recompute=true"]);
    });
}

#[test]
fn the_generic_path_stays_within_its_plan_masks_included() {
    without_workspaces().with("TIDEPOOL_GPU_KERNELS", "generic").run_test(|| {
        assert_within_plan(&["policy.precision=F32"]);
        assert_within_plan(&["policy.precision=Bf16", "rollout.top_p=0.9"]);
    });
}

#[test]
fn shapes_grow_with_the_card_and_generation_gets_the_memory_that_is_free() {
    let trial = Trial::new("llama").set_all(&["policy.precision=Auto", "devices.host_memory=200GiB"]);
    let qwen_7b = json!({
        "model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
        "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4,
    });
    fs::write(trial.path("config.json"), qwen_7b.to_string()).unwrap();
    let model = format!("policy.model={}", trial.folder.path().display());
    let config = trial.set(model);

    let weight_bytes = 15.2e9;
    // Layers, keys and values, their heads, the width of a head, and the bytes of a bf16.
    let token_bytes = 28.0 * 2.0 * 4.0 * 128.0 * 2.0;
    for (card, slots) in [("A100-40GB", 512), ("H100", 1024)] {
        let plan = Plan::new(&config.config(), Some(card)).unwrap().to_json();
        let cache_bytes = plan["shapes"]["kv_cache_tokens"].as_f64().unwrap() * token_bytes;
        let share = (weight_bytes + cache_bytes) / plan["budget_bytes"].as_f64().unwrap();
        assert!((0.85..1.0).contains(&share), "{card}: {share}");
        assert_eq!(plan["shapes"]["decode_slots"], slots);
    }
}

/// A token's keys and values take 1 MiB, so an H100 holds about half of a round.
fn wide_heads(hidden_size: usize) -> Trial {
    let trial = long_prompts(&[
        "policy.precision=Auto",
        "rollout=(prompts_per_step: 8, completions_per_prompt: 8, max_new_tokens: 2048)",
        "train.micro_batch_tokens=8192",
    ]);
    let config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": hidden_size, "intermediate_size": 8192,
        "head_dim": 128, "num_hidden_layers": 8, "num_attention_heads": 256, "max_position_embeddings": 32768,
    });
    fs::write(trial.path("config.json"), config.to_string()).unwrap();
    let model = format!("policy.model={}", trial.folder.path().display());
    trial.set(model)
}

#[test]
fn the_cache_displaces_the_training_state_only_where_it_would_be_small_beside_the_weights() {
    let moved_bytes = |hidden_size| {
        let plan = Plan::new(&wide_heads(hidden_size).config(), Some("H100")).unwrap().to_json();
        let generate = &plan["phases"]["generate"];
        generate["moved_host_bytes"].as_u64().unwrap() + generate["moved_disk_bytes"].as_u64().unwrap()
    };
    assert!(moved_bytes(1024) == 0 && moved_bytes(2048) > 0);
}

#[test]
fn a_run_that_fills_its_cache_takes_longer_prompts_and_fits_again_with_a_little_less_memory() {
    let trial = wide_heads(2048);
    let first = Plan::new(&trial.config(), Some("H100")).unwrap().to_json();
    let budget_bytes = first["budget_bytes"].as_u64().unwrap();
    assert!(first["phases"]["generate"]["peak_bytes"].as_u64().unwrap() > budget_bytes / 10 * 9, "{first}");

    let settled = with_budget(trial, budget_bytes - (256 << 20))
        .set(format!("rollout.decode_slots={}", first["shapes"]["decode_slots"]))
        .set(format!("rollout.kv_cache_tokens={}", first["shapes"]["kv_cache_tokens"]))
        .set("data.max_prompt_tokens=1600");
    let again = Plan::new(&settled.config(), Some("H100")).unwrap();
    again.require_fit().unwrap();
    assert_eq!(again.to_json()["shapes"], first["shapes"]);
}

//! Expert parallelism.

use serde_json::Value;

use super::{assert_alike, finish, grpo, on_ranks, ppo, snapshot};
use crate::support::*;

const DIVIDED: &str = "devices.expert_parallel=2";

#[test]
fn divided_experts_give_one_ranks_gradient_alone_and_beside_data_parallelism() {
    // Three groups leave one of four ranks with no sample, and give one of two ranks fewer passes than the other.
    let trial = || {
        grpo("qwen3_moe").set_all(&[
            "rollout.prompts_per_step=3",
            "algorithm.entropy_loss.args.entropy_coef=0.1",
            "train.balance_loss_coef=0.1",
        ])
    };
    let single = trial().run();
    for (ranks, settings) in [
        (2, &["train.reduce_once=true"][..]),
        (4, &["train.recompute=true"]),
        (4, &["devices.shard_weights=true", "train.reduce_once=true"]),
        (4, &["devices.tensor_parallel=2"]),
        (4, &["devices.context_parallel=2"]),
    ] {
        let divided = with_least_budget(on_ranks(trial(), ranks).set(DIVIDED).set_all(settings));
        let error = assert_alike(&finish(divided), &single, "qwen3_moe", &["policy"]);
        eprintln!("{ranks} ranks, {settings:?}: {error:.1e}");
    }
}

#[test]
fn a_rank_with_no_sample_and_one_whose_experts_get_no_token_both_take_part() {
    for (favoured, ranks) in [(0..3, 2), (3..6, 4)] {
        // This bias sends every token to the three experts of one rank.
        let model = Trial::of_copy("glm4_moe");
        let mut weights = read_weights(&model.path("model"));
        let bias = &weights["model.layers.1.mlp.gate.e_score_correction_bias"];
        let _ = bias.slice(0, favoured.start, favoured.end, 1).g_add_scalar_(10.0);
        let tensors = Vec::from_iter(std::mem::take(&mut weights));
        tch::Tensor::write_safetensors(&tensors, model.path("model/model.safetensors")).unwrap();
        let trial = || {
            grpo("glm4_moe")
                .set(format!("policy.model={}", model.path("model").display()))
                .set_all(&["rollout.prompts_per_step=1", "algorithm.entropy_loss.args.entropy_coef=0.1"])
        };
        let single = trial().run();
        assert_eq!(single.metric(1, "experts/idle_fraction"), 0.5);
        let divided = finish(with_least_budget(on_ranks(trial(), ranks).set(DIVIDED)));
        assert_eq!(super::sampled(&divided), super::sampled(&single));
        let start = read_weights(&model.path("model"));
        let error = relative_error(&difference(&divided.weights(), &start), &difference(&single.weights(), &start));
        eprintln!("{ranks} ranks: {error:.1e}");
        assert!(error < 1e-4);
    }
}

#[test]
fn adapters_and_a_critic_train_with_divided_experts() {
    let adapted = || grpo("qwen3_next").set_all(&["steps=2", "policy.lora=(rank: 2)", "rollout.prompts_per_step=3"]);
    assert_alike(&finish(on_ranks(adapted(), 4).set(DIVIDED)), &adapted().run(), "qwen3_next", &["policy"]);
    let divided = finish(on_ranks(ppo("qwen3_moe"), 2).set(DIVIDED));
    assert_alike(&divided, &ppo("qwen3_moe").run(), "qwen3_moe", &["policy", "critic"]);
}

#[test]
fn biases_of_divided_experts_get_the_gradient_of_a_rank_with_no_sample() {
    let trial =
        || grpo("gpt_oss").set_all(&["rollout.prompts_per_step=1", "algorithm.entropy_loss.args.entropy_coef=0.1"]);
    assert_alike(&finish(with_least_budget(on_ranks(trial(), 2).set(DIVIDED))), &trial().run(), "gpt_oss", &["policy"]);
}

#[test]
fn a_checkpoint_moves_between_layouts_of_experts() {
    let trial = || grpo("qwen3_moe").set_all(&["steps=3", "policy.optimizer=(lr: 2e-3, eps: 1e-3)"]);
    let mut moving = trial();
    for (steps, ranks, expert_parallel) in [(1, 4, 2), (2, 1, 1), (3, 3, 3)] {
        moving = on_ranks(moving, ranks)
            .set(format!("steps={steps}"))
            .set(format!("devices.expert_parallel={expert_parallel}"));
        moving.launch().succeeded();
    }
    let start = read_weights(&model_folder("qwen3_moe"));
    let changes = [moving.outcome(), trial().run()].map(|outcome| difference(&outcome.weights(), &start));
    let error = relative_error(&changes[0], &changes[1]);
    assert!(error < 1e-3, "{error}");
}

#[test]
fn experts_are_resources_of_their_own_and_a_rank_holds_its_share_of_them() {
    let trial = on_ranks(grpo("qwen3_moe"), 2).set(DIVIDED);
    trial.launch().succeeded();
    let state = snapshot(&trial, "out");
    let bytes_of = |name: &str| {
        let resources = state["resources"].as_array().unwrap().iter().filter(|resource| resource["kind"] == "weights");
        Vec::from_iter(resources.filter(|resource| resource["name"] == name).map(|resource| resource["bytes"].clone()))
    };
    let three_experts = Value::from(3 * 32 * 16 * 4);
    let shares = bytes_of("layer 0, experts down");
    assert!(!shares.is_empty() && shares.iter().all(|bytes| *bytes == three_experts), "{shares:?}");
    assert!(bytes_of("layer 1, experts down").is_empty());
}

#[test]
fn experts_that_cannot_be_divided_are_refused() {
    for (model, ranks, words) in [
        ("llama", 2, "no model of this run is a mixture of experts"),
        ("granitemoe", 2, "cannot have equal shares of 5 experts; use 1"),
        ("qwen3_moe", 3, "2 does not divide the 3 training rank(s)"),
    ] {
        on_ranks(Trial::new(model), ranks).set(DIVIDED).launch().said(2, &[words]);
    }
}

#[test]
fn a_plan_advises_dividing_experts_that_would_otherwise_be_offloaded() {
    let settings = [
        &format!("policy.model={}", fixture("shapes/qwen3_30b_a3b").display()),
        r#"policy.config_overrides={"num_hidden_layers": 2, "num_experts": 8, "moe_intermediate_size": 65536}"#,
        r#"data.train=["builtin:sums/train.jsonl"]"#,
        "rollout=(prompts_per_step: 2, completions_per_prompt: 8, max_new_tokens: 8)",
        r#"devices=(ranks: 2, host_memory: "200GiB")"#,
        "steps=1",
    ];
    let recipe = fixture("../../assets/configs/experts_node.ron");
    let config = tidepool::Config::from_file(&recipe, &settings.map(String::from)).unwrap();
    let advised = tidepool::Plan::new(&config, Some("2xH100")).unwrap().to_json()["advised_settings"].to_string();
    assert!(advised.contains(DIVIDED), "{advised}");
}

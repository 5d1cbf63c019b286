//! Mixtures of experts: their routes, their adapters and their load.

use serde_json::{Map, Value, json};
use tch::Kind;
use tidepool_algorithm::{Group, RouteShape, Routes, Sample, log_expert_load};
use tidepool_systems::experience::Samples;
use tidepool_world::Metrics;

use super::{TOLERANCE, assert_same_but_for_rounding, assert_sampler_agrees, launched, trial};
use crate::episodes::{GAME, game};
use crate::ranks::on_ranks;
use crate::support::*;

pub const MIXTURES: [&str; 8] =
    ["deepseek_v3", "glm4_moe", "gpt_oss", "granitemoe", "nemotron_h", "qwen3_5_moe", "qwen3_moe", "qwen3_next"];
const MISMATCH: &str = "train/token_mult_prob_error";
const IN_BF16: [&str; 2] = ["devices.kind=Cuda", "policy.precision=Bf16"];

/// The first step's samples, with the routes and log-probabilities that they were sampled with.
fn as_rollouts(samples: &[Sample]) -> Vec<Rollout> {
    let rollout = |sample: &Sample| Rollout {
        logprobs: sample.sampled_logprobs.iter().map(|&logprob| logprob as f32).collect(),
        routes: sample.routes.clone(),
        ..Rollout::new(sample.group, &sample.prompt, sample.response.clone(), sample.reward)
    };
    samples.iter().map(rollout).collect()
}

/// Fails unless every token that was computed has a route, and is trained on with it.
fn assert_trained_as_sampled(recorded: &Replayed) {
    assert!(!recorded.micro_batches.is_empty());
    for batch in &recorded.micro_batches {
        let node_routes = batch.node_routes(recorded.samples[0].routes.shape());
        for (sample, path) in batch.samples().zip(&batch.tree.paths) {
            for (position, &node) in path.iter().enumerate() {
                assert!(node_routes[node].is_some());
                assert_eq!(node_routes[node], sample.routes.of_token(position));
            }
        }
    }
}

#[test]
fn routes_are_those_that_were_sampled_with_whatever_the_cache_reuses_or_gives_up() {
    let crowded = ["rollout.kv_cache_tokens=90", "rollout.decode_slots=6", "rollout.prompts_per_step=4"];
    let (recorded, outcome) = trial("qwen3_moe").set_all(&crowded).record();
    assert_trained_as_sampled(&recorded);
    assert_sampler_agrees(&outcome, 1.0 + TOLERANCE);
    let gap = Twin::load(&model_folder("qwen3_moe")).largest_gap(&as_rollouts(&recorded.samples), 1.0);
    assert!(f64::from(gap) < TOLERANCE, "{gap}");
}

#[test]
fn an_episode_has_routes_for_all_its_turns() {
    for algorithm in ["grpo", "multi_step_grpo"] {
        let (recorded, outcome) = game(GAME)
            .set(format!("policy.model={}", model_folder("granitemoe").display()))
            .set_all(&["steps=1", &format!("algorithm.name={algorithm}")])
            .record();
        assert_trained_as_sampled(&recorded);
        assert_sampler_agrees(&outcome, 1.0 + TOLERANCE);
    }
}

#[test]
fn only_the_policy_replays_and_only_while_that_is_on() {
    let (recorded, _) = trial("qwen3_moe").set("steps=1").record();
    let mut rollouts = as_rollouts(&recorded.samples);
    for rollout in &mut rollouts {
        rollout.routes = Routes::new(rollout.routes.shape(), &[0, 1, 0, 1].repeat(rollout.tokens().len()));
    }
    let replayed = |setting| {
        trial("qwen3_moe").set_all(&["steps=1", r#"algorithm.kl_loss=(name: "k2")"#, setting]).replay(&rollouts)
    };
    let last_experts_gradient = |replayed: &Replayed| {
        replayed.gradients[0]["model.layers.0.mlp.experts.5.down_proj.weight"].norm().double_value(&[])
    };

    let (forced, outcome) = replayed("train.replay_routes=true");
    assert_eq!(last_experts_gradient(&forced), 0.0);
    assert!(outcome.metric(1, "train/kl") > 1e-6);

    let (free, outcome) = replayed("train.replay_routes=false");
    assert!(last_experts_gradient(&free) > 0.0);
    assert!(outcome.metric(1, "train/kl") < 1e-9);
}

#[test]
fn routes_of_another_shape_or_of_other_ids_are_not_replayed() {
    let (recorded, _) = trial("granitemoe").set("steps=1").record();
    let mut rollouts = as_rollouts(&recorded.samples);
    let with_fewer_experts = |rollouts: &[Rollout]| {
        let fewer = trial("granitemoe").set_all(&["steps=1", r#"policy.config_overrides={"num_experts_per_tok": 2}"#]);
        fewer.replay(rollouts).0.gradients.remove(0)
    };
    let with_stale_routes = with_fewer_experts(&rollouts);
    rollouts.iter_mut().for_each(|rollout| rollout.routes = Routes::default());
    assert!(relative_error(&with_stale_routes, &with_fewer_experts(&rollouts)) < TOLERANCE);

    let mut hinted = recorded.samples[0].clone();
    hinted.prompt.insert(1, 77);
    let batch = Samples::new([vec![recorded.samples[0].clone(), hinted]]);
    assert_eq!(Vec::from_iter(batch.all().iter().map(|sample| sample.routes.is_empty())), [false, true]);
}

#[test]
fn the_turns_of_an_episode_save_its_routes_once() {
    let routes = Routes::new(RouteShape { layers: 1, chosen_experts: 1, all_experts: 4 }, &[1, 2, 3]);
    let turn = |turn| {
        let mut sample = Sample::new(vec![7; 1 + turn], vec![7]);
        sample.turn = turn;
        sample.routes = routes.clone();
        sample
    };
    let saved = serde_json::to_string(&Group::new((0..3).map(turn).collect(), 0)).unwrap();
    assert_eq!(saved.matches("routes").count(), 1);
    let restored: Group = serde_json::from_str(&saved).unwrap();
    assert!(restored.samples.iter().all(|sample| sample.routes == routes));
}

#[test]
fn in_bf16_on_the_mock_gpu_replay_keeps_the_trainer_to_the_samplers_experts() {
    FakeGpu::mock().run_test(|| {
        for model in MIXTURES {
            let longer =
                || trial(model).set_all(&["steps=1", "rollout.prompts_per_step=4", "rollout.max_new_tokens=32"]);
            let (recorded, with_replay) = longer().set_all(&IN_BF16).record();
            assert_trained_as_sampled(&recorded);
            assert_sampler_agrees(&with_replay, 1.03);
            let without = longer().set_all(&IN_BF16).set("train.replay_routes=false").run();
            eprintln!(
                "{model}: {} with replay, {} without",
                with_replay.metric(1, MISMATCH),
                without.metric(1, MISMATCH)
            );

            // On the same routes, bf16 differs from f32 by rounding alone.
            let in_f32 = longer().replay(&as_rollouts(&recorded.samples)).0;
            let error = relative_error(&recorded.gradients[0], &in_f32.gradients[0]);
            assert!(error < 0.05, "{model}: the gradient is off by {error:e}");
        }
    });
}

#[test]
fn adapters_of_experts_have_the_gradient_that_autograd_finds_on_a_cpu_and_on_the_mock_gpu() {
    let adapted = || trial("qwen3_moe").set_all(&["policy.lora=(rank: 8)", "policy.optimizer.lr=1", "steps=1"]);
    let first = adapted().run();
    let adapter = first.folder.join("model");
    let from_adapter = || {
        trial("qwen3_moe")
            .set(format!("policy.lora=(adapter: {adapter:?})"))
            .set_all(&["steps=1", "algorithm.entropy_loss.args.entropy_coef=0"])
    };
    let (recorded, _) = from_adapter().record();
    let rollouts = as_rollouts(&recorded.samples);

    let twin = Twin::load(&model_folder("qwen3_moe")).with_adapter(&adapter, 2.0);
    let scores = twin.score(&rollouts, 1.0);
    let terms = scores.iter().zip(&recorded.samples).map(|(scores, sample)| &scores.logprobs * -sample.advantages[0]);
    let expected = twin.gradients(&tch::Tensor::cat(&Vec::from_iter(terms), 0).mean(Kind::Float));
    assert!(expected.contains_key("base_model.model.model.layers.0.mlp.experts.base_layer.lora_A.weight"));
    assert!(relative_error(&recorded.gradients[0], &expected) < TOLERANCE);

    FakeGpu::mock().run_test(|| {
        let in_bf16 = from_adapter().set_all(&IN_BF16).replay(&rollouts).0;
        assert!(relative_error(&in_bf16.gradients[0], &expected) < 0.05);
        assert_sampler_agrees(&from_adapter().set_all(&IN_BF16).run(), 1.03);
    });
}

#[test]
fn adapters_of_experts_are_split_among_ranks_and_resumed() {
    let adapted = || trial("granitemoe").set_all(&["policy.lora=(rank: 2)", "policy.optimizer.lr=1"]);
    let start = adapted().set("steps=0").run().weights();
    let first_step = on_ranks(adapted(), 4).set_all(&["devices.tensor_parallel=2", "steps=1"]);
    first_step.launch().succeeded();
    assert_same_but_for_rounding(&launched(first_step.set("steps=2")), &adapted().run(), &start);
}

#[test]
fn an_adapter_of_one_stack_is_told_from_that_of_the_other() {
    // In this model the stack of gates and ups is square, as it is in Granite 3.1.
    for (target, stack) in [("up_proj", "gate_up_proj"), ("down_proj", "down_proj")] {
        let lora = format!("policy.lora=(rank: 2, target_modules: [{target:?}])");
        let outcome = trial("granitemoe").set_all(&[&lora, "steps=0"]).run();
        let folder = outcome.folder.join("model");
        let stacks =
            Vec::from_iter((0..2).map(|layer| format!("model.layers.{layer}.block_sparse_moe.experts.{stack}")));
        assert_eq!(read_json::<Value>(folder.join("adapter_config.json"))["target_parameters"], json!(stacks));

        let model = architecture(&read_json(model_folder("granitemoe").join("config.json")), &Map::new()).unwrap();
        assert_eq!(Vec::from_iter(tidepool_model::read_adapter(&folder, &model).unwrap().modules), stacks);
    }
}

#[test]
fn a_group_with_no_rate_freezes_the_routers() {
    let frozen = trial("qwen3_moe").set(r#"policy.optimizer.groups=[(roles: ["router"], lr_scale: 0.0)]"#).run();
    for (name, change) in difference(&frozen.weights(), &read_weights(&model_folder("qwen3_moe"))) {
        assert_eq!(change.abs().max().double_value(&[]) == 0.0, name.ends_with("mlp.gate.weight"), "{name}");
    }
}

#[test]
fn load_is_counted_over_the_tokens_that_predict_a_response() {
    let mut sample = Sample::new(vec![7, 7], vec![7, 7, 7, 7]);
    let by_token = [[3, 3], [0, 0], [0, 1], [0, 2], [1, 3]];
    sample.routes = Routes::new(RouteShape { layers: 2, chosen_experts: 1, all_experts: 4 }, by_token.as_flattened());
    let mut metrics = Metrics::default();
    log_expert_load(&[sample], &mut metrics);
    assert_eq!(metrics.get("experts/peak_load/max"), Some(3.0));
    assert_eq!(metrics.get("experts/peak_load/min"), Some(1.0));
    assert_eq!(metrics.get("experts/idle_fraction"), Some(0.25));
}

#[test]
fn groups_that_wait_in_the_buffer_keep_their_routes_across_a_resume() {
    let buffered = || trial("granitemoe").set_all(&["steps=3", "train.prompts_per_step=1"]);
    let broken = buffered();
    broken.run_until(1);
    let resumed = broken.run();
    resumed.assert_same_run(&buffered().run());
    assert!(resumed.metric(2, "experts/peak_load/max") >= 1.0);
}

#[test]
fn qwen3_30b_has_the_size_of_its_release() {
    let config: Value = read_json(fixture("shapes/qwen3_30b_a3b/config.json"));
    assert_eq!(architecture(&config, &Map::new()).unwrap().parameter_count(), 30_532_122_624);
}

#[test]
fn adapters_on_attention_alone_take_no_memory_for_the_experts() {
    let settings = [
        &format!("policy.model={}", fixture("shapes/qwen3_30b_a3b").display()),
        r#"policy.lora=(rank: 128, target_modules: ["q_proj", "v_proj"])"#,
        r#"data.train=["builtin:sums/train.jsonl"]"#,
        "devices=(host_memory: \"100GiB\")",
        "steps=1",
    ];
    let recipe = fixture("../../assets/configs/experts_node.ron");
    let config = tidepool::Config::from_file(&recipe, &settings.map(String::from)).unwrap();
    assert_eq!(tidepool::Plan::new(&config, Some("1xH100")).unwrap().to_json()["fits"], true);
}

#[test]
fn the_balance_loss_has_the_gradient_that_autograd_finds_however_the_batch_is_split() {
    let balanced = || trial("qwen3_moe").set_all(&["steps=1", "algorithm.entropy_loss.args.entropy_coef=0"]);
    let mut rollouts = as_rollouts(&balanced().record().0.samples);
    // With equal rewards, no other loss has a gradient.
    rollouts.iter_mut().for_each(|rollout| rollout.reward = Some(1.0));

    let twin = Twin::load(&model_folder("qwen3_moe"));
    let logprobs = Vec::from_iter(twin.score(&rollouts, 1.0).into_iter().map(|scores| scores.logprobs));
    let of_predictors = |all: &tch::Tensor| {
        let own = |(row, rollout): (tch::Tensor, &Rollout)| {
            row.narrow(0, rollout.prompt_ids.len() as i64 - 1, rollout.completion_ids.len() as i64)
        };
        tch::Tensor::cat(&Vec::from_iter(all.unbind(0).into_iter().zip(&rollouts).map(own)), 0)
    };
    let of_layer = |(probabilities, chosen): &(tch::Tensor, tch::Tensor)| {
        let shares = of_predictors(chosen).view(-1).one_hot(6).to_kind(Kind::Float).mean_dim(0, false, Kind::Float);
        (shares * of_predictors(probabilities).mean_dim(0, false, Kind::Float)).sum(Kind::Float) * 6.0
    };
    let loss = twin.routed.borrow().iter().map(of_layer).sum::<tch::Tensor>() * (0.3 / 2.0);
    // The second term has autograd reach every weight.
    let expected = twin.gradients(&(loss + tch::Tensor::cat(&logprobs, 0).sum(Kind::Float) * 0.0));

    for tokens in [1, 1000] {
        let split = format!("train.micro_batch_tokens={tokens}");
        let (replayed, _) = balanced().set_all(&["train.balance_loss_coef=0.3", &split]).replay(&rollouts);
        let error = relative_error(&replayed.gradients[0], &expected);
        assert!(error < TOLERANCE, "{error}");
    }
}

#[test]
fn the_balance_loss_evens_out_the_load_of_a_sigmoid_router() {
    let settings =
        ["steps=12", "train.balance_loss_coef=10", "policy.optimizer=(lr: 1e-2)", "rollout.max_new_tokens=24"];
    let loads = trial("nemotron_h").set_all(&settings).run().series("experts/peak_load/max");
    assert!(loads[9..].iter().sum::<f64>() < loads[..3].iter().sum::<f64>(), "{loads:?}");
}

#[test]
fn a_balance_loss_that_has_no_routes_to_count_is_refused() {
    let refusal = |model, setting| trial(model).set_all(&["train.balance_loss_coef=0.1", setting]).refusal();
    assert!(refusal("llama", "steps=1").contains("no mixture of experts"));
    assert!(refusal("qwen3_moe", "train.replay_routes=false").contains("this run has none"));
}

#[test]
fn routes_among_more_than_256_experts_are_recorded_and_replayed() {
    let overrides = r#"policy.config_overrides={"num_experts": 300, "moe_intermediate_size": 2}"#;
    let (recorded, outcome) =
        trial("qwen3_next").set_all(&["steps=1", "policy.load_weights=false", overrides]).record();
    assert_trained_as_sampled(&recorded);
    assert_sampler_agrees(&outcome, 1.0 + TOLERANCE);
    let routes = &recorded.samples[0].routes;
    let experts = (0..).map_while(|position| routes.of_token(position)).flat_map(|route| routes.shape().experts(route));
    assert!(experts.max().is_some_and(|highest| (256..300).contains(&highest)));
}

//! What is sampled, and that the trainer agrees with the sampler about it.

use std::collections::HashSet;

use serde_json::Value;
use tch::Tensor;
use tidepool_rollout::{Sampling, sample};

use crate::support::*;

const MISMATCH: &str = "train/token_mult_prob_error";

fn completion_ids(outcome: &Outcome) -> Vec<&Value> {
    outcome.rollouts.iter().map(|rollout| &rollout["completion_ids"]).collect()
}

fn with_long_system_prompt(trial: Trial) -> Trial {
    let template = format!("{}{{{{ messages[-1].content }}}}", "Answer with digits only, and take care. ".repeat(6));
    trial.set_file("data.chat_template", &template)
}

#[test]
fn tokens_are_drawn_in_proportion_from_what_top_k_top_p_and_min_p_keep() {
    tidepool_torch::install_cpu_allocator();
    let probabilities = [0.1_f32, 0.4, 0.2, 0.3];
    let uniforms: Vec<f32> = (0..630).map(|index| (index as f32 + 0.5) / 630.0).collect();
    for (temperature, top_k, top_p, min_p, expected) in [
        (1.0, None, 1.0, 0.0, [63, 252, 126, 189]),
        (1.0, Some(2), 1.0, 0.0, [0, 360, 0, 270]),
        (1.0, Some(99), 0.75, 0.0, [0, 280, 140, 210]),
        (1.0, Some(3), 0.75, 0.0, [0, 360, 0, 270]),
        (1.0, None, 1e-300, 0.0, [0, 630, 0, 0]),
        (1.0, None, 1.0, 0.4, [0, 280, 140, 210]),
        (1.0, Some(3), 0.99, 0.6, [0, 360, 0, 270]),
        (1.0, None, 1.0, 1.0, [0, 630, 0, 0]),
        (0.0, None, 1.0, 0.0, [0, 630, 0, 0]),
    ] {
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            max_new_tokens: 1,
            stop_ids: Vec::new(),
            stop_strings: None,
            alternatives: 0,
        };
        let mut counts = [0; 4];
        for draw in sample(&Tensor::from_slice(&probabilities).log().unsqueeze(0), &[&uniforms], &sampling).unwrap() {
            counts[draw.token as usize] += 1;
            assert!(
                (draw.logprob.exp() - probabilities[draw.token as usize]).abs() < 1e-6
                    && (draw.entropy - 1.279_854).abs() < 1e-5
            );
        }
        assert_eq!(counts, expected, "{sampling:?}");
    }
}

#[test]
fn a_small_cache_few_slots_and_chunked_prompts_change_no_token() {
    let run = |settings: &[&str]| with_long_system_prompt(Trial::new("qwen3")).set("steps=1").set_all(settings).run();
    let ample = run(&[]);
    let longest = ample.rollouts_of(1).iter().map(|rollout| rollout.prompt_ids.len()).max().unwrap();
    assert!(longest > 100, "the prompt should take several chunks");
    let tight = run(&[
        "rollout.decode_slots=6",
        "train.micro_batch_tokens=45",
        &format!("rollout.kv_cache_tokens={}", longest + 14),
    ]);
    assert_eq!(completion_ids(&tight), completion_ids(&ample));
    assert!(Twin::load(&model_folder("qwen3")).largest_gap(&tight.rollouts_of(1), 1.0) < 1e-4);
    assert_ne!(completion_ids(&run(&["seed=1"])), completion_ids(&ample));
}

#[test]
fn the_importance_ratio_is_1_before_any_update() {
    let samplings = ["temperature=0.3", "temperature=1.5", "top_p=0.8", "top_k=20", "min_p=0.3"];
    for (precision, most_mismatch) in [("F32", 1.0001), ("Bf16", 1.05)] {
        for sampling in samplings {
            // At a rate of 0 the second update is also before any change. Its `old` comes from a pass of its own, and
            // so narrow a range would clip any ratio but 1.
            let outcome = Trial::new("llama")
                .set_all(&[
                    "train.updates_per_step=2",
                    "policy.optimizer.lr=0",
                    "algorithm.policy_loss.args.clip_range=1e-9",
                ])
                .set_all(&["rollout.completions_per_prompt=16", "algorithm.entropy_loss.args.entropy_coef=0.01"])
                .set(format!("policy.precision={precision}"))
                .set(format!("rollout.{sampling}"))
                .run();
            assert!(outcome.metric(1, "timing/score_s") > 0.0 && outcome.metric(1, "train/grad_norm") > 0.0);
            assert_eq!(outcome.series("train/clip_fraction"), [0.0; 2], "{precision} {sampling}");
            let mismatches = outcome.series(MISMATCH);
            assert!(
                mismatches.iter().all(|value| (1.0..most_mismatch).contains(value)),
                "{precision} {sampling}: {mismatches:?}"
            );
        }
    }
}

#[test]
fn a_generation_config_changes_no_sampling_setting() {
    let path = |trial: &Trial| trial.path("model/generation_config.json");
    let plain = Trial::of_copy("llama");
    assert_eq!(read_json::<Value>(path(&plain))["temperature"], 0.6);
    std::fs::write(path(&plain), r#"{"eos_token_id": [1, 3]}"#).unwrap();
    assert_eq!(Trial::new("llama").run().rollouts, plain.run().rollouts);
}

#[test]
fn the_mismatch_metric_measures_a_sampler_that_is_wrong() {
    let mut rollouts = Trial::new("llama").set("steps=1").run().rollouts_of(1);
    rollouts.iter_mut().flat_map(|rollout| &mut rollout.logprobs).for_each(|logprob| *logprob -= 0.2);
    let (_, outcome) = Trial::new("llama").set("steps=1").replay(&rollouts);
    assert!((outcome.metric(1, MISMATCH) - 0.2_f64.exp()).abs() < 1e-4);
}

#[test]
fn finished_completions_do_not_count_as_cut_off() {
    // Llama's generation config has two end-of-sequence ids. Qwen2's one is also its padding.
    for (model, own_ids) in [("llama", vec![1, 3]), ("qwen2", vec![297])] {
        let outcome = Trial::new(model)
            .set_all(&["steps=1", "rollout=(prompts_per_step: 16, completions_per_prompt: 256, max_new_tokens: 3, temperature: 5, stop_token_ids: [40])"])
            .run();
        let stop_ids = [own_ids, vec![40]].concat();
        let mut endings = HashSet::new();
        let mut cut_off = 0.0;
        for (line, Rollout { completion_ids: ids, .. }) in outcome.rollouts.iter().zip(outcome.rollouts_of(1)) {
            match ids.iter().position(|id| stop_ids.contains(id)) {
                Some(at) => {
                    assert!(line["finish_reason"] == "stop" && at + 1 == ids.len());
                    endings.insert((ids[at], at));
                }
                None => {
                    assert!(line["finish_reason"] == "length" && ids.len() == 3);
                    cut_off += 1.0;
                }
            }
        }
        assert_eq!(endings.len(), 3 * stop_ids.len(), "each id should have come first, second and at the limit");
        assert_eq!(outcome.metric(1, "train/truncated_fraction"), cut_off / 4096.0);
    }
}

#[test]
fn rows_beyond_the_tokenizer_are_masked_alike_in_sampler_and_trainer() {
    // The head has 338 rows and the tokenizer 298 tokens. So high a temperature would reach the spare rows.
    let outcome =
        Trial::new("qwen2").set_all(&["rollout.temperature=10", "rollout.completions_per_prompt=32", "steps=1"]).run();
    let rollouts = outcome.rollouts_of(1);
    assert_eq!(rollouts.iter().flat_map(|rollout| &rollout.completion_ids).max(), Some(&297));
    assert!(Twin::load(&model_folder("qwen2")).largest_gap(&rollouts, 10.0) < 1e-4);
    assert!(outcome.metric(1, MISMATCH) < 1.0001);
}

#[test]
fn no_cached_prefix_survives_an_update() {
    let outcome = with_long_system_prompt(Trial::new("llama")).set_all(&["steps=20", "policy.optimizer.lr=1e-2"]).run();
    assert!(outcome.series(MISMATCH).iter().all(|&mismatch| mismatch < 1.0001), "{:?}", outcome.series(MISMATCH));
    assert!(outcome.rollouts.iter().all(|rollout| rollout["weight_version"] == rollout["step"].as_u64().unwrap() - 1));
    let drift = Twin::load(&model_folder("llama")).largest_gap(&outcome.rollouts_of(20), 1.0);
    assert!(drift > 1.0, "the weights should have moved far enough for a stale cache to show");
}

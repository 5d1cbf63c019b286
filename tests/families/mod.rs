//! Every registered family, through every feature. Each has a tiny model in `fixtures/models`, under its own name.

mod configs;
mod experts;
mod graph;
mod published;
mod recurrent;
mod windows;

use serde_json::Value;
use tidepool::Library;

use crate::parity::Expected;
use crate::ranks::{PLAIN_DESCENT, on_ranks};
use crate::support::*;

/// The agreement with transformers that a family must reach in f32.
const TOLERANCE: f64 = 1e-4;

/// A fixture for each registered family, and one for the windows that Qwen's own fixtures do not have.
fn models() -> Vec<String> {
    let families = Library::default().families;
    // This name is that of the text model within the fixture `qwen3_5_moe`, and of that fixture's checkpoints.
    let names = families.names().into_iter().filter(|&name| name != "qwen3_5_moe_text");
    names.chain(["qwen2_windowed"]).map(String::from).collect()
}

/// Completions that outgrow the tiny models' windows, and an update that is the gradient itself.
pub fn trial(model: &str) -> Trial {
    Trial::new(model).set_all(&[
        "rollout=(prompts_per_step: 2, completions_per_prompt: 4, max_new_tokens: 12, decode_slots: 4, kv_cache_tokens: 160)",
        "train=(micro_batch_tokens: 64, vocabulary_slice: 128, recompute: false)",
        "rewards.0.args.pattern=\"^[ -O]\"",
        "algorithm.entropy_loss.args.entropy_coef=0.1",
        &format!("policy.optimizer={}", PLAIN_DESCENT.replace("lr: 1.0", "lr: 0.1")),
    ])
}

/// Fails unless `trial` gives the log-probabilities and each tensor's gradient that transformers gave.
pub fn assert_like_transformers(expected: &Expected, replay: impl Fn(Trial) -> Replayed) {
    let model = &expected.model;
    // An entropy bonus makes every completion run.
    let scored = replay(expected.trial().set_all(&["steps=1", "algorithm.entropy_loss.args.entropy_coef=1"]));
    let gap = scored.largest_gap(&expected.rollouts);
    assert!(f64::from(gap) < TOLERANCE, "{model}: a log-probability is off by {gap:e}");

    let mut ours = expected.sample(&replay(expected.trial().set("steps=1")).gradients[0]);
    for (name, gradient) in ours.extract_if(.., |name, _| name.ends_with("e_score_correction_bias")) {
        assert_eq!(gradient.abs().max().double_value(&[]), 0.0, "{name}");
    }
    let theirs = expected.tensors("grad", 0);
    assert!(ours.keys().eq(theirs.keys()), "{model}: {:?}", ours.keys());
    let mut worst: f64 = 0.0;
    for (name, gradient) in &theirs {
        // An expert that no token chose has no gradient.
        let size = gradient.norm().double_value(&[]).max(f64::MIN_POSITIVE);
        let error = (&ours[name] - gradient).norm().double_value(&[]) / size;
        assert!(error < TOLERANCE, "{model}: the gradient of {name} is off by {error:e}");
        worst = worst.max(error);
    }
    eprintln!("{model}: log-probabilities {gap:.1e}, the worst tensor's gradient {worst:.1e}");
}

#[track_caller]
pub fn assert_sampler_agrees(outcome: &Outcome, most_mismatch: f64) {
    for mismatch in outcome.series("train/token_mult_prob_error") {
        assert!(mismatch < most_mismatch, "sampler and trainer differ by a factor of {mismatch}");
    }
    assert!(outcome.series("train/grad_norm").iter().all(|&norm| norm > 0.0));
}

fn sampled(outcome: &Outcome) -> Vec<&Value> {
    outcome.rollouts.iter().map(|rollout| &rollout["completion_ids"]).collect()
}

/// Fails unless both runs sampled the same tokens, and moved each tensor alike from where it was in `start`.
#[track_caller]
pub fn assert_same_but_for_rounding(actual: &Outcome, expected: &Outcome, start: &Tensors) {
    assert_eq!(sampled(actual), sampled(expected));
    let actual = difference(&actual.weights(), start);
    for (name, change) in difference(&expected.weights(), start) {
        let error = (&actual[&name] - &change).norm().double_value(&[]);
        // A change is rounded as its weight is, so a small one is known only roughly.
        let allowed = 1e-3 * change.norm().double_value(&[]) + 1e-6;
        assert!(error < allowed, "{name} is off by {error:e}, where {allowed:e} is allowed");
    }
}

pub fn launched(trial: Trial) -> Outcome {
    trial.launch().succeeded();
    trial.outcome()
}

#[test]
fn every_family_gives_the_logprobs_and_gradients_of_transformers() {
    for model in models() {
        let expected = Expected::of_fixture(&model);
        assert_like_transformers(&expected, |trial| trial.replay(&expected.rollouts).0);
    }
}

#[test]
fn every_family_generates_trains_resumes_exports_and_splits_on_a_cpu_and_on_the_mock_gpu() {
    for model in &models() {
        let plain = trial(model).run();
        assert_sampler_agrees(&plain, 1.0 + TOLERANCE);
        assert_resumes_under_its_least_budget(model, &plain);
        assert_exports_what_it_trained(model, &plain);
        assert_trains_and_merges_adapters(model);

        let start = trial(model).set("steps=0").run().weights();
        // Qwen2's fixture has one key-value head, which no two ranks can split.
        let tensor_parallel = if model == "qwen2" { 1 } else { 2 };
        let split = on_ranks(trial(model), 2 * tensor_parallel)
            .set(format!("devices.tensor_parallel={tensor_parallel}"))
            .set_all(&["devices.context_parallel=2", "devices.shard_weights=true"]);
        assert_same_but_for_rounding(&launched(split), &plain, &start);

        let on_gpu = trial(model);
        let ended = on_gpu.launch_on(&FakeGpu::mock()).succeeded();
        assert!(!ended.stderr.contains("twin replaces it"), "{}", ended.stderr);
        assert_same_but_for_rounding(&on_gpu.outcome(), &plain, &start);
    }
}

fn assert_resumes_under_its_least_budget(model: &str, plain: &Outcome) {
    let tight = with_least_budget(trial(model));
    let budget = plan(&tight).least_budget_bytes() as f64;
    tight.run_until(1);
    let resumed = launched(tight);
    resumed.assert_same_run(plain);
    assert!(resumed.metric(2, "memory/moved_bytes") > 0.0);
    assert!(resumed.metric(2, "memory/peak_bytes") <= budget);
}

/// A run that starts from the export must score the next step's samples as the run that went on did.
fn assert_exports_what_it_trained(model: &str, plain: &Outcome) {
    let shorter = trial(model).set("steps=1").run();
    let from_export = trial(model).set(format!("policy.model={}", shorter.folder.join("model").display()));
    assert_scores_as_sampled(from_export, &plain.rollouts_of(2));
}

fn assert_trains_and_merges_adapters(model: &str) {
    let adapted = trial(model).set_all(&["policy.lora=(rank: 2)", "train.recompute=true", "policy.optimizer.lr=1"]);
    adapted.run_until(1);
    let merged = adapted.path("merged");
    let mut options = tidepool::ExportOptions::default();
    options.merge = true;
    tidepool::export(&adapted.path("out"), &merged, &options).unwrap();
    let outcome = adapted.run();
    assert_sampler_agrees(&outcome, 1.0 + TOLERANCE);
    assert_scores_as_sampled(trial(model).set(format!("policy.model={}", merged.display())), &outcome.rollouts_of(2));
}

pub fn assert_scores_as_sampled(trial: Trial, rollouts: &[Rollout]) {
    let (replayed, _) = trial.set("steps=1").replay(rollouts);
    assert!(f64::from(replayed.largest_gap(rollouts)) < TOLERANCE);
}

#[test]
fn every_family_is_close_to_transformers_in_bf16_on_the_mock_gpu() {
    FakeGpu::mock().run_test(|| {
        // Rounding changes a router's choice, so `experts` compares those on fixed routes.
        let is_tested_elsewhere = |model: &str| MODELS.contains(&model) || experts::MIXTURES.contains(&model);
        for model in models().iter().filter(|model| !is_tested_elsewhere(model)) {
            let expected = Expected::of_fixture(model);
            let in_bf16 = ["devices.kind=Cuda", "policy.precision=Bf16", "steps=1"];
            let (replayed, _) = expected.trial().set_all(&in_bf16).replay(&expected.rollouts);
            let error = relative_error(&expected.sample(&replayed.gradients[0]), &expected.tensors("grad", 0));
            assert!(error < 0.05, "{model}: the gradient is off by {error:e}");
            assert_sampler_agrees(&trial(model).set_all(&in_bf16).run(), 1.03);
        }
    });
}

#[test]
fn adapters_of_fused_projections_are_split_and_saved_section_by_section() {
    let adapted = || trial("phi3").set_all(&["policy.lora=(rank: 2)", "policy.optimizer.lr=1"]);
    let start = adapted().set("steps=0").run().weights();
    let split = on_ranks(adapted(), 4).set("devices.tensor_parallel=2");
    // The second launch resumes from what four ranks have written of each factor.
    let first_step = split.set("steps=1");
    first_step.launch().succeeded();
    assert_same_but_for_rounding(&launched(first_step.set("steps=2")), &adapted().run(), &start);
}

#[test]
#[ignore = "needs transformers and PEFT; run it with ./x parity"]
fn transformers_and_peft_load_what_each_family_exports() {
    let checker = Trial::new("llama");
    let mut kept = Vec::new();
    let mut paths = Vec::new();
    for model in models() {
        for lora in ["policy.lora=None", "policy.lora=(rank: 2)"] {
            let run =
                |steps: u64| trial(&model).set(lora).set("policy.optimizer.lr=0.5").set(format!("steps={steps}")).run();
            let outcomes = [run(1), run(2)];
            paths.extend([outcomes[0].folder.join("model"), outcomes[1].folder.join("rollouts.jsonl")]);
            kept.push(outcomes);
        }
    }
    checker.python("check_export.py", &Vec::from_iter(paths.iter().map(|path| path.to_str().unwrap())));
}

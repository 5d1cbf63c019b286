//! Partial rollouts: rounds that end before all their groups are whole.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tidepool::algorithm::Sample;
use tidepool::experience::{Samples, WaitingGroup};
use tidepool::prelude::*;

use crate::ranks::on_ranks;
use crate::support::*;

const GROUPS_PER_STEP: usize = 4;
const GROUP_SIZE: usize = 4;
const DYNAMIC: &str = "algorithm.group_filter.name=dynamic_sampling";
/// No update of this size changes an f32 weight.
const FROZEN: &str = "policy.optimizer=(kind: Sgd, lr: 1e-30)";

/// About one token in fifteen ends a completion, so lengths run from 1 to the limit.
fn ragged(model: &str) -> Trial {
    let stop_ids = Vec::from_iter(200..220);
    let settings = ["steps=6", "rollout.max_new_tokens=60", "data.shuffle=false", "policy.optimizer.lr=1e-2"];
    Trial::new(model).set_all(&settings).set(format!("rollout.stop_token_ids={stop_ids:?}"))
}

fn partial(model: &str) -> Trial {
    ragged(model).set("rollout.partial=()")
}

/// The versions that sampled a logged completion, one for each token.
fn token_versions(line: &Value) -> Vec<usize> {
    let spans: Vec<(usize, usize)> = serde_json::from_value(line["token_versions"].clone()).unwrap();
    spans.into_iter().flat_map(|(version, tokens)| std::iter::repeat_n(version, tokens)).collect()
}

/// Each prompt's completions, in whichever step they were trained on.
fn completions_by_prompt(outcome: &Outcome) -> BTreeMap<String, Vec<&Value>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for line in &outcome.rollouts {
        all.entry(line["prompt"].to_string()).or_default().push(&line["completion_ids"]);
    }
    all
}

/// Both runs have frozen weights, so where a round ends must not change what a prompt gets.
#[track_caller]
fn assert_same_completions(actual: &Outcome, expected: &Outcome) {
    assert!(actual.series("sample/stale_token_fraction").iter().any(|&share| share > 0.0));
    let expected = completions_by_prompt(expected);
    let mut shared = completions_by_prompt(actual);
    shared.retain(|prompt, _| expected.contains_key(prompt));
    assert!(shared.len() >= expected.len() - GROUPS_PER_STEP);
    assert!(shared.iter().all(|(prompt, completions)| *completions == expected[prompt]));
}

#[test]
fn each_token_has_the_log_probability_of_the_weights_that_sampled_it() {
    let outcome = partial("llama").set_all(&["checkpoint.every_steps=1", "checkpoint.keep=0"]).run();
    let folder_of = |version| match version {
        0 => model_folder("llama"),
        step => outcome.folder.join(format!("checkpoints/step_{step}/policy")),
    };
    let twins = Vec::from_iter((0..6).map(|version| Twin::load(&folder_of(version))));
    let mut num_mixed = 0;
    for line in &outcome.rollouts {
        let rollout: Rollout = serde_json::from_value(line.clone()).unwrap();
        let versions = token_versions(line);
        assert!(versions.len() == rollout.logprobs.len() && line["weight_version"] == versions[0]);
        num_mixed += usize::from(versions.first() != versions.last());
        let mut by_version = BTreeMap::new();
        for (at, (&version, &logged)) in versions.iter().zip(&rollout.logprobs).enumerate() {
            let scores = by_version
                .entry(version)
                .or_insert_with(|| twins[version].score(std::slice::from_ref(&rollout), 1.0).remove(0));
            assert!((scores.logprobs.double_value(&[at as i64]) - f64::from(logged)).abs() < 1e-4);
        }
    }
    assert!(num_mixed >= 5, "{num_mixed}");
    let is_far_from_1 = |key| outcome.series(key).iter().any(|value| (value - 1.0).abs() > 1e-3);
    assert!(is_far_from_1("train/token_mult_prob_error"), "the weights have moved");
    assert!(is_far_from_1("actor/importance_weight"), "the loss corrects for that");
}

#[test]
fn no_row_is_lost_and_no_token_is_staler_than_the_bound() {
    for bound in [1, 2] {
        let trial = partial("llama").set("steps=12").set(format!("rollout.partial.max_staleness={bound}"));
        let samples = Arc::new(Mutex::new(Vec::<Sample>::new()));
        let seen = samples.clone();
        let watch = move |batch: Single<&Samples, Added<Samples>>| seen.lock().unwrap().extend_from_slice(batch.all());
        let mut app = trial
            .try_run_with(|app| {
                app.add_systems(Update, watch.in_set(AdvanceSystems::Record));
            })
            .unwrap();
        let outcome = trial.outcome();
        assert_eq!(outcome.series("sample/groups"), [GROUPS_PER_STEP as f64; 12]);
        assert_eq!(outcome.series("sample/dropped_groups"), [0.0; 12]);
        let drift = outcome.series("sample/model_version_drift/max");
        assert_eq!(drift.into_iter().fold(0.0, f64::max), f64::from(bound));
        let has_versions = |one: &Sample| one.versions.iter().map(|span| span.tokens).sum::<usize>() == one.mask.len();
        assert!(samples.lock().unwrap().iter().all(has_versions));
        assert!(outcome.series("train/truncated_fraction").iter().any(|&share| share > 0.0), "the longest are kept");

        let rows = std::fs::read_to_string(fixture("../../assets/data/sums/train.jsonl")).unwrap();
        let prompt_of = |row| serde_json::from_str::<Value>(row).unwrap()["prompt"].clone();
        let mut taken = Vec::from_iter(rows.lines().take(13 * GROUPS_PER_STEP).map(prompt_of));
        let mut found = Vec::from_iter(outcome.rollouts.iter().step_by(GROUP_SIZE).map(|line| line["prompt"].clone()));
        let world = app.world_mut();
        found.extend(world.query::<&WaitingGroup>().iter(world).map(|group| taken[group.position as usize].clone()));
        taken.sort_by_key(Value::to_string);
        found.sort_by_key(Value::to_string);
        assert_eq!(found, taken);
    }
}

#[test]
fn a_completion_goes_on_as_if_it_had_never_waited_in_every_kind_of_cache() {
    for model in ["gemma3_text", "qwen3_5", "qwen3_moe"] {
        let trial = || partial(model).set_all(&["steps=3", FROZEN]);
        let crowded = trial().set_all(&["rollout.decode_slots=10", "rollout.kv_cache_tokens=300"]).run();
        assert_same_completions(&crowded, &trial().set("rollout.partial.extra_prompts=1").run());
        // Stitched routes that did not suit their tokens would show here.
        assert!(crowded.metric(3, "train/token_mult_prob_error") < 1.0001, "{model}");
    }
}

#[test]
fn a_stopped_run_resumes_to_the_bit() {
    for settings in [&["steps=4"][..], &["steps=4", DYNAMIC, "rewards.0.args.pattern=^[0-9a-f]"]] {
        let broken = partial("qwen3_moe").set_all(settings);
        (1..4).for_each(|step| broken.run_until(step));
        broken.run().assert_same_run(&partial("qwen3_moe").set_all(settings).run());
    }
}

#[test]
fn a_branch_that_samples_otherwise_starts_the_waiting_groups_anew_and_skips_no_row() {
    let origin = partial("llama").set("steps=1").run();
    let from = format!("checkpoint.resume=Branch({:?})", origin.folder.join("checkpoints/step_1"));
    let stale_share = |setting: &str| {
        let branch = partial("llama").set_all(&["steps=2", &from, setting]).run();
        let rows_read = std::fs::read_to_string(branch.folder.join("checkpoints/step_2/state/data_position.ron"));
        assert_eq!(rows_read.unwrap(), format!("({})", 3 * GROUPS_PER_STEP));
        branch.metrics.last().unwrap()["sample/stale_token_fraction"].as_f64().unwrap()
    };
    assert!(stale_share("policy.optimizer.lr=1e-3") > 0.0);
    assert_eq!(["seed=5", "rollout.max_new_tokens=3"].map(stale_share), [0.0; 2]);
}

#[test]
fn dynamic_sampling_replaces_groups_within_one_round_however_long_rewards_take() {
    let trial = |delay: f64| {
        let code = format!(
            "import random, time\n\
             def reward(solution_str, ground_truth):\n    \
                 time.sleep(random.random() * {delay})\n    \
                 return float(len(solution_str) % 7 == 0)\n"
        );
        partial("llama").set_all(&["steps=3", DYNAMIC]).python_reward(&code, "")
    };
    let prompt = trial(0.0).run();
    assert_eq!(prompt.series("sample/rounds"), [1.0; 3]);
    assert_eq!(prompt.series("sample/groups"), [GROUPS_PER_STEP as f64; 3]);
    assert_eq!(prompt.series("sample/dynamic_sampling_num_discarded_valid_samples"), [0.0; 3]);
    assert!(prompt.rollouts.len() >= 18 * GROUP_SIZE, "many groups are replaced");
    trial(0.01).run().assert_same_run(&prompt);

    let on_policy = trial(0.0).set("rollout.partial.extra_prompts=0").run();
    assert_eq!(on_policy.series("sample/groups"), [GROUPS_PER_STEP as f64; 3]);
    assert_eq!(on_policy.series("sample/model_version_drift/max"), [0.0; 3]);

    // A failure scores the worst of its round, which is known only once the round has ended.
    let fragile = "def reward(solution_str, ground_truth):\n    \
                   return float(1 // (len(solution_str) % 5) > 0)\n";
    let fragile = partial("llama").set_all(&["steps=3", DYNAMIC]).python_reward(fragile, "");
    let fragile = fragile.set("rewards.0.max_failure_rate=0.99").run();
    assert_eq!(fragile.series("sample/groups"), [GROUPS_PER_STEP as f64; 3]);
    assert!(fragile.series("sample/rounds").iter().any(|&rounds| rounds > 1.0));

    let hopeless = ["steps=1", DYNAMIC, "rewards.0.args.pattern=.*", "algorithm.group_filter.args.max_gen_batches=2"];
    let hopeless = partial("llama").set_all(&hopeless).run();
    assert_eq!((hopeless.metric(1, "sample/groups"), hopeless.rollouts.len()), (0.0, 12 * GROUP_SIZE));
}

#[test]
fn ranks_share_what_they_leave_unfinished() {
    let trial = || partial("llama").set_all(&["steps=4", FROZEN, "rollout.partial.max_staleness=2"]);
    let alone = trial().run();
    let finish = |trial: Trial| {
        trial.launch().succeeded();
        let outcome = trial.outcome();
        assert_eq!(outcome.series("sample/groups"), [GROUPS_PER_STEP as f64; 4]);
        assert!(outcome.series("sample/model_version_drift/max").iter().all(|&drift| drift <= 2.0));
        outcome
    };
    assert_same_completions(&finish(on_ranks(trial(), 2)), &alone);
    let ahead = on_ranks(trial(), 2).set_all(&["devices.generation_ranks=1", "sync.asynchronous=true"]);
    assert_same_completions(&finish(ahead), &alone);
    // Only one of two ranks that generate together has the rewards, so this takes further rounds.
    let split = ["devices.tensor_parallel=2", DYNAMIC, "rewards.0.args.pattern=^[0-9a-f]"];
    let split = finish(on_ranks(trial(), 2).set_all(&split));
    assert!(split.series("sample/rounds").iter().any(|&rounds| rounds > 1.0));
}

#[test]
fn the_mock_gpu_gives_the_completions_of_a_cpu() {
    let trial = || partial("qwen3").set_all(&["steps=2", FROZEN, "rollout.max_new_tokens=24"]);
    let on_mock = trial();
    on_mock.launch_on(&FakeGpu::mock()).succeeded();
    assert_same_completions(&on_mock.outcome(), &trial().run());
}

#[test]
fn fewer_slots_stand_idle_and_a_plan_says_so() {
    let slots = "rollout.decode_slots=16";
    let idle_share =
        |trial: Trial| trial.set(slots).run().series("timing/idle_slot_fraction").iter().sum::<f64>() / 6.0;
    assert!(idle_share(ragged("llama")) > 0.5 && idle_share(partial("llama")) < 0.3);
    let even = Trial::new("llama").set("rollout.max_new_tokens=1").run();
    assert_eq!(even.series("timing/idle_slot_fraction"), [0.0; 2]);

    let trial = ragged("llama");
    let plan = |options: &str| {
        let model = model_folder("llama");
        trial.tidepool(&format!("plan config.ron --set policy.model={} --set {slots} {options}", model.display()))
    };
    let options = "--set rollout.max_new_tokens=200 --median-length 20";
    let json: Value = serde_json::from_str(&plan(&format!("{options} --json")).succeeded().stdout).unwrap();
    let of = |rounds: &str, key: &str| json["estimate"]["uneven_lengths"][rounds][key].as_f64().unwrap();
    assert!(of("whole", "idle_slot_fraction") > 0.6 && of("partial", "idle_slot_fraction") < 0.4, "{json}");
    assert!(plan(options).succeeded().stdout.contains("with --set 'rollout.partial=()'"));
    plan("--median-length 13").said(2, &["--median-length", "(12)"]);
}

#[test]
fn settings_that_would_drop_long_completions_or_go_uncorrected_are_refused() {
    for (settings, words) in [
        (&["rollout.partial.extra_prompts=5"][..], "at most `rollout.prompts_per_step` (4)"),
        (&["rollout.partial.extra_prompts=0"], "only with `dynamic_sampling`"),
        (&["rollout.partial.max_staleness=0"], "must be from 1"),
        (&["train.prompts_per_step=2"], "each round is for one step"),
        (&["algorithm.advantage.name=remax"], "greedy baseline"),
        (&["algorithm.sample_strategy.name=staleness_control"], "would drop the longest"),
        (&["algorithm.seq_logprob_error_threshold=2"], "would leave out the longest"),
        (&["algorithm.name=opmd", "algorithm.importance_sampling.name=none"], "nothing would correct"),
        (&["algorithm.importance_sampling.name=none", "algorithm.old_logprobs=Trainer"], "nothing would correct"),
        (&[DYNAMIC, "algorithm.group_filter.args.batch_multiplier=2"], "extra_prompts"),
        (&[DYNAMIC, "algorithm.group_filter.args.max_gen_batches=1000000"], "at most 131072"),
        (&["vllm.urls=[\"http://127.0.0.1:1\"]"], "built-in engine"),
        (&["environment=(name: \"python\")"], "an episode cannot wait"),
    ] {
        let trial = partial("llama").set_all(settings);
        let message = match Config::from_file(&trial.path("config.ron"), &trial.overrides) {
            Ok(_) => trial.refusal(),
            Err(error) => format!("{error:#}"),
        };
        assert!(message.contains(words), "{message}");
    }
}

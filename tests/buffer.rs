//! What a step takes from the experience buffer, and how it goes through it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tidepool::experience::Updates;
use tidepool::prelude::*;

use crate::support::*;

const DYNAMIC: &str = "algorithm.group_filter.name=dynamic_sampling";

#[test]
fn dynamic_sampling_fills_a_batch_with_groups_whose_unshaped_rewards_differ() {
    let settings = [
        "steps=1",
        "rewards.0.args.pattern=^[0-9]",
        "algorithm.reward_shaping.name=stop_properly",
        "algorithm.reward_shaping.args.stop_properly_penalty_coef=0.5",
    ];
    let (Replayed { samples, .. }, outcome) = Trial::new("qwen3").set(DYNAMIC).set_all(&settings).record();
    let rollouts = outcome.rollouts_of(1);
    let varied =
        Vec::from_iter(rollouts.chunks(4).filter(|group| group.iter().any(|one| one.reward != group[0].reward)));
    assert!(
        outcome.metric(1, "sample/rounds") > 1.0 && rollouts.len() as f64 == 16.0 * outcome.metric(1, "sample/rounds")
    );
    assert!(
        samples
            .iter()
            .map(|sample| &sample.response)
            .eq(varied[..4].iter().flat_map(|group| *group).map(|one| &one.completion_ids))
    );
    assert_eq!(
        outcome.metric(1, "sample/dynamic_sampling_num_discarded_valid_samples"),
        4.0 * (varied.len() - 4) as f64
    );
    assert_eq!(BTreeSet::from_iter(rollouts.iter().map(|one| one.group)).len(), rollouts.len() / 4);
}

#[test]
fn dynamic_sampling_that_runs_out_of_rounds_trains_on_what_it_has_and_says_so() {
    let trial = |pattern| {
        Trial::new("qwen3").set_all(&[DYNAMIC, "steps=1", "algorithm.group_filter.args.max_gen_batches=3", pattern])
    };
    let short = trial("rewards.0.args.pattern=^[n-s]");
    let empty = trial("rewards.0.args.pattern=.*");
    short.launch().said(0, &["after 3 round(s) only", "of 4 groups have rewards that differ; training on those"]);
    empty.launch().said(0, &["only 0 of 4"]);
    let short = short.outcome();
    assert!((1.0..4.0).contains(&short.metric(1, "sample/groups")) && short.metric(1, "train/grad_norm") > 0.0);
    assert_eq!(relative_error(&empty.outcome().weights(), &read_weights(&model_folder("qwen3"))), 0.0);
}

#[test]
fn a_round_can_last_several_steps_until_it_is_too_stale_and_survives_a_resume() {
    let trial = |strategy: &str| {
        let sizes = ["steps=6", "rollout.prompts_per_step=8", "train.prompts_per_step=2", "policy.optimizer.lr=1e-2"];
        Trial::new("llama").set_all(&sizes).set(format!("algorithm.sample_strategy={strategy}"))
    };
    let patient = trial("(name: \"default\")").run();
    assert_eq!(patient.series("sample/model_version_drift/max"), [0.0, 1.0, 2.0, 3.0, 0.0, 1.0]);
    assert!(
        patient.series("train/clip_fraction")[1..4].iter().any(|&share| share > 0.0),
        "ratios start from the sampler"
    );
    let strict = || trial("(name: \"staleness_control\", args: (max_staleness: 1))");
    let broken = strict();
    let unbroken = strict().run();
    assert_eq!(unbroken.series("sample/model_version/min"), [0.0, 0.0, 2.0, 2.0, 4.0, 4.0]);
    assert_eq!(unbroken.series("sample/dropped_groups"), [0.0, 0.0, 4.0, 0.0, 4.0, 0.0]);
    (1..6).for_each(|step| broken.run_until(step));
    broken.run().assert_same_run(&unbroken);
}

#[test]
fn each_epoch_sees_every_sample_once_and_ratios_start_from_the_steps_first_weights() {
    let trial = |shuffle| {
        Trial::new("llama").set_all(&[
            KL_LOSS,
            "steps=1",
            "rollout.prompts_per_step=6",
            "train=(epochs: 3, updates_per_step: 2)",
            shuffle,
        ])
    };
    for (shuffle, varies) in [("train.shuffle=false", false), ("train.shuffle=true", true)] {
        let rows = Arc::new(Mutex::new(Vec::new()));
        let seen = rows.clone();
        let watch = move |updates: Single<&Updates, Added<Updates>>| {
            seen.lock().unwrap().extend(updates.all.iter().map(|update| BTreeSet::from_iter(update.rows.clone())))
        };
        let outcome = trial(shuffle).run_with(|app| {
            app.add_systems(Update, watch.in_set(AdvanceSystems::Record));
        });
        let rows = rows.lock().unwrap();
        assert!(
            rows.len() == 6
                && rows.chunks(2).all(|epoch| epoch[0].len() == 12 && epoch[0].union(&epoch[1]).count() == 24)
        );
        assert_eq!(BTreeSet::from_iter(&*rows).len() > 2, varies);
        // Were the old log-probabilities taken again, or lost for the first update, these would not hold.
        assert!(
            outcome.metric(1, "train/token_mult_prob_error") < 1.0001 && outcome.metric(1, "train/clip_fraction") > 0.0
        );
    }
}

#[test]
fn raft_trains_on_each_groups_best_and_mixing_adds_demonstrations() {
    let (Replayed { samples, .. }, outcome) = Trial::new("qwen3").set_all(&["steps=1", "algorithm.name=raft"]).record();
    let varied = (4.0 * (1.0 - outcome.metric(1, "train/zero_variance_fraction"))) as usize;
    assert!(varied > 0 && samples.len() == varied && samples.iter().all(|sample| sample.reward == 1.0));

    let trial = || {
        let mixing = [
            "algorithm.name=mix",
            "data.expert=builtin:sums/demonstrations.jsonl",
            "algorithm.sample_strategy.args.expert_data_ratio=0.2",
        ];
        Trial::new("qwen3").set_all(&mixing).set_all(&[
            "steps=8",
            "algorithm.policy_loss.args.mu=0.5",
            "policy.optimizer.lr=1e-2",
        ])
    };
    let (Replayed { samples, .. }, unbroken) = trial().record();
    assert_eq!((samples.len(), samples.iter().filter(|sample| sample.is_expert).count()), (20, 4));
    assert!(unbroken.metric(8, "actor/expert/sft_loss") < unbroken.metric(1, "actor/expert/sft_loss") - 1.0);
    let broken = trial();
    broken.run_until(3);
    broken.run().assert_same_run(&unbroken);
}

#[test]
fn a_completion_that_the_trainer_would_not_have_sampled_is_left_out() {
    let mut rollouts = Trial::new("llama").set("steps=1").run().rollouts_of(1);
    rollouts[1].logprobs.iter_mut().for_each(|logprob| *logprob -= 1.0);
    let (Replayed { samples, .. }, outcome) =
        Trial::new("llama").set_all(&["steps=1", "algorithm.seq_logprob_error_threshold=2"]).replay(&rollouts);
    assert!(
        outcome.metric(1, "sample/excluded_samples") == 1.0
            && samples.iter().all(|sample| sample.response != rollouts[1].completion_ids)
    );
}

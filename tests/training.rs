//! Whole runs: that they learn, what they skip, and what they log.

use tch::{Kind, Tensor};
use tidepool::prelude::*;

use crate::support::*;

const HELD_OUT: &str = "data.eval=builtin:sums/eval.jsonl";

fn group(group: usize, rewards: [f64; 3]) -> [Rollout; 3] {
    let first = 20 + 10 * group as u32;
    [0, 1, 2]
        .map(|member| Rollout::new(group, &[first; 5], (first + member..first + 6).collect(), rewards[member as usize]))
}

#[test]
fn reward_rises_in_both_precisions() {
    for precision in ["F32", "Bf16"] {
        let outcome = Trial::new("qwen3")
            .set_all(&[
                "steps=25",
                "rewards.0.args.pattern=^[0-9]",
                "rollout.max_new_tokens=2",
                "rollout.completions_per_prompt=32",
            ])
            .set_all(&[
                "policy.optimizer.lr=1e-2",
                "eval.temperature=1",
                HELD_OUT,
                &format!("policy.precision={precision}"),
            ])
            .run();
        let before = outcome.metric(0, "eval/regex");
        let after = outcome.metric(25, "eval/regex");
        assert!(before < 0.2 && after > 0.8, "{precision}: from {before} to {after}");
    }
}

#[test]
fn small_updates_add_up_in_bf16_as_in_f32() {
    let [exact, rounded] = ["F32", "Bf16"].map(|precision| {
        let trial = Trial::new("llama").set_all(&[
            "steps=100",
            "policy.optimizer.lr=1e-6",
            &format!("policy.precision={precision}"),
        ]);
        difference(&trial.replay(&group(0, [0.0, 1.0, 0.3])).1.weights(), &read_weights(&model_folder("llama")))
    });
    let largest = exact.values().map(|moved| moved.abs().max().double_value(&[])).fold(0.0, f64::max);
    assert!((0.9e-4..1.5e-4).contains(&largest), "{largest}");
    // Each update is about the sign of the gradient, which bf16 flips where the gradient is near 0.
    assert!(relative_error(&rounded, &exact) < 0.2, "{}", relative_error(&rounded, &exact));
}

#[test]
fn the_reference_is_loaded_only_when_used() {
    for (setting, expected) in
        [(KL_LOSS, 1), ("algorithm.kl_loss.name=none", 0), ("algorithm.kl_loss=(args: (kl_coef: 0))", 0)]
    {
        let mut app = Trial::new("llama").set(setting).try_run_with(|_| {}).unwrap();
        assert_eq!(app.world_mut().query::<&Reference>().iter(app.world()).count(), expected, "{setting}");
    }
}

#[test]
fn the_kl_loss_is_to_the_first_weights() {
    let rollouts = group(0, [0.0, 1.0, 0.3]);
    let trial = |steps| Trial::new("qwen3").set_all(&[KL_LOSS, "policy.optimizer.lr=1e-2", steps]);
    let (_, after_one) = trial("steps=1").replay(&rollouts);
    // With equal rewards the KL term is all that remains.
    let (_, idle) = trial("steps=1").replay(&group(0, [1.0; 3]));
    assert_eq!((idle.metric(1, "train/kl"), idle.metric(1, "train/grad_norm")), (0.0, 0.0));

    let policy = Twin::load(&after_one.folder.join("model"));
    let reference = Twin::load(&model_folder("qwen3"));
    let logprobs = |twin: &Twin| {
        Tensor::cat(&twin.score(&rollouts, 1.0).into_iter().map(|one| one.logprobs).collect::<Vec<_>>(), 0)
    };
    let current = logprobs(&policy);
    let frozen = logprobs(&reference).detach();
    let kl = ((&frozen - &current).exp() - 1.0 + &current - &frozen).mean(Kind::Float);
    let (with_kl, outcome) = trial("steps=2").replay(&rollouts);
    assert!((outcome.metric(2, "train/kl") / kl.double_value(&[]) - 1.0).abs() < 1e-4);

    let restarted =
        Trial::new("qwen3").set("steps=1").set(format!("policy.model={}", after_one.folder.join("model").display()));
    let kl_gradient = difference(&with_kl.gradients[1], &restarted.replay(&rollouts).0.gradients[0]);
    assert!(relative_error(&kl_gradient, &policy.gradients(&(kl * 0.1))) < 1e-4);
}

#[test]
fn completions_without_a_gradient_are_not_run_but_still_count() {
    let varied = group(0, [0.0, 1.0, 0.3]);
    let equal = group(1, [0.9; 3]);
    let replay = |rollouts: &[Rollout]| Trial::new("llama").set("steps=1").replay(rollouts);
    let (alone, _) = replay(&varied);
    let (both, outcome) = replay(&[varied.clone(), equal].concat());
    assert_eq!(both.logprobs.len(), 3);
    assert_eq!(outcome.metric(1, "train/zero_variance_fraction"), 0.5);
    let halved = alone.gradients[0].iter().map(|(name, gradient)| (name.clone(), gradient / 2)).collect();
    assert!(relative_error(&both.gradients[0], &halved) < 1e-5);

    // One with no reward leaves both the baseline and the denominator.
    let unscored = Rollout { reward: None, ..varied[0].clone() };
    assert!(relative_error(&replay(&[&[unscored], &varied[..]].concat()).0.gradients[0], &alone.gradients[0]) < 1e-6);
}

#[test]
fn the_optimizer_steps_even_when_nothing_is_run() {
    let trial =
        Trial::new("llama").set_all(&["rewards.0.args.pattern=.*", "policy.optimizer=(lr: 0.1, weight_decay: 0.5)"]);
    let outcome = trial.run();
    assert_eq!((outcome.series("train/grad_norm"), outcome.series("train/loss")), (vec![0.0; 2], vec![0.0; 2]));
    assert!(outcome.metric(2, "train/token_mult_prob_error") < 1.0001);
    let decayed =
        read_weights(&model_folder("llama")).into_iter().map(|(name, weight)| (name, weight * 0.95 * 0.95)).collect();
    assert!(relative_error(&outcome.weights(), &decayed) < 1e-6);
}

#[test]
fn only_later_updates_of_a_step_need_a_pass_for_old_logprobs() {
    let run = |updates: &str| Trial::new("llama").set_all(&["policy.optimizer.lr=3e-2", updates]).run();
    let single = run("train.updates_per_step=1");
    let several = run("train.updates_per_step=3");
    assert!(single.metrics[1].get("timing/score_s").is_none() && single.metric(1, "train/clip_fraction") == 0.0);
    assert!(several.metric(1, "timing/score_s") > 0.0 && several.metric(1, "train/clip_fraction") > 0.05);
    assert!(several.metric(1, "train/token_mult_prob_error") < 1.0001);
    assert_eq!(several.rollouts.last().unwrap()["weight_version"], 3);
}

#[test]
fn a_gradient_that_is_not_finite_skips_the_update_and_leaves_no_trace() {
    struct Poison(Entity);
    fn poison_first_step(mut jobs: Query<&mut Job, Added<Job>>, updates: Query<&Gradients>, step: Single<&Step>) {
        for mut job in jobs.iter_mut().filter(|job| job.phase == "train" && step.number == 1) {
            let gradient = updates.get(job.subject.unwrap()).unwrap().0.get(Shard::Layer(1));
            job.stages.push(Stage::new(Poison(gradient)).needs(Access::Write, [gradient]));
        }
    }
    for bad in [f64::NAN, f64::INFINITY] {
        let outcome = Trial::new("llama").run_with(|app| {
            app.add_systems(Update, poison_first_step.in_set(AdvanceSystems::Record));
            app.register_kernel(move |&Poison(gradient), context| {
                context.tensor_mut(gradient).map(|all| drop(all.get(7).fill_(bad)))
            });
        });
        assert_eq!(outcome.series("train/skipped_updates"), [1.0, 0.0]);
        assert!(
            outcome.metrics[1]["train/grad_norm"].is_null() && outcome.rollouts.last().unwrap()["weight_version"] == 0
        );
        let (_, fresh) = Trial::new("llama").set("steps=1").replay(&outcome.rollouts_of(2));
        assert_eq!(relative_error(&outcome.weights(), &fresh.weights()), 0.0);
    }
}

#[test]
fn the_run_folder_has_the_documented_keys() {
    let outcome =
        Trial::new("qwen2").set_all(&["steps=3", KL_LOSS, HELD_OUT, "eval.every_steps=2", "log.rollouts=Sample"]).run();
    let manual = concat!(include_str!("../docs/run-folder.md"), include_str!("../docs/metrics.md"));
    for key in outcome.metrics.iter().chain(&outcome.rollouts).flat_map(|line| line.as_object().unwrap().keys()) {
        let is_phase_peak = key.starts_with("memory/") && key.ends_with("_peak_bytes");
        let name = if is_phase_peak {
            "memory/<phase>_peak_bytes".into()
        } else {
            key.replace("regex", "<name>")
                .replace("timing/setup/", "")
                .replace("source/eval/rewards/<name>", "source/<source>/…")
                .replace("source/eval/accuracy", "source/<source>/…")
                .replace("source/eval/reward", "source/<source>/…")
        };
        let families = key.match_indices('/').map(|(end, _)| format!("{}/…", &key[..end]));
        assert!(families.chain([name]).any(|name| manual.contains(&format!("`{name}`"))), "{key} is not in the manual");
    }
    for key in manual.split('`').filter(|key| key.starts_with("train/")).chain([
        "rewards/regex",
        "timing/step_s",
        "memory/peak_bytes",
    ]) {
        let is_only_in_f16 = key == "train/loss_scale";
        assert_eq!(outcome.metrics[3][key].is_number(), !is_only_in_f16, "{key}");
    }
    assert!(
        outcome.metric(0, "timing/setup/total_setup_time_s") > outcome.metric(0, "timing/setup/policy_init_time_s")
    );
    let evaluated: Vec<_> =
        outcome.metrics.iter().filter(|line| line["eval/reward"].is_number()).map(|line| &line["step"]).collect();
    assert_eq!(evaluated, [0, 2, 3]);
    assert_eq!(outcome.rollouts.len(), 3 * 4);
    assert!(!Trial::new("qwen2").set("log.rollouts=Off").run().folder.join("rollouts.jsonl").exists());
}

#[test]
fn each_step_takes_the_next_prompts_and_evaluation_changes_nothing() {
    let trial = || Trial::new("llama").set_all(&["data.shuffle=false", "steps=3"]);
    let plain = trial().run();
    let evaluated = trial().set_all(&[HELD_OUT, "eval=(every_steps: 1, temperature: 1, max_new_tokens: 2)"]).run();
    assert_eq!(plain.rollouts, evaluated.rollouts);
    let prompts =
        |outcome: &Outcome| outcome.rollouts.iter().map(|line| line["prompt_ids"].clone()).collect::<Vec<_>>();
    assert_eq!(prompts(&plain), prompts(&trial().set_all(&["steps=1", "rollout.prompts_per_step=12"]).run()));
}

#[test]
fn one_micro_batch_makes_a_layers_gradient_only_when_its_backward_pass_gets_there() {
    use tidepool::prelude::{Added, IntoScheduleConfigs, Job, Query, TickSystems, Update};

    let stage_names = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = stage_names.clone();
    let watch = move |jobs: Query<&Job, Added<Job>>| {
        let stages = jobs.iter().filter(|job| job.phase == "train").flat_map(|job| &job.stages);
        seen.lock().unwrap().extend(stages.map(|stage| stage.payload.name()));
    };
    Trial::new("llama").set("steps=1").run_with(|app| {
        app.add_systems(Update, watch.after(TickSystems::Advance).before(TickSystems::Save));
    });
    let names = stage_names.lock().unwrap();
    let layers = Vec::from_iter((1..names.len()).filter(|&at| names[at].ends_with("LayerBackward")));
    assert!(layers.len() > 1 && layers.iter().all(|&at| names[at - 1].ends_with("CreateZeros")), "{names:?}");
}

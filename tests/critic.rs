//! The value model: what it computes, and how it shares a device and a checkpoint with the policy.

use std::fs;

use tch::{Kind, Tensor};

use crate::support::*;

pub const PPO: [&str; 2] = ["algorithm=(name: \"ppo\")", "critic=(optimizer: (lr: 1e-2))"];

#[test]
fn values_are_those_of_the_state_before_each_token_and_have_autograds_gradient() {
    for model in ["llama", "qwen3"] {
        let trained = Trial::new(model).set_all(&PPO).set("steps=3").run();
        let critic = trained.folder.join("checkpoints/step_3/critic");
        fs::remove_file(critic.join("optimizer.safetensors")).unwrap();
        // They branch inside their completions too, so several targets share a node of the tree.
        let rollouts = [(vec![30, 31, 32], 1.0), (vec![30, 31, 40, 41], 0.0), (vec![50], 0.5)]
            .map(|(ids, reward)| Rollout::new(0, &[20, 21, 22], ids, reward));
        let trial =
            Trial::new(model).set_all(&PPO).set_all(&["steps=1", &format!("critic.model={}", critic.display())]);
        let (Replayed { samples, gradients, .. }, outcome) = trial.replay(&rollouts);

        fs::copy(model_folder(model).join("tokenizer.json"), critic.join("tokenizer.json")).unwrap();
        let twin = Twin::load(&critic);
        let values = rollouts.each_ref().map(|rollout| {
            twin.scalars("value_head", &rollout.tokens()).narrow(0, 2, rollout.completion_ids.len() as i64)
        });
        for (sample, expected) in samples.iter().zip(&values) {
            assert!(
                Tensor::from_slice(&sample.values).allclose(&expected.to_kind(Kind::Double), 0.0, 1e-5, false)
                    && sample.values[0].abs() > 1e-3
            );
        }
        let returns = Tensor::from_slice(&[1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.5]);
        let errors = Tensor::cat(&values, 0) - &returns;
        assert!(relative_error(&gradients[0], &twin.gradients(&(errors.square().mean(None) / 2))) < 1e-4, "{model}");
        let explained = 1.0 - (errors.var(false) / returns.var(false)).double_value(&[]);
        assert!((outcome.metric(1, "critic/explained_var") - explained).abs() < 1e-4);
    }
}

#[test]
fn the_critic_learns_in_every_form_and_measuring_it_changes_nothing() {
    let trial = |variant| {
        let task = [
            "rewards.0.args.pattern=^[a-z]",
            "rollout=(prompts_per_step: 2, completions_per_prompt: 64, max_new_tokens: 2)",
            "steps=30",
        ];
        let held_out = "{\"prompt\": \"Add 1 and 2.\"}\n".repeat(60);
        Trial::new("llama_tied")
            .set_all(&PPO)
            .set_all(&task)
            .set_all(&["critic.warmup_steps=99", "eval.temperature=1", variant])
            .set_file("data.eval", &held_out)
    };
    let measured = trial("critic.evaluate=true").run();
    let [before, after] = [0, 30].map(|step| measured.metric(step, "eval/critic/explained_var"));
    assert!(before.abs() < 1e-9 && after > 0.2, "from {before} to {after}");
    assert_eq!(
        relative_error(&measured.weights(), &read_weights(&model_folder("llama_tied"))),
        0.0,
        "the policy waits"
    );
    assert_eq!(trial("critic.evaluate=false").run().series("critic/loss"), measured.series("critic/loss"));
    for variant in ["critic.lora=(rank: 8)", "policy.precision=Bf16", "critic.load_weights=false"] {
        let explained = trial(variant).set("steps=50").run().series("critic/explained_var");
        assert!(explained[45..].iter().sum::<f64>() / 5.0 > 0.1, "{variant}: {explained:?}");
    }
}

#[test]
fn a_resume_during_and_after_warm_up_keeps_optimizers_schedules_and_the_penalty() {
    let trial = || {
        Trial::new("qwen3").set_all(&PPO).set_all(&[
            "steps=6",
            "critic.warmup_steps=2",
            "critic.optimizer.schedule=(decay: Cosine)",
            "policy.optimizer.schedule=(warmup_steps: 2, init_lr_ratio: 0.5, decay: Linear)",
            "algorithm.kl_penalty=(name: \"k1\", args: (kl_coef: 0.1, adaptive: true, target_kl: 6, horizon: 32))",
            "train=(epochs: 2, updates_per_step: 2, shuffle: true)",
        ])
    };
    let broken = trial();
    let unbroken = trial().run();
    (1..6).for_each(|step| broken.run_until(step));
    for model in ["policy", "critic"] {
        let damaged = trial();
        copy_folder(&broken.path("out"), &damaged.path("out"));
        fs::remove_dir_all(damaged.path("out/checkpoints/step_4")).unwrap();
        fs::remove_file(damaged.path(&format!("out/checkpoints/step_5/{model}/optimizer.safetensors"))).unwrap();
        assert!(damaged.refusal().contains(&format!("{model}/optimizer.safetensors is missing")));
    }
    broken.run().assert_same_run(&unbroken);
    assert!(unbroken.metrics[2].get("train/lr").is_none() && unbroken.rollouts_of(3).len() == 16);
    assert_eq!([3, 4, 5, 6].map(|step| unbroken.metric(step, "train/lr")), [0.5e-3, 0.75e-3, 1e-3, 0.5e-3]);
    assert!((unbroken.metric(6, "advantage/kl_coef") - 0.1 * 0.9_f64.powi(5)).abs() < 1e-12);

    // More steps stretch a schedule, unless it is to be kept.
    let [stretched, kept] = ["false", "true"].map(|keeps| {
        let extended = trial();
        extended.run_until(5);
        extended.set_all(&["steps=8", &format!("checkpoint.keep_schedule={keeps}")]).run().metric(6, "train/lr")
    });
    assert_eq!((stretched, kept), (0.75e-3, 0.5e-3));
}

#[test]
fn a_branch_may_gain_a_critic() {
    let grpo = Trial::new("llama").run();
    let branch = format!("checkpoint.resume=Branch({:?})", grpo.folder);
    let ppo = Trial::new("llama")
        .set_all(&PPO)
        .set_all(&["steps=3", KL_LOSS, &branch, "policy.optimizer=(kind: Sgd, momentum: 0.5)"])
        .run();
    assert!(ppo.metric(3, "critic/values_max") == 0.0 && ppo.metric(3, "train/kl") > 0.0);
}

#[test]
fn three_models_take_turns_within_any_budget_and_give_the_same_bits() {
    let trial = || {
        let shapes = [
            "train=(micro_batch_tokens: 96, vocabulary_slice: 128)",
            "rollout.decode_slots=16",
            "rollout.kv_cache_tokens=300",
        ];
        Trial::mid_sized().set_all(&PPO).set_all(&shapes).set_all(&[KL_LOSS, "critic.optimizer.lr=1e-4"])
    };
    let budget = plan(&trial()).least_budget_bytes();
    let tight = with_budget(trial(), budget);
    tight.launch().succeeded();
    let tight = tight.outcome();
    assert!(
        tight.series("memory/peak_bytes").iter().all(|&peak| peak <= budget as f64)
            && tight.metric(2, "memory/moved_bytes") > 0.0
    );
    tight.assert_same_run(&trial().run());

    let weights = |trial: Trial| plan(&trial).to_json()["model_state_bytes"]["weights"].as_f64().unwrap();
    let shared = weights(trial().set_all(&["policy.lora=()", "critic.lora=()"]));
    assert!((weights(trial()) / shared - 3.0).abs() < 0.1, "under LoRA all three have one set of weights");
}

#[test]
fn a_branch_that_adds_a_critic_warms_it_up() {
    let parent = Trial::new("llama").run();
    let from = format!("checkpoint.resume=Branch({:?})", parent.folder.join("checkpoints/step_2"));
    let branch = Trial::new("llama").set_all(&PPO).set_all(&[&from, "steps=5", "critic.warmup_steps=2"]);
    branch.run_until(3);
    let trained = Vec::from_iter(
        branch.run().metrics[3..].iter().map(|line| (line["critic/lr"].is_number(), line["train/lr"].is_number())),
    );
    assert_eq!(trained, [(true, false), (true, false), (true, true)]);
}

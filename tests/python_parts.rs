//! Advantages and losses in Python, beside the built-in ones that they are twins of.

use std::path::Path;

use crate::support::*;

/// Groups whose completions differ in length. One group has no signal.
fn rollouts() -> Vec<Rollout> {
    let rewards = [[0.0, 1.0, 0.3], [0.5, 0.5, 0.5], [1.0, 0.0, 0.0]];
    let completion = |group: usize, member: usize| {
        let first = (20 + 10 * group + member) as u32;
        let mut rollout = Rollout::new(
            group,
            &[group as u32 + 5; 4],
            (first..first + 2 + 2 * member as u32).collect(),
            rewards[group][member],
        );
        rollout.logprobs.fill(-5.5);
        rollout
    };
    (0..3).flat_map(|group| (0..3).map(move |member| completion(group, member))).collect()
}

fn part(file: &Path, args: &str) -> String {
    format!(r#"(name: "python", args: (file: {file:?}, {args}))"#)
}

fn test_part(setting: &str, function: &str, more: &str) -> String {
    format!("algorithm.{setting}={}", part(&python_file("parts.py"), &format!("function: {function:?}, {more}")))
}

/// Requires that every update has the same gradient with the `twin` settings as with the `built_in` ones.
#[track_caller]
fn assert_twins(shared: &[&str], built_in: &[&str], twin: &[&str]) -> [Outcome; 2] {
    let replay = |own| Trial::new("qwen3").set("steps=1").set_all(shared).set_all(own).replay(&rollouts());
    let (expected, built_in_outcome) = replay(built_in);
    let (actual, twin_outcome) = replay(twin);
    assert!(!expected.gradients.is_empty() && actual.gradients.len() == expected.gradients.len());
    for (actual, expected) in actual.gradients.iter().zip(&expected.gradients) {
        let error = relative_error(actual, expected);
        eprintln!("{shared:?} {:?}: {error:.1e}", twin.last().unwrap().rsplit('/').next().unwrap());
        assert!(error < 1e-5, "{twin:?}: {error}");
    }
    [built_in_outcome, twin_outcome]
}

#[test]
fn the_example_gives_the_built_in_gradient_under_any_split() {
    with_torch_in_python(|| {
        let example = fixture("../../examples/clipped_loss.py");
        let loss = format!("algorithm.policy_loss={}", part(&example, "ignores_zero_advantages: true"));
        // The sampler's log-probabilities are far enough from the trainer's for both clips to act.
        let clipped = ["algorithm.old_logprobs=Sampler", KL_LOSS];
        for split in ["train.micro_batch_rows=1", "train.micro_batch_rows=4", "train.micro_batch_tokens=12"] {
            let [built_in, twin] = assert_twins(&clipped, &[], &[&loss, split]);
            assert!(built_in.metric(1, "train/clip_fraction") > 0.05);
            assert!((twin.metric(1, "train/loss") - built_in.metric(1, "train/loss")).abs() < 1e-6);
            assert!((twin.metric(1, "actor/ratio") - built_in.metric(1, "actor/probs_ratio")).abs() < 1e-6);
        }
        let advantage = format!("algorithm.advantage={}", part(&example, ""));
        let weighted = ["algorithm.loss_agg_mode=seq-mean-token-mean", "algorithm.importance_sampling.name=tis"];
        assert_twins(&weighted, &[], &[&loss, &advantage, "train.micro_batch_rows=2"]);
    });
}

#[test]
fn entropies_sequences_pairs_and_values_work_as_in_rust() {
    with_torch_in_python(|| {
        let split = "train.micro_batch_rows=2";
        let bonus = "algorithm.entropy_loss=(name: \"default\", args: (entropy_coef: 0.1))";
        assert_twins(&[], &[bonus], &[&test_part("policy_loss", "with_entropy", ""), split]);
        let summed = "algorithm.loss_agg_mode=seq-mean-token-sum";
        assert_twins(&[], &[summed], &[&test_part("policy_loss", "by_sequence", ""), split]);

        let gae = "algorithm.advantage=(name: \"ppo\", args: (gamma: 1.0, lam: 1.0, whiten: false))";
        assert_twins(&["algorithm.name=ppo"], &[gae], &[&test_part("advantage", "monte_carlo", "")]);

        let preferences =
            ["algorithm=(name: \"dpo\")", "data.train=builtin:sums/preferences.jsonl", "rewards=[]", "rollout=()"];
        let dpo = test_part("policy_loss", "dpo", "pairs: true, kwargs: (beta: 0.1)");
        assert_twins(&preferences, &[], &[&dpo, split]);
    });
}

#[test]
fn a_part_that_cannot_work_says_why() {
    with_torch_in_python(|| {
        let launch = |setting, function| Trial::new("qwen3").set(test_part(setting, function, "")).launch();
        launch("policy_loss", "misspelt").said(2, &["`misspelt` needs `advantage`", "advantages"]);
        launch("policy_loss", "reduced").said(1, &["a tensor of shape []; return a loss for each token"]);
        launch("advantage", "unguarded").said(1, &["`unguarded` gave an advantage that is not finite"]);
    });
}

#[test]
fn a_loss_that_raises_saves_the_run_which_resumes_once_it_is_mended() {
    with_torch_in_python(|| {
        let trial = Trial::new("qwen3").set("steps=3");
        let file = trial.path("loss.py");
        let write = |divisor: &str| {
            std::fs::write(
                &file,
                format!("def loss(logprobs, advantages, step):\n    return -advantages * logprobs * (1 / {divisor})\n"),
            )
            .unwrap();
        };
        write("(3 - step)");
        let trial = trial.set(format!("algorithm.policy_loss={}", part(&file, "")));
        trial.launch().said(1, &["loss.py\", line 2", "ZeroDivisionError"]);
        assert_eq!(trial.checkpoints(), ["step_2"]);
        write("1");
        trial.launch().said(0, &["(step 2)", "`algorithm.policy_loss.args.file` have changed"]);
        write("2");
        trial.set("steps=4").launch().said(2, &["holds a different run"]);
    });
}

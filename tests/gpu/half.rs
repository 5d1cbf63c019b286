//! Computing in f16 with loss scaling, on a mock of the T4.

use crate::families::assert_sampler_agrees;
use crate::parity::Expected;
use crate::support::*;

fn t4() -> FakeGpu {
    FakeGpu::mock().with("MOCK_GPU_SM", 75)
}

fn on_t4(trial: Trial, words: &[&str]) -> Outcome {
    let trial = trial.set("policy.precision=Auto");
    let ended = trial.launch_on(&t4()).said(0, words);
    assert!(!ended.stderr.contains("twin replaces it"), "{}", ended.stderr);
    trial.outcome()
}

#[test]
fn auto_chooses_f16_and_it_learns() {
    let settings = [
        "steps=12",
        "policy.optimizer.lr=1e-2",
        "rewards.0.args.pattern=\"^[ -O]\"",
        "rollout.max_new_tokens=2",
        "rollout.completions_per_prompt=8",
    ];
    let outcome = on_t4(Trial::new("qwen3").set_all(&settings), &["F16"]);
    let rewards = outcome.series("train/reward");
    assert!(rewards[0] < 0.4 && rewards[11] > 0.8, "{rewards:?}");
    assert_eq!(outcome.series("train/skipped_updates"), [0.0; 12]);
    assert!(outcome.metric(1, "train/token_mult_prob_error") < 1.003);

    on_t4(Trial::new("gemma3_text").set("steps=1"), &["F32"]);
}

#[test]
fn gradients_in_f16_are_those_of_transformers() {
    t4().run_test(|| {
        let in_f16 = ["devices.kind=Cuda", "policy.precision=F16", "steps=1"];
        for model in ["qwen2", "qwen3_5"] {
            let expected = Expected::of_fixture(model);
            let (replayed, outcome) = expected.trial().set_all(&in_f16).replay(&expected.rollouts);
            let scale = outcome.metric(1, "train/loss_scale");
            let ours = expected.sample(&replayed.gradients[0]).into_iter().map(|(name, one)| (name, one / scale));
            let error = relative_error(&ours.collect(), &expected.tensors("grad", 0));
            assert!(scale > 1.0 && error < 0.01, "{model}: the gradient is off by {error:e}");
        }
        assert_sampler_agrees(
            &Trial::new("nemotron_h").set_all(&in_f16).set("algorithm.entropy_loss.args.entropy_coef=1").run(),
            1.003,
        );
        // The balance loss joins the backward pass half way, and has to be scaled too.
        let balanced = |precision| {
            let settings = [precision, "train.balance_loss_coef=100", "policy.lora=None"];
            let outcome = Trial::new("qwen3_moe").set_all(&in_f16).set_all(&settings).run();
            assert_sampler_agrees(&outcome, 1.003);
            outcome.metric(1, "train/grad_norm")
        };
        let ratio = balanced("policy.precision=F16") / balanced("policy.precision=F32");
        assert!((ratio - 1.0).abs() < 0.02, "{ratio}");
    });
}

#[test]
fn an_overflow_skips_one_update_and_a_resumed_run_remembers_it() {
    // Advantages that are not normalised are as large as the rewards.
    let trial = || Trial::new("qwen3").set_all(&["algorithm=(name: \"rloo\")", "rewards.0.weight=20000", "steps=4"]);
    let unbroken = on_t4(trial(), &["the update was skipped, and the loss scale cut"]);
    assert_eq!(unbroken.series("train/skipped_updates"), [1.0, 0.0, 0.0, 0.0]);
    assert!(unbroken.metric(2, "train/loss_scale") <= unbroken.metric(1, "train/loss_scale") / 32.0);

    let first_steps = trial().set_all(&["steps=2", "policy.precision=Auto"]);
    first_steps.launch_on(&t4()).succeeded();
    on_t4(first_steps.set("steps=4"), &[]).assert_same_run(&unbroken);
}

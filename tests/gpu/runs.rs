//! Whole runs on the mock GPU.

use serde_json::json;

use crate::critic::PPO;
use crate::support::*;

/// Long enough for flash attention to take a prompt, and for its completions to share tiles.
const LONG_PROMPTS: &str =
    "data.system_prompt=You are a careful calculator. Read the question twice, and then answer it.";

fn on_mock(trial: Trial, gpu: &FakeGpu) -> Outcome {
    let ended = trial.launch_on(gpu).succeeded();
    assert!(!ended.stderr.contains("twin replaces it"), "{}", ended.stderr);
    trial.outcome()
}

/// In f32 the mock gives the CPU's tokens and weights. In bf16 its sampler and trainer agree with each other.
#[track_caller]
fn assert_like_cpu(trial: impl Fn() -> Trial) {
    assert_same_training(&on_mock(trial(), &FakeGpu::mock()), &trial().run());

    let rounded = on_mock(trial().set("policy.precision=Bf16"), &FakeGpu::mock());
    assert!(rounded.metric(2, "train/grad_norm") > 0.0);
    if !rounded.rollouts.is_empty() {
        let mismatch = rounded.metric(2, "train/token_mult_prob_error");
        assert!(mismatch < 1.03, "{mismatch}");
    }
}

#[track_caller]
fn assert_same_training(actual: &Outcome, expected: &Outcome) {
    let tokens = |outcome: &Outcome| Vec::from_iter(outcome.rollouts.iter().map(|one| one["completion_ids"].clone()));
    assert_eq!(tokens(actual), tokens(expected));
    for step in 1..expected.metrics.len() {
        let ratio = actual.metric(step, "train/grad_norm") / expected.metric(step, "train/grad_norm");
        assert!((ratio - 1.0).abs() < 1e-3, "step {step}: {ratio}");
    }
}

fn offline(algorithm: &str, row: impl Fn(usize) -> serde_json::Value) -> Trial {
    let lines = String::from_iter((0..8).map(|index| format!("{}\n", row(index))));
    Trial::new("qwen2")
        .set(format!("algorithm=(name: {algorithm:?})"))
        .set_all(&["rewards=[]", "rollout=()", "train.prompts_per_step=4"])
        .set_file("data.train", &lines)
}

#[test]
fn grpo_runs_with_a_reference_and_filtered_sampling() {
    let settings = [
        LONG_PROMPTS,
        r#"algorithm.kl_loss=(name: "k3")"#,
        "algorithm.entropy_loss.args.entropy_coef=0.01",
        "rollout=(prompts_per_step: 3, completions_per_prompt: 6, max_new_tokens: 12, temperature: 0.8, top_k: 50, top_p: 0.95, min_p: 0.01)",
    ];
    assert_like_cpu(|| Trial::new("qwen3").set_all(&settings));
}

#[test]
fn sequences_that_are_set_aside_for_lack_of_pages_continue_unchanged() {
    let settings =
        [LONG_PROMPTS, "rollout.kv_cache_tokens=130", "rollout.decode_slots=7", "train.micro_batch_tokens=32"];
    assert_like_cpu(|| Trial::new("qwen2").set_all(&settings));
}

#[test]
fn ppo_runs() {
    assert_like_cpu(|| Trial::new("llama_tied").set_all(&PPO));
}

#[test]
fn sft_runs() {
    assert_like_cpu(|| offline("sft", |index| json!({"prompt": format!("{index} + 1?"), "completion": "One more."})));
}

#[test]
fn dpo_runs() {
    let pair = |index| json!({"prompt": format!("{index} + 1?"), "chosen": "One more.", "rejected": "One less."});
    assert_like_cpu(|| offline("dpo", pair));
}

#[test]
fn lora_runs() {
    // The rate is high, so that by the second step the adapters decide tokens.
    let adapters = r#"policy.lora=(rank: 4, alpha: 6, exclude_modules: ["k_proj"])"#;
    let settings = [adapters, "policy.optimizer.lr=3e-2", "algorithm.entropy_loss.args.entropy_coef=0.01"];
    assert_like_cpu(|| Trial::new("qwen2").set_all(&settings));
}

#[test]
fn episodes_run() {
    assert_like_cpu(|| crate::episodes::game(crate::episodes::GAME));
}

#[test]
fn an_old_card_in_f32_and_the_generic_kernels_give_the_same() {
    let trial = || Trial::new("qwen3").set(LONG_PROMPTS);
    let expected = trial().run();
    let t4 = FakeGpu::mock().with("MOCK_GPU_SM", 75);
    assert_same_training(&on_mock(trial(), &t4), &expected);
    assert_same_training(&on_mock(trial(), &FakeGpu::mock().with("TIDEPOOL_GPU_KERNELS", "generic")), &expected);
}

#[test]
fn a_resumed_run_is_the_unbroken_one() {
    FakeGpu::mock().run_test(|| {
        let trial = || Trial::new("qwen3").set_all(&["devices.kind=Cuda", "policy.precision=Bf16", "steps=3"]);
        let broken = trial();
        broken.run_until(1);
        assert_eq!(broken.checkpoints(), ["step_1"]);
        broken.run().assert_same_run(&trial().run());
    });
}

#[test]
fn serve_gives_the_cpus_completions() {
    let model = model_folder("qwen3");
    let gpu = FakeGpu::mock().with("MOCK_GPU_FREE_MIB", 400);
    let servers = [Server::start_by(gpu.tidepool(&[]), &model, &[]), Server::start(&model, &[])];
    let plain =
        json!({"prompt": "Count from one to ten, slowly and in words:", "seed": 3, "max_tokens": 12, "min_p": 0.05});
    let mut with_alternatives = plain.clone();
    with_alternatives["logprobs"] = 2.into();
    for body in [plain, with_alternatives] {
        let [on_gpu, on_cpu] = servers.each_ref().map(|server| server.choice("completions", &body));
        assert!(on_gpu["text"] == on_cpu["text"] && on_gpu["text"] != "", "{on_gpu} and {on_cpu}");
    }
}

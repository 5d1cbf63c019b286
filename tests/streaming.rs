//! Generation with weights that do not all fit on the device.

use tidepool::Plan;

use crate::quantised::widened;
use crate::support::*;

/// Shapes that no budget changes, so that runs under any two have the same bits.
const SHAPES: [&str; 2] = [
    "rollout=(prompts_per_step: 2, completions_per_prompt: 2, max_new_tokens: 8, decode_slots: 4, kv_cache_tokens: 160)",
    "train=(micro_batch_tokens: 32, vocabulary_slice: 64, recompute: false)",
];

/// Eight layers of sixteen experts, of which a decode step uses at most half.
fn many_experts() -> Trial {
    let overrides = r#"policy.config_overrides={"num_hidden_layers": 8, "num_local_experts": 16}"#;
    widened("qwen3_moe").set(overrides).set_all(&SHAPES)
}

#[track_caller]
fn assert_streamed(streamed: &Outcome, resident: &Outcome) {
    streamed.assert_same_run(resident);
    assert!(streamed.metric(2, "memory/streamed_bytes") > 0.0);
    assert!(resident.metrics[2].get("memory/streamed_bytes").is_none());
}

#[test]
fn streamed_layers_give_the_bits_of_resident_ones_within_the_budget() {
    for settings in [&["policy.lora=None"][..], &["policy.lora=()", "policy.quantization=Nf4"]] {
        let trial = || Trial::mid_sized().set_all(&SHAPES).set_all(settings);
        let resident = trial().run();
        for host_memory in ["devices.host_memory=1GiB", "devices.host_memory=0B"] {
            let tight = with_least_budget(trial().set(host_memory));
            let plan = plan(&tight);
            tight.launch().said(0, &["of the weights do not fit"]);
            let streamed = tight.outcome();
            assert_streamed(&streamed, &resident);
            assert!(streamed.metric(2, "memory/peak_bytes") <= plan.least_budget_bytes() as f64);
            let planned = plan.to_json()["streamed_bytes_per_step"].as_f64().unwrap();
            let ratio = streamed.metric(2, "memory/streamed_bytes") / planned;
            assert!((0.7..1.3).contains(&ratio), "{ratio}");
        }
    }
}

#[test]
fn only_the_experts_that_a_pass_chooses_are_copied() {
    let trial = || many_experts().set_all(&["devices.host_memory=1GiB", "rollout.max_new_tokens=40"]);
    let tight = with_least_budget(trial());
    let on_host = plan(&tight).to_json()["streamed_weight_bytes"].as_f64().unwrap();
    let streamed = tight.run();
    assert_streamed(&streamed, &trial().run());
    let share = streamed.metric(2, "memory/streamed_bytes") / (40.0 * on_host);
    assert!(share < 0.6, "{share}");
}

#[test]
fn streaming_gives_the_bits_of_graphs_on_the_mock_gpu_with_no_race() {
    let gpu = FakeGpu::mock();
    let trial = || many_experts().set_all(&["policy.precision=Bf16", "devices.host_memory=1GiB"]);
    let on_gpu = |trial: Trial, gpu: &FakeGpu| {
        trial.launch_on(gpu).succeeded();
        trial.outcome()
    };
    let resident = on_gpu(trial(), &gpu);
    let least = Plan::new(&trial().config(), Some("H100")).unwrap().least_budget_bytes();
    assert_streamed(&on_gpu(with_budget(trial(), least), &gpu), &resident);
}

#[test]
fn a_t4_takes_every_launch_of_streamed_and_quantised_experts() {
    let trial = many_experts().set_all(&[
        "policy.precision=Auto",
        "policy.quantization=Nf4",
        "policy.optimizer.kind=AdamW8bit",
        "devices.host_memory=1GiB",
    ]);
    let least = Plan::new(&trial.config(), Some("T4")).unwrap().least_budget_bytes();
    let gpu = FakeGpu::null().with("NULL_GPU_CARD", "t4");
    let ended = with_budget(trial, least).launch_on(&gpu).said(0, &["F16", "of the weights do not fit"]);
    assert!(!ended.stderr.contains("null GPU: fault"), "{}", ended.stderr);
}

#[test]
fn a_model_that_does_not_fit_still_generates_the_same_text() {
    let trial = Trial::mid_sized();
    let generate = |options: &str| {
        trial.tidepool(&format!("generate model hello --max-tokens 8 --temperature 0 --threads 1{options}"))
    };
    let resident = generate("").succeeded();
    assert_eq!(generate(" --memory 6MiB").said(0, &["copied in for every token"]).stdout, resident.stdout);
}

#[test]
fn a_plan_lists_what_would_help_and_the_longest_context() {
    let with_memory = |card: &str, settings: &[&str]| {
        let trial = Trial::new("qwen3")
            .set(format!("policy.model={}", fixture("shapes/qwen3_30b_a3b").display()))
            .set_all(&[
                "policy.precision=Auto",
                "devices=(host_memory: \"512GiB\")",
                r#"policy.config_overrides={"num_hidden_layers": 12, "num_experts": 32}"#,
            ])
            .set_all(settings);
        Plan::new(&trial.config(), Some(card)).unwrap()
    };
    let plan = with_memory("T4", &["devices.memory=4GiB"]);
    assert!(
        plan.to_string().contains("T4, F16") && plan.to_string().contains("--set policy.quantization=Nf4"),
        "{plan}"
    );
    let alternatives = plan.to_json()["alternatives"].take();
    let last = alternatives.as_array().unwrap().last().unwrap();
    let settings: Vec<&str> = last["settings"].as_array().unwrap().iter().map(|one| one.as_str().unwrap()).collect();
    let followed = with_memory("T4", &[&settings[..], &["devices.memory=4GiB"]].concat()).to_json();
    assert_eq!([&followed["peak_bytes"], &followed["estimate"]["step_s"]], [&last["peak_bytes"], &last["step_s"]]);
    assert!(with_memory("80GiB", &[]).to_json()["alternatives"].as_array().unwrap().is_empty());

    let trial = Trial::mid_sized();
    let longest = |memory: &str| {
        let command =
            format!("plan config.ron --set policy.model=model --set devices.memory={memory} --longest-context --json");
        serde_json::from_str::<serde_json::Value>(&trial.tidepool(&command).succeeded().stdout).unwrap()["longest_context"].take()
    };
    let tight = longest("16MiB");
    assert!(tight["is_model_limit"] == false && tight["tokens"].as_u64() > Some(100), "{tight}");
    assert_eq!(longest("8GiB")["tokens"], 2048);
}

#[test]
fn a_run_that_resumes_in_less_memory_shrinks_its_cache_rather_than_stream() {
    let trial = Trial::mid_sized().set_all(&["steps=1", "policy.lora=()", "rollout.max_new_tokens=100"]);
    trial.launch().succeeded();
    let resumed = trial.set_all(&["steps=2", "devices.memory=14MiB"]).run();
    assert!(resumed.metrics[2].get("memory/streamed_bytes").is_none());
}

#[test]
fn large_adapters_do_not_leave_a_streaming_run_one_decode_slot() {
    let trial =
        Trial::new("qwen3").set(format!("policy.model={}", fixture("shapes/qwen3_30b_a3b").display())).set_all(&[
            "policy.precision=Auto",
            "policy.lora.rank=32",
            "policy.quantization=Nf4",
            "rollout.max_new_tokens=1024",
            "devices=(host_memory: \"64GiB\", memory: \"5GiB\")",
            r#"policy.config_overrides={"num_hidden_layers": 12}"#,
        ]);
    let plan = Plan::new(&trial.config(), Some("16GiB")).unwrap().to_json();
    assert!(plan["streamed_weight_bytes"] != 0 && plan["shapes"]["decode_slots"].as_u64() >= Some(16), "{plan}");
}

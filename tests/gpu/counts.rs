//! Launches, waits and bytes, counted on the null GPU.
//!
//! The model is as deep as Qwen2.5-1.5B, so it launches about as many kernels, but it is narrow enough to start at
//! once.
//! `./x bench gpu` counts the same things at full size.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{FakeGpu, Trial, read_json};

const NUM_LAYERS: u64 = 28;
const HIDDEN_SIZE: u64 = 256;
const INTERMEDIATE_SIZE: u64 = 1024;
const HEAD_DIM: u64 = 128;
const PROMPT_TOKENS: u64 = 256;
const NUM_GROUPS: u64 = 2;
const GROUP_SIZE: u64 = 8;
const BF16_BYTES: u64 = 2;

const DECODE_STEP: &str = "tidepool::decode_step";
const MICRO_BATCH_START: &str = "tidepool::micro_batch_start";
const MICRO_BATCH_END: &str = "tidepool::micro_batch_end";

/// A line of the null GPU's log, which its README describes.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Event {
    event: String,
    name: String,
    gpu: usize,
    host_launches: u64,
    kernels: u64,
    host_waits: u64,
    bytes: u64,
    upper_bounds: u64,
    /// The sum of the lengths of the contexts that paged attention attends to.
    context_tokens: u64,
}

#[derive(Debug)]
struct Counts {
    host_launches: u64,
    kernels: u64,
    host_waits: u64,
    bytes: u64,
}

impl Counts {
    fn of(events: &[Event]) -> Self {
        let total = |count: fn(&Event) -> u64| events.iter().map(count).sum::<u64>();
        assert_eq!(total(|event| event.upper_bounds), 0, "the null GPU could not work out a cost");
        Self {
            host_launches: total(|event| event.host_launches),
            kernels: total(|event| event.kernels),
            host_waits: total(|event| event.host_waits),
            bytes: total(|event| event.bytes),
        }
    }
}

/// Runs `trial` to its end with no fault, and gives the trace of each process that used a GPU.
fn trace(trial: &Trial, gpu: FakeGpu) -> Vec<Vec<Event>> {
    let folder = trial.path("trace");
    fs::create_dir(&folder).unwrap();
    let ended = trial.launch_on(&gpu.with("NULL_GPU_LOG", folder.display()).with("NULL_GPU_TRACE", 1)).succeeded();
    assert!(!ended.stderr.contains("null GPU: fault"), "{}", ended.stderr);
    fs::read_dir(folder).unwrap().map(|entry| read_events(&entry.unwrap().path())).collect()
}

fn read_events(path: &Path) -> Vec<Event> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The events from each mark called `name` up to the next, so that nothing between two goes uncounted.
fn split_at_marks<'a>(events: &'a [Event], name: &str) -> Vec<&'a [Event]> {
    let starts: Vec<_> = (0..events.len()).filter(|&index| events[index].name == name).collect();
    starts.windows(2).map(|pair| &events[pair[0]..pair[1]]).collect()
}

fn has(events: &[Event], name: &str) -> bool {
    events.iter().any(|event| event.name == name)
}

/// About a third of random tokens match this reward, so nearly every group has a gradient.
fn with_varied_rewards(trial: Trial) -> Trial {
    trial.set(r#"rewards=[(name: "regex", args: (pattern: "[ -~]$"))]"#)
}

/// One step of the deep and narrow model in bf16, on prompts of [`PROMPT_TOKENS`] that share no prefix.
fn deep_trial(num_groups: u64) -> Trial {
    let trial = Trial::of_copy("qwen2");
    let path = trial.path("model/config.json");
    let mut config: Value = read_json(&path);
    config["num_hidden_layers"] = json!(NUM_LAYERS);
    config["layer_types"] = json!(vec!["full_attention"; NUM_LAYERS as usize]);
    config["hidden_size"] = json!(HIDDEN_SIZE);
    config["intermediate_size"] = json!(INTERMEDIATE_SIZE);
    config["num_attention_heads"] = json!(HIDDEN_SIZE / HEAD_DIM);
    config["num_key_value_heads"] = json!(1);
    fs::write(path, config.to_string()).unwrap();

    // The tokenizer has a token for each digit.
    let prompts = (0..num_groups).map(|digit| json!({"prompt": digit.to_string().repeat(PROMPT_TOKENS as usize)}));
    let prompts_path = trial.path("prompts.jsonl");
    fs::write(&prompts_path, prompts.map(|prompt| format!("{prompt}\n")).collect::<String>()).unwrap();
    with_varied_rewards(trial)
        .set_all(&["steps=1", "policy.load_weights=false", "policy.precision=Bf16", "data.chat=false"])
        .set(format!("data.train=[{prompts_path:?}]"))
        .set(format!("rollout.prompts_per_step={num_groups}"))
        .set(format!("rollout.completions_per_prompt={GROUP_SIZE}"))
}

/// What a decode step must read: the layers' matrices, and each distinct key and value, once.
fn least_decode_bytes(context_tokens: u64) -> u64 {
    let attention_weights = HIDDEN_SIZE * (2 * HIDDEN_SIZE + 2 * HEAD_DIM);
    let mlp_weights = 3 * HIDDEN_SIZE * INTERMEDIATE_SIZE;
    let distinct_tokens = context_tokens - NUM_GROUPS * (GROUP_SIZE - 1) * PROMPT_TOKENS;
    BF16_BYTES * NUM_LAYERS * (attention_weights + mlp_weights + 2 * HEAD_DIM * distinct_tokens)
}

/// The counts of a decode step late in a run of `trial`, and the least bytes that it could move.
fn late_decode_step(trial: Trial) -> (Counts, u64) {
    let logs = trace(&trial.set("rollout.max_new_tokens=64"), FakeGpu::null());
    let step = split_at_marks(&logs[0], DECODE_STEP)[48];
    let attention = step.iter().find(|event| event.context_tokens > 0).expect("attention reads the cache in place");
    (Counts::of(step), least_decode_bytes(attention.context_tokens))
}

#[test]
fn a_decode_step_is_one_graph_that_reads_little_more_than_it_must() {
    let (counts, least_bytes) = late_decode_step(deep_trial(NUM_GROUPS));
    assert!(counts.host_launches <= 4, "{counts:?}");
    assert!(counts.kernels <= 400, "{counts:?}");
    assert_eq!(counts.host_waits, 1);
    let excess = counts.bytes as f64 / least_bytes as f64;
    assert!((1.0..=1.3).contains(&excess), "{counts:?} is {excess} times the least");
}

#[test]
fn lora_decodes_from_a_graph_too() {
    let (counts, _) = late_decode_step(deep_trial(NUM_GROUPS).set("policy.lora=(rank: 8)"));
    assert!(counts.host_launches <= 4, "{counts:?}");
    assert_eq!(counts.host_waits, 1);
}

#[test]
fn experts_decode_from_one_graph_on_any_card_and_train_with_no_launch_for_each_on_an_h100() {
    for (card, lora, decodes_with) in [
        ("h100", "None", "aten::_grouped_mm"),
        ("h100", "(rank: 8)", "aten::_grouped_mm"),
        ("4090", "(rank: 8)", "tidepool::grouped_linear"),
    ] {
        let trial = with_varied_rewards(Trial::new("qwen3_moe"))
            .set_all(&["steps=1", "policy.precision=Bf16", "train.micro_batch_tokens=50"])
            .set(format!("policy.lora={lora}"));
        let logs = trace(&trial, FakeGpu::null().with("NULL_GPU_CARD", card));
        let step = split_at_marks(&logs[0], DECODE_STEP)[8];
        let counts = Counts::of(step);
        assert!(has(step, decodes_with) && counts.host_launches <= 4, "{card}: {counts:?}");
        assert_eq!(counts.host_waits, 1, "{card}");

        if card == "h100" {
            let passes = split_at_marks(&logs[0], MICRO_BATCH_START);
            let pass = passes.into_iter().filter(|events| has(events, MICRO_BATCH_END)).nth(1).unwrap();
            assert!(has(pass, "aten::_grouped_mm") && Counts::of(pass).host_waits <= 2);
        }
    }
}

#[test]
fn recurrent_layers_decode_from_one_graph_that_reads_and_writes_each_state_once() {
    const STATE_BYTES: u64 = 4 * 128 * 128 * 4;
    let heads = r#"policy.config_overrides={"linear_key_head_dim": 128, "linear_value_head_dim": 128}"#;
    let trial = with_varied_rewards(Trial::new("qwen3_5"))
        .set_all(&["steps=1", "policy.precision=Bf16", "policy.load_weights=false", heads])
        .set_all(&["rollout.prompts_per_step=4", "rollout.completions_per_prompt=8", "train.micro_batch_tokens=100"]);
    let logs = trace(&trial, FakeGpu::null());
    let step = split_at_marks(&logs[0], DECODE_STEP)[8];
    let counts = Counts::of(step);
    assert!(has(step, "tidepool::recurrent_step") && counts.host_launches <= 4, "{counts:?}");
    assert_eq!(counts.host_waits, 1);
    let excess = counts.bytes as f64 / (2 * 32 * STATE_BYTES) as f64;
    assert!((0.8..=1.2).contains(&excess), "{counts:?} is {excess} times the states");

    let passes = split_at_marks(&logs[0], MICRO_BATCH_START);
    let pass = passes.into_iter().filter(|events| has(events, MICRO_BATCH_END)).nth(1).unwrap();
    assert!(Counts::of(pass).host_waits <= 2);
}

/// The counts of a micro-batch that holds one group. It is not the first, which also creates the gradients.
fn later_micro_batch(group_size: u64, completion_tokens: u64) -> Counts {
    // A completion's last token is no input.
    let num_tokens = PROMPT_TOKENS + group_size * (completion_tokens - 1);
    let trial = deep_trial(4)
        .set(format!("rollout.completions_per_prompt={group_size}"))
        .set(format!("rollout.max_new_tokens={completion_tokens}"))
        .set(format!("train.micro_batch_tokens={num_tokens}"));
    let logs = trace(&trial, FakeGpu::null());
    let passes = split_at_marks(&logs[0], MICRO_BATCH_START);
    let events = passes.into_iter().filter(|events| has(events, MICRO_BATCH_END)).nth(1).unwrap();
    assert!(has(events, "aten::_flash_attention_backward"));
    Counts::of(events)
}

#[test]
fn a_micro_batch_of_4096_tokens_has_few_kernels_and_waits() {
    let counts = later_micro_batch(GROUP_SIZE, 481);
    assert!(counts.kernels <= 1800, "{counts:?}");
    assert!(counts.host_waits <= 2, "{counts:?}");
}

/// Short completions attend to their prompt in a second call of flash attention, whose merge takes more kernels.
#[test]
fn more_branches_take_no_more_kernels() {
    let few_branches = later_micro_batch(8, 33);
    assert!(few_branches.kernels <= 2300, "{few_branches:?}");

    let many_branches = later_micro_batch(32, 9);
    assert!(many_branches.kernels <= few_branches.kernels, "{many_branches:?} against {few_branches:?}");
    assert!(many_branches.host_waits <= 2, "{many_branches:?}");
}

#[test]
fn every_card_takes_every_launch() {
    for (card, precision, has_flash_attention) in [
        ("h100", "Bf16", true),
        ("a100", "Bf16", true),
        ("4090", "Bf16", true),
        ("h100", "F32", false),
        ("t4", "Auto", false),
    ] {
        let trial = with_varied_rewards(Trial::new("qwen3")).set(format!("policy.precision={precision}"));
        let logs = trace(&trial, FakeGpu::null().with("NULL_GPU_CARD", card));
        for name in ["tidepool::attend_pages", "tidepool::sample_tokens", "cudaGraphLaunch", MICRO_BATCH_END] {
            assert!(has(&logs[0], name), "{card} in {precision} has no {name}");
        }
        assert_eq!(has(&logs[0], "aten::_flash_attention_backward"), has_flash_attention, "{card} in {precision}");
    }
}

#[test]
fn no_rank_touches_another_gpu() {
    // Offloading starts the threads that transfer.
    let trial =
        with_varied_rewards(Trial::new("qwen2")).set_all(&["devices.ranks=2", "devices.offload[0]=optimizer_state"]);
    let logs = trace(&trial, FakeGpu::null().with("NULL_GPU_COUNT", 2));
    let opened_gpus = |events: &Vec<Event>| -> Vec<usize> {
        events.iter().filter(|event| event.event == "context").map(|event| event.gpu).collect()
    };
    let mut gpus_by_rank: Vec<_> = logs.iter().map(opened_gpus).collect();
    gpus_by_rank.sort();
    assert_eq!(gpus_by_rank, [[0], [1]]);
}

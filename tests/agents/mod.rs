//! Agents that call the run's own endpoint: what is recorded of their calls, and what is trained on.

mod frameworks;
mod limits;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::support::*;

/// A trial of `function` in `tests/python/agents.py`, with no other reward.
pub fn trial_of(model: &str, function: &str) -> Trial {
    let agent =
        format!("agent=(args: (file: {:?}, function: {function:?}), max_context: 256)", python_file("agents.py"));
    Trial::new(model).set(agent).set_all(&[
        "rewards=[]",
        "steps=1",
        "rollout.prompts_per_step=2",
        "rollout.max_new_tokens=6",
    ])
}

/// A call, as its client saw it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Call {
    prompt_ids: Vec<u32>,
    completion_ids: Vec<u32>,
}

/// The rows of each episode, by its step, group and number.
fn episodes(outcome: &Outcome) -> BTreeMap<[u64; 3], Vec<&Value>> {
    let mut episodes = BTreeMap::<_, Vec<_>>::new();
    for row in &outcome.rollouts {
        episodes.entry(["step", "group", "episode"].map(|key| row[key].as_u64().unwrap())).or_default().push(row);
    }
    episodes
}

fn field<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

/// Each run of tokens that carry loss in `row`, with all that comes before it.
fn trained_calls(row: &Value) -> Vec<Call> {
    let ids: Vec<u32> = field(&row["completion_ids"]);
    let mut calls = Vec::new();
    let mut start = 0;
    for run in field::<Vec<u8>>(&row["loss_mask"]).chunk_by(PartialEq::eq) {
        if run[0] == 1 {
            let prompt_ids = [&field::<Vec<u32>>(&row["prompt_ids"]), &ids[..start]].concat();
            calls.push(Call { prompt_ids, completion_ids: ids[start..][..run.len()].into() });
        }
        start += run.len();
    }
    calls
}

#[track_caller]
fn assert_trained_as_sampled(rows: &[&Value]) {
    let mut sampled: Vec<Call> = field(&rows[0]["extras"]["agent/calls"]);
    let mut trained = Vec::from_iter(rows.iter().flat_map(|row| trained_calls(row)));
    sampled.sort();
    trained.sort();
    assert!(!sampled.is_empty());
    assert_eq!(trained, sampled);
}

/// GRPO's gradient, from nothing but what the agent has seen: each call alone, at its own temperature.
fn gradient_of_calls(model: &str, outcome: &Outcome, usual_temperature: f64) -> Tensors {
    let twin = Twin::load(&model_folder(model));
    let episodes = episodes(outcome);
    let mut terms = Vec::new();
    for ([_, group, _], rows) in &episodes {
        let peers = episodes.iter().filter(|([_, other, _], _)| other == group);
        let rewards = Tensor::from_slice(&Vec::from_iter(peers.map(|(_, rows)| field::<f64>(&rows[0]["reward"]))));
        let deviation = rewards.std(true).double_value(&[]) + 1e-6;
        let advantage = (field::<f64>(&rows[0]["reward"]) - rewards.mean(Kind::Double).double_value(&[])) / deviation;
        for seen in rows[0]["extras"]["agent/calls"].as_array().unwrap() {
            let call: Call = field(seen);
            let temperature = seen["temperature"].as_f64().filter(|&asked| asked > 0.0).unwrap_or(usual_temperature);
            let rollout = Rollout::new(0, &call.prompt_ids, call.completion_ids, 0.0);
            terms.push(&twin.score(&[rollout], temperature)[0].logprobs * -advantage);
        }
    }
    twin.gradients(&Tensor::cat(&terms, 0).mean(Kind::Float))
}

#[test]
fn every_call_is_trained_on_as_it_was_sampled_with_the_advantage_of_its_episode() {
    for algorithm in ["grpo", "multi_step_grpo"] {
        let trial = trial_of("qwen3", "planner").set(format!("algorithm.name={algorithm}"));
        let (recorded, outcome) = trial.set_all(&["rollout.temperature=0.8", "train.micro_batch_tokens=96"]).record();
        let episodes = episodes(&outcome);
        assert_eq!(episodes.len(), 8);
        for rows in episodes.values() {
            assert_trained_as_sampled(rows);
            // The plan and the draft are one sequence. A random model's text would not give its ids again.
            let num_calls = rows[0]["extras"]["agent/calls"].as_array().unwrap().len();
            assert_eq!(rows.len(), num_calls - 1);
            assert_eq!(rows.iter().filter(|row| row["own_temperature"] == 0.5).count(), 1);
        }
        assert!(episodes.values().any(|rows| rows.len() == 5) && episodes.values().any(|rows| rows.len() == 6));
        let error = relative_error(&recorded.gradients[0], &gradient_of_calls("qwen3", &outcome, 0.8));
        eprintln!("{algorithm}: the gradient is within {error:.1e} of autograd's");
        assert!(error < 1e-5, "{algorithm}: {error}");
        assert!((outcome.metric(1, "train/token_mult_prob_error") - 1.0).abs() < 1e-4);
        assert_eq!(outcome.metric(1, "episode/sequences") + 1.0, outcome.metric(1, "episode/turns"));
    }
}

#[test]
fn branches_work_with_a_critic_a_penalty_experts_and_several_ranks() {
    let outcome = trial_of("qwen3", "planner")
        .set_all(&["algorithm=(name: \"ppo\", kl_penalty: (name: \"k1\"))", "steps=2"])
        .run();
    assert!(outcome.series("train/token_mult_prob_error").iter().all(|error| (error - 1.0).abs() < 1e-4));

    let outcome = trial_of("qwen3_moe", "planner").run();
    assert!((outcome.metric(1, "train/token_mult_prob_error") - 1.0).abs() < 1e-4);

    let trial = trial_of("qwen3", "planner").set("devices.ranks=2");
    trial.launch().succeeded();
    let outcome = trial.outcome();
    assert_eq!(episodes(&outcome).len(), 8);
    episodes(&outcome).values().for_each(|rows| assert_trained_as_sampled(rows));
    assert!((outcome.metric(1, "train/token_mult_prob_error") - 1.0).abs() < 1e-4);
}

#[test]
fn calls_in_ids_or_in_text_that_extend_each_other_are_one_sequence() {
    for function in ["in_ids", "in_text"] {
        let outcome = trial_of("qwen3", function).run();
        assert_eq!(outcome.rollouts.len(), 8, "{function}");
        episodes(&outcome).values().for_each(|rows| assert_trained_as_sampled(rows));
    }
}

#[test]
fn calls_that_are_nearly_greedy_are_sampled_as_the_run_says() {
    let sampled = |fields: &str| {
        let outcome = trial_of("qwen3", "with_fields").set(format!("agent.args.kwargs.fields={fields}")).run();
        Vec::from_iter(outcome.rollouts.iter().map(|row| row["completion_ids"].clone()))
    };
    let usual = sampled("{}");
    for fields in [r#"{"temperature": 0.01}"#, r#"{"top_k": 1}"#, r#"{"top_p": 0.01}"#] {
        assert_eq!(sampled(fields), usual, "{fields}");
    }
    assert_ne!(sampled(r#"{"temperature": 0.3}"#), usual);
}

#[test]
fn the_penalty_on_length_goes_by_an_episodes_longest_call() {
    for (max_tokens, expected) in [(4, 1.0), (10, 0.0)] {
        let kwargs = format!(r#"agent.args.kwargs={{"fields": {{"max_tokens": {max_tokens}}}, "num_calls": 5}}"#);
        let trial = trial_of("qwen3", "with_fields").set(kwargs);
        let outcome = trial.set_all(&["algorithm.reward_shaping.name=overlong", "rollout.max_new_tokens=10"]).run();
        assert_eq!(outcome.metric(1, "advantage/group_advantages/reward_mean/mean"), expected);
    }
}

#[test]
fn an_agent_that_never_calls_the_policy_is_told_so() {
    let trial = trial_of("qwen3", "with_fields").set(r#"agent.args.kwargs={"fields": {}, "num_calls": 0}"#);
    trial.launch().said(0, &["8 of the agent's episodes made no call to `base_url`"]);
    assert_eq!(trial.outcome().metric(1, "episode/sequences"), 0.0);
}

#[test]
fn a_plain_function_plays_rows_that_have_no_prompt_and_is_evaluated() {
    let rows = String::from_iter(["cats", "dogs", "hens"].map(|things| format!("{}\n", json!({"things": things}))));
    let trial = trial_of("qwen3", "plain").set_file("data.train", &rows).set_all(&[
        "data.eval_fraction=0.3",
        "rollout.max_new_tokens=40",
        r#"rewards=[(name: "regex", args: (pattern: "[0-9]"))]"#,
    ]);
    trial.launch().succeeded();
    let scores = trial.tidepool("eval out --json").succeeded().stdout;
    let outcome = trial.outcome();
    assert_eq!(field::<Value>(&scores.parse().unwrap())["sources"]["data"]["reward"], outcome.metric(1, "eval/reward"));
    for row in &outcome.rollouts {
        assert!(row["prompt"].as_str().unwrap().starts_with("Count "));
        assert_eq!(row["reward"], field::<f64>(&row["rewards"]["agent"]) + field::<f64>(&row["rewards"]["regex"]));
        // Nothing is sampled beyond the request's stop string, which the client does not get.
        let seen = row["extras"]["agent/text"].as_str().unwrap();
        assert_eq!(row["text"].as_str().unwrap().split('e').next(), Some(seen));
        assert_eq!(
            row["finish_reason"] == "stop",
            field::<Vec<u32>>(&row["completion_ids"]).len() < 40 || row["text"] != seen
        );
    }
    let seeds = Vec::from_iter(outcome.rollouts.iter().map(|row| &row["extras"]["agent/seed"]));
    assert!(seeds[0] == seeds[3] && seeds[0] != seeds[4]);
}

#[test]
fn an_agent_that_cannot_work_is_refused_with_the_cause() {
    for (function, setting, cause) in [
        ("missing", "seed=0", "has no function or class `missing`"),
        ("with_no_endpoint", "seed=0", "cannot be called as `with_no_endpoint(row, base_url, api_key)`"),
        ("planner", "data.train=agent:tasks", "no agent that lists its own tasks"),
        ("planner", "agent.max_context=5000", "the model's context is 2048"),
        ("planner", "agent=(name: \"openenv\")", "must be the server's address"),
    ] {
        let refusal = trial_of("qwen3", function).set(setting).refusal();
        assert!(refusal.contains(cause), "{refusal}");
    }
    trial_of("qwen3", "planner").set("data.max_prompt_tokens=9").launch().said(2, &["an agent writes its own prompts"]);
    trial_of("qwen3", "wordy").launch().said(1, &["'well done'; it must return its reward"]);
}

//! What `eval` reports, and whether a run's model behaves elsewhere as it did in the run.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const HELD_OUT: &str = r#"data.eval=[(path: "builtin:sums/eval.jsonl", take: 3)]"#;
/// Every completion has the format, and no random model's is right.
const FORMAT_THEN_ANSWER: &str =
    r#"rewards=[(name: "regex", label: "format", args: (pattern: "")), (name: "exact_match", label: "right")]"#;

fn lines(trial: &Trial, file: &str) -> Vec<Value> {
    let text = fs::read_to_string(trial.path(file)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn accuracy_is_only_of_a_reward_that_is_named() {
    let trial = Trial::new("llama").set_all(&["steps=1", HELD_OUT, FORMAT_THEN_ANSWER]);
    drop(trial.try_run_with(|_| {}).unwrap());
    let figures = |flags: &str| {
        let printed = trial.tidepool(&format!("eval out --json{flags}")).succeeded().stdout;
        serde_json::from_str::<Value>(&printed).unwrap()["sources"]["eval"].take()
    };
    assert_eq!(figures(""), json!({"rows": 3, "reward": 1.0, "rewards/format": 1.0, "rewards/right": 0.0}));
    let named = figures(" -k 2 --accuracy-of right");
    assert_eq!([&named["accuracy"], &named["avg@2"], &named["pass@2"]], [0.0; 3]);
    let misspelt = Trial::new("llama").set_all(&[HELD_OUT, FORMAT_THEN_ANSWER, r#"eval.accuracy_of=["rihgt"]"#]);
    assert!(misspelt.refusal().contains("mean `right`"));

    let outcome = trial.outcome();
    assert_eq!(outcome.metric(1, "eval/source/eval/rewards/format"), 1.0);
    assert!(outcome.metrics[1]["eval/source/eval/accuracy"].is_null());
    let rollout = &outcome.rollouts[0];
    let numbers = rollout["prompt"].as_str().unwrap().split([' ', '.']).filter_map(|word| word.parse::<u32>().ok());
    assert_eq!(rollout["answer"], numbers.sum::<u32>().to_string());
    assert_eq!(rollout["source"], "train");
    assert_eq!(rollout["rewards"], json!({"format": 1.0, "right": 0.0}));
}

#[test]
fn one_reward_needs_no_naming_unless_it_cannot_know_the_answer() {
    for (rewards, named, expected) in [
        (r#"rewards=[(name: "length", weight: -1), (name: "exact_match")]"#, "", Some(0.0)),
        (r#"rewards=[(name: "exact_match", weight: 0), (name: "last_number")]"#, "", None),
        (r#"rewards=[(name: "regex", args: (pattern: ""))]"#, "", None),
        (FORMAT_THEN_ANSWER, r#""format""#, Some(1.0)),
        (FORMAT_THEN_ANSWER, r#""format", "right""#, Some(0.0)),
    ] {
        let outcome =
            Trial::new("llama").set_all(&["steps=0", HELD_OUT, rewards, &format!("eval.accuracy_of=[{named}]")]).run();
        assert_eq!(outcome.metrics[0]["eval/source/eval/accuracy"].as_f64(), expected, "{rewards} {named}");
    }
}

#[test]
fn eval_compares_runs_and_saves_their_completions_in_a_new_file() {
    let trial = Trial::new("llama").set_all(&["steps=1", HELD_OUT, r#"rewards=[(name: "exact_match")]"#]);
    drop(trial.try_run_with(|_| {}).unwrap());
    copy_folder(&trial.path("out"), &trial.path("two"));
    let printed = trial.tidepool("eval out two -k 2 --save saved.jsonl").succeeded().stdout;
    assert_eq!(
        printed,
        "run  source  rows  reward  accuracy  avg@2  pass@2  exact_match\n\
         out  eval       3   0.000     0.000  0.000   0.000        0.000\n\
         two  eval       3   0.000     0.000  0.000   0.000        0.000\n"
    );
    let saved = lines(&trial, "saved.jsonl");
    let count = |run: &str, temperature: f64| {
        saved.iter().filter(|line| line["run"] == run && line["temperature"] == temperature).count()
    };
    assert_eq!([count("out", 0.0), count("out", 1.0), count("two", 0.0), count("two", 1.0)], [3, 6, 3, 6]);
    assert!(saved.iter().all(|line| line["answer"].is_string() && line["rewards"]["exact_match"] == 0.0));

    trial.tidepool("eval out --save saved.jsonl").said(2, &["nothing is overwritten"]);
    assert_eq!(lines(&trial, "saved.jsonl"), saved);
}

/// A LoRA run with settings that an adapter cannot carry, and the greedy completions of its only step.
fn adapted(stop: &str) -> (Trial, Vec<Value>) {
    const TEMPLATE: &str = "{{ greeting }}{% for message in messages %}{{ message.content }} {% endfor %}";
    let trial = Trial::new("llama")
        .set_file("data.chat_template", TEMPLATE)
        .set_file("data.train", r#"{"prompt": "Add 0.", "answer": 0}"#)
        .set_all(&[
            "steps=1",
            "policy.lora=(rank: 2)",
            r#"policy.config_overrides={"rope_theta": 3, "rms_norm_eps": 0.5}"#,
            r#"data.chat_template_args={"greeting": "Hello. "}"#,
            "data.system_prompt=Be brief.",
            // A group's completions are then the same, so the step changes no weight.
            "rollout.top_k=1",
            stop,
        ]);
    drop(trial.try_run_with(|_| {}).unwrap());
    let rollouts = lines(&trial, "out/rollouts.jsonl");
    (trial, rollouts)
}

#[test]
fn a_runs_model_behaves_everywhere_as_it_was_trained() {
    let whole = adapted("rollout.stop=[]").1.remove(0);
    let length = |ids: &Value| ids.as_array().unwrap().len();
    let letter = whole["text"].as_str().unwrap().chars().find(char::is_ascii_alphanumeric).unwrap();
    let stop_string = format!("rollout.stop=[\"{letter}\"]");
    let stop_id = format!("rollout.stop_token_ids=[{}]", whole["completion_ids"][2]);
    let floats = |values: &Value| serde_json::from_value::<Vec<f32>>(values.clone()).unwrap();

    for stop in [&stop_id, &stop_string] {
        let (trial, rollouts) = adapted(stop);
        let expected = &rollouts[0];
        assert!(length(&expected["completion_ids"]) < length(&whole["completion_ids"]));

        let models = "--model out --model out/model --model out/checkpoints/step_1";
        let settings =
            "--set policy.precision=F32 --set devices.threads=1 --set eval.temperature=1 --set rollout.top_k=1";
        trial.tidepool(&format!("eval {models} --data data.train {settings} --save saved.jsonl")).succeeded();
        let saved = lines(&trial, "saved.jsonl");
        assert_eq!(saved.len(), 3);
        for line in saved {
            assert_eq!(
                [&line["prompt_ids"], &line["completion_ids"]],
                [&expected["prompt_ids"], &expected["completion_ids"]]
            );
            assert!(largest_gap(&floats(&line["logprobs"]), &floats(&expected["logprobs"])) < 1e-5);
        }

        let server = Server::start(&trial.path("out/checkpoints/step_1/policy"), &[]);
        let served = |messages: Value| {
            let body = json!({"messages": messages, "temperature": 0, "max_tokens": 12, "return_token_ids": true});
            server.choice("chat/completions", &body)
        };
        let question = json!({"role": "user", "content": "Add 0."});
        let choice = served(json!([question]));
        assert_eq!(
            [&choice["prompt_token_ids"], &choice["token_ids"], &choice["message"]["content"]],
            [&expected["prompt_ids"], &expected["completion_ids"], &expected["text"]]
        );
        let with_own = served(json!([{"role": "system", "content": "No."}, question]));
        assert!(length(&with_own["prompt_token_ids"]) < length(&expected["prompt_ids"]));

        if *stop == stop_string {
            let mut generate = Command::new(env!("CARGO_BIN_EXE_tidepool"));
            generate.arg("generate").arg(trial.path("out/model")).args(["Add 0.", "--dtype", "f32"]);
            let printed = Ended::from(generate.output().unwrap()).succeeded().stdout;
            let escape =
                |c: char| if c.is_control() && !"\n\t".contains(c) { c.escape_debug().to_string() } else { c.into() };
            assert_eq!(printed, String::from_iter(expected["text"].as_str().unwrap().chars().map(escape)) + "\n");
        }
    }
}

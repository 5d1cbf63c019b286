//! Agents on the real `openai`, `verifiers` and `openenv` packages. Every address is on loopback.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::{episodes, field};
use crate::support::*;

/// The interpreter of the environment that `./x` keeps for `package`.
fn python_with(package: &str) -> PathBuf {
    let output = Command::new(fixture("../../x")).args(["python-with", package]).output().unwrap();
    Ended::from(output).succeeded().stdout.trim().into()
}

/// An OpenEnv server of `tests/python/openenv_server.py`.
struct OpenEnvServer {
    child: Child,
    url: String,
}

impl OpenEnvServer {
    fn start(environment: &str) -> Self {
        let mut command = Command::new(python_with("openenv"));
        command.arg(python_file("openenv_server.py")).arg(environment).env("GRADIO_ANALYTICS_ENABLED", "False");
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut url = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut url).unwrap();
        Self { child, url: url.trim().into() }
    }
}

impl Drop for OpenEnvServer {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// Trains `agent` for three steps on its own tasks, under the Python that has `package`.
fn launch(package: &str, agent: &str, settings: &[&str]) -> (Ended, Outcome) {
    let trial = Trial::new("qwen3").set(format!("agent={agent}")).set_all(&["rewards=[]", "data=()", "steps=3"]);
    let trial = trial.set("rollout.prompts_per_step=2").set_all(settings);
    let mut command = trial.command("");
    command.env("TIDEPOOL_PYTHON", python_with(package)).env("PYTHONPATH", python_file(""));
    (command.output().unwrap().into(), trial.outcome())
}

#[track_caller]
fn assert_trained((ended, outcome): (Ended, Outcome), turns: f64) -> Outcome {
    assert!(!ended.succeeded().stderr.contains("the agent"));
    assert_eq!(outcome.series("episode/turns"), [turns; 3]);
    assert_eq!(outcome.series("episode/sequences"), [1.0; 3]);
    assert!(outcome.series("train/grad_norm").iter().all(|&norm| norm > 0.0));
    assert!(outcome.series("train/token_mult_prob_error").iter().all(|error| (error - 1.0).abs() < 1e-4));
    outcome
}

/// What the echo environment gives for the action in `reply`: a tenth for each character, up to 1.
fn echo_reward(reply: &str) -> f64 {
    // Python strips four separators that Rust does not count as white space.
    let is_space = |character: char| character.is_whitespace() || ('\x1c'..='\x1f').contains(&character);
    let action = reply.rsplit("</think>").next().unwrap().trim_matches(is_space);
    (0.1 * action.chars().count() as f64).min(1.0)
}

#[test]
#[ignore = "needs openenv; `./x parity` runs it"]
fn the_environment_that_openenv_ships_trains_by_its_url() {
    // It takes one session at a time, and never ends an episode.
    let server = OpenEnvServer::start("echo");
    let agent = format!(r#"(name: "openenv", args: (url: {:?}, tasks: 20), max_calls: 2)"#, server.url);
    let settings = ["data.eval_fraction=0.1", "rollout.max_new_tokens=5"];
    let outcome = assert_trained(launch("openenv", &agent, &settings), 2.0);
    for rows in episodes(&outcome).values() {
        let replies = field::<Vec<serde_json::Value>>(&rows[0]["messages"]).into_iter().step_by(2);
        let expected: f64 = replies.map(|reply| echo_reward(reply["content"].as_str().unwrap())).sum();
        assert!((field::<f64>(&rows[0]["reward"]) - expected).abs() < 1e-6, "{}", rows[0]);
    }
    assert!(outcome.metric(3, "eval/agent") > 0.0);
}

#[test]
#[ignore = "needs openenv; `./x parity` runs it"]
fn the_tools_of_an_openenv_server_reach_the_prompt() {
    let server = OpenEnvServer::start("tools");
    let agent = format!(r#"(name: "openenv", args: (url: {:?}))"#, server.url);
    let (ended, outcome) = launch("openenv", &agent, &["steps=1"]);
    ended.succeeded();
    let tokenizer = tidepool::api::data::Tokenizer::load(
        &tidepool_hub::ModelSource::open(model_folder("qwen3").to_str().unwrap(), None).unwrap(),
        &Default::default(),
    );
    let prompt = tokenizer.unwrap().spell(&field::<Vec<u32>>(&outcome.rollouts[0]["prompt_ids"]));
    assert!(prompt.contains("Doubles a number.") && prompt.contains(r#"{"task": "Double "#), "{prompt}");
}

#[test]
#[ignore = "needs verifiers; `./x parity` runs it"]
fn a_verifiers_taskset_trains_by_its_name() {
    let outcome = assert_trained(launch("verifiers", r#"(name: "verifiers", args: (id: "letter-tasks"))"#, &[]), 1.0);
    for row in &outcome.rollouts {
        let letters = row["text"].as_str().unwrap().chars().filter(char::is_ascii_alphabetic).count();
        assert_eq!(row["reward"], letters as f64);
        assert_eq!(row["extras"]["agent/letters"], row["reward"]);
    }
    for (env, cause) in [
        (r#"{"agent": {"harness": {"id": "bash"}}}"#, "runs the model's code"),
        (r#"{"agent": {"client": {"type": "eval"}}}"#, "would send episodes to"),
    ] {
        let agent = format!(r#"(name: "verifiers", args: (id: "letter-tasks", env: {env}))"#);
        launch("verifiers", &agent, &[]).0.said(2, &[cause]);
    }
    launch("verifiers", r#"(name: "verifiers", args: (id: "absent"))"#, &[]).0.said(2, &["'absent' not found"]);
}

#[test]
#[ignore = "downloads SmolLM2, and needs openai and transformers; `./x parity` runs it"]
fn the_example_agents_gradient_is_that_of_pytorch() {
    Trial::new("qwen3").python("check_agent.py", &[]);
}

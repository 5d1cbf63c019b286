//! Clients that would cost `serve` or the dashboard its memory, its connections or its time.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use tidepool::updates::{ServedEngine, WeightUpdater};

use crate::support::{Server, Trial, model_folder, read_json, read_weights};

/// `tidepool` with 1 GiB of memory, five minutes of processor time and a limit of `open_files`, given as `soft:hard`.
fn capped(open_files: &str) -> Command {
    let mut command = Command::new("prlimit");
    command.args([&format!("--data={}", 1 << 30), "--cpu=300", &format!("--nofile={open_files}")]);
    command.arg(env!("CARGO_BIN_EXE_tidepool"));
    command
}

fn start(model: &Path, open_files: &str, arguments: &[&str]) -> Server {
    Server::start_by(capped(open_files), model, &[&["--memory", "256MiB"], arguments].concat())
}

fn short_request() -> Value {
    json!({"prompt": "1+1=", "max_tokens": 4, "temperature": 0, "logprobs": 0})
}

/// Connects to the server at `url`, and sends only `start`.
fn half_send(url: &str, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

/// What the server says before it closes `stream`, which it must do within a minute.
fn last_words(mut stream: TcpStream) -> String {
    let mut reply = String::new();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn eight_prompts_of_4_mib_get_a_400_in_little_memory() {
    let server = start(&model_folder("qwen3"), "1024", &[]);
    let text = "1 a ".repeat((1 << 20) - 64);
    let many_messages = vec![json!({"role": "user", "content": "a"}); 120_000];
    let many_calls = json!({"role": "assistant", "tool_calls": vec![json!({"name": "a"}); 100_000]});
    for (route, body, words) in [
        ("completions", json!({"prompt": text}), "the context is 2048 tokens"),
        ("chat/completions", json!({"messages": [{"role": "user", "content": text}]}), "the context is 2048 tokens"),
        ("chat/completions", json!({"messages": many_messages}), "at most 8192"),
        ("chat/completions", json!({"messages": [many_calls]}), "at most 8192"),
    ] {
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let response = server.request(route, &body).timeout(Duration::from_secs(120)).send().unwrap();
                    assert_eq!(response.status(), 400);
                    assert!(response.text().unwrap().contains(words));
                });
            }
        });
    }
    assert!(server.choice("completions", &short_request())["text"].is_string());
}

#[test]
fn half_sent_requests_are_dropped_and_others_are_answered() {
    let own_limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: own_limit.maximum, ..own_limit }).unwrap();
    let head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n";
    let starts = [String::new(), head.into(), format!("{head}content-length: 4000000\r\n\r\n{{")];
    let flood =
        |server: &Server| Vec::from_iter(starts.iter().cycle().take(1050).map(|start| half_send(&server.url, start)));

    // With a higher hard limit, it answers while they are all still open.
    let patient = start(&model_folder("llama"), "1024:2048", &["--request-timeout", "600"]);
    let stalled = flood(&patient);
    assert!(patient.choice("completions", &short_request())["text"].is_string());
    drop(stalled);

    let server = start(&model_folder("llama"), "1024:1024", &["--request-timeout", "2"]);
    let stalled = flood(&server);
    assert!(server.choice("completions", &short_request())["text"].is_string());
    let replies = Vec::from_iter(stalled.into_iter().map(last_words));
    assert_eq!(replies.iter().filter(|reply| reply.starts_with("HTTP/1.1 408")).count(), 350);
}

#[test]
fn the_dashboard_drops_a_half_sent_request() {
    let trial = Trial::new("llama");
    trial.run_until(0);
    let mut command = capped("1024");
    command.arg("dashboard").arg(trial.path("out")).args(["--port", "0"]);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let dashboard = Server { child, url: line.trim().rsplit(' ').next().unwrap().into() };

    let stalled = half_send(&dashboard.url, "GET /api/runs HTTP/1.1\r\n");
    let whole = half_send(&dashboard.url, "GET /api/runs HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
    assert!(last_words(whole).starts_with("HTTP/1.1 200"));
    assert_eq!(last_words(stalled), "");
}

/// A copy of a model that has a long context and never ends a completion by itself.
fn endless_model() -> Trial {
    let trial = Trial::of_copy("llama");
    let mut config: Value = read_json(trial.path("model/config.json"));
    config["max_position_embeddings"] = 100_000.into();
    config["eos_token_id"] = Value::Null;
    fs::write(trial.path("model/config.json"), config.to_string()).unwrap();
    fs::write(trial.path("model/tokenizer_config.json"), "{}").unwrap();
    fs::remove_file(trial.path("model/generation_config.json")).unwrap();
    trial
}

/// The ids that a greedy completion of `prompt` streams.
fn stream_ids(server: &Server, prompt: &[u64], max_tokens: usize) -> impl Iterator<Item = u64> + use<> {
    let body =
        json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": true, "return_token_ids": true});
    let lines = BufReader::new(server.request("completions", &body).send().unwrap()).lines();
    lines.filter_map(|line| {
        let event: Value = serde_json::from_str(line.unwrap().strip_prefix("data: ")?).ok()?;
        event["choices"][0]["token_ids"][0].as_u64()
    })
}

/// Gives `server` the weights of `model`, times `factor`.
fn push(server: &Server, model: &Path, factor: f64) {
    let mut updater = WeightUpdater::new(Arc::new(ServedEngine::new(&server.url, None).unwrap())).unwrap();
    updater.init(None).unwrap();
    let weights = read_weights(model).into_iter().map(|(name, tensor)| (name, tensor * factor));
    updater.push_weights(&Vec::from_iter(weights)).unwrap();
}

#[test]
fn a_push_behind_a_long_completion_takes_effect_and_others_are_answered() {
    let trial = endless_model();
    let model = trial.path("model");
    let server = start(&model, "1024", &["--allow-updates", "--update-wait", "1"]);
    let answer = || server.choice("completions", &short_request())["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    let before = answer();
    // This would take far longer than the server's cap on time.
    let mut long = stream_ids(&server, &[5, 6], 99_000);
    assert!(long.next().is_some());
    push(&server, &model, 2.0);
    assert!((answer() - before).abs() > 1e-3);
}

#[test]
fn a_completion_that_spans_a_push_loses_no_token() {
    let trial = endless_model();
    let model = trial.path("model");
    let server = start(&model, "1024", &["--allow-updates", "--update-wait", "0"]);
    let unbroken = Vec::from_iter(stream_ids(&server, &[5, 6], 600));
    let mut spanning = stream_ids(&server, &[5, 6], 600);
    let first = spanning.next().unwrap();
    push(&server, &model, 1.0);
    assert_eq!(Vec::from_iter([first].into_iter().chain(spanning)), unbroken);
    assert_eq!(unbroken.len(), 600);
}

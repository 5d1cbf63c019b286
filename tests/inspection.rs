//! What a run publishes, through the commands that show it.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// The KV cache and the optimizer's state cannot both fit.
fn swapping() -> Trial {
    Trial::new("llama").set_all(&[
        "rollout.max_new_tokens=48",
        "rollout.decode_slots=16",
        "rollout.kv_cache_tokens=1200",
        "train=(micro_batch_tokens: 64, vocabulary_slice: 64)",
    ])
}

fn tight(trial: Trial) -> Trial {
    let least = plan(&trial).least_budget_bytes();
    trial.set(format!("devices.memory={}B", least + 20_000))
}

fn snapshot(trial: &Trial, folder: &str) -> Value {
    serde_json::from_str(&trial.tidepool(&format!("inspect {folder} --json --moves 64")).stdout).unwrap_or_default()
}

fn items<'a>(value: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value[key].as_array().into_iter().flatten()
}

fn dashboard(trial: &Trial) -> (Running, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidepool"));
    let mut child = command
        .args(["dashboard", ".", "--port", "0"])
        .current_dir(trial.folder.path())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
    (Running(child), line.trim().rsplit(' ').next().unwrap().into())
}

#[test]
fn a_live_run_shows_the_swap_agrees_with_the_allocator_and_is_seen_to_crash() {
    let trial = tight(swapping()).set("steps=100000");
    let child = Running(trial.command("exec 2>/dev/null;").spawn().unwrap());
    let mut seen = BTreeSet::new();
    let mut largest_gap = 0.0_f64;
    assert!(
        eventually(|| {
            let now = snapshot(&trial, "out");
            let Some(device) = items(&now, "devices").next().filter(|_| now["step"].as_u64() > Some(0)) else {
                return false;
            };
            let on_device = || items(&now, "resources").filter(|one| one["location"] == "device");
            assert_eq!(
                (&now["status"], on_device().map(|one| one["bytes"].as_u64()).sum::<Option<u64>>()),
                (&json!("running"), device["used_bytes"].as_u64())
            );
            assert!(device["used_bytes"].as_u64() <= device["capacity_bytes"].as_u64());
            let [allocated, listed] =
                ["allocated_bytes", "listed_bytes"].map(|key| device["measured"][key].as_f64().unwrap());
            largest_gap = largest_gap.max((listed / allocated - 1.0).abs());
            let holds = |kind| on_device().any(|one| one["kind"] == kind && one["bytes"].as_u64() > Some(1000));
            seen.insert((holds("kv_cache"), holds("optimizer_state")));
            seen.contains(&(true, false)) && seen.contains(&(false, true))
        }),
        "{seen:?}"
    );
    assert!(largest_gap < 0.05, "{largest_gap}");
    trial.tidepool("inspect out --moves 64").said(
        0,
        &["running step", "policy optimizer state, ", "to disk: generate needs ", "to device: update uses it"],
    );
    drop(child);
    assert_eq!(snapshot(&trial, "out")["status"], "crashed");
}

#[test]
fn finished_stopped_and_failed_runs_are_told_apart_and_filtered() {
    let trial = Trial::new("llama").set(KL_LOSS);
    trial.run_until(1);
    trial.tidepool("inspect out").said(0, &["stopped at step", "the test says so"]);
    let setting_up = trial.set_up().unwrap();
    trial.tidepool("inspect out").said(0, &["running at step", "setting up"]);
    drop(setting_up);
    trial.launch().succeeded();
    let shown = trial
        .tidepool("inspect out --model reference --each")
        .said(0, &["finished, step 2 of 2", "reference  weights", "layer 1"]);
    assert!(!shown.stdout.contains("policy"));
    let weights = Vec::from_iter(
        items(&snapshot(&trial, "out"), "resources")
            .filter(|one| one["kind"] == "weights")
            .map(|one| (one["model"].to_string(), one["weight_version"].as_u64())),
    );
    assert_eq!(
        BTreeSet::from_iter(weights),
        [("\"policy\"".into(), Some(2)), ("\"reference\"".into(), Some(0))].into()
    );
    trial.tidepool("inspect out --kind wieghts").said(2, &["mean `weights`"]);
    trial.tidepool("inspect nowhere").said(2, &["holds no run"]);
    trial.tidepool("top out").said(2, &["needs a terminal"]);

    let failing = Trial::new("llama").python_reward("def f(completions): raise ValueError()", "");
    failing.launch().said(1, &[]);
    failing.tidepool("inspect out").said(0, &["failed at step 1 of 2: the reward `python` failed"]);
}

#[test]
fn a_trace_has_every_byte_that_moved_in_a_run_or_a_plan_and_publishing_changes_nothing() {
    let trial = tight(swapping()).set_all(&["steps=3", "checkpoint.at_end=false"]);
    trial.launch().succeeded();
    trial.tidepool("trace out --steps 1").succeeded();
    trial.tidepool("trace out").said(2, &["a new file"]);
    trial.tidepool("trace out --steps 7-9 --to other.json").said(2, &["steps 0 to 3"]);
    trial.tidepool("plan out/config.ron --out planned").succeeded();
    trial.tidepool("plan out/config.ron --out out").said(2, &["nothing is overwritten"]);
    assert_eq!(
        (&snapshot(&trial, "planned")["status"], &snapshot(&trial, "planned")["devices"][0]["capacity_bytes"]),
        (&json!("simulated"), &snapshot(&trial, "out")["devices"][0]["capacity_bytes"])
    );
    for file in ["trace.json", "planned/trace.json"] {
        let trace: Value = read_json(trial.path(file));
        let slices =
            |track: u64| {
                Vec::from_iter(items(&trace, "traceEvents").filter(|one| {
                    one["ph"] == "X" && one["pid"] == 2 && one["tid"] == track && one["args"]["step"] == 1
                }))
            };
        assert_eq!(
            Vec::from_iter(slices(1).iter().map(|job| job["name"].as_str().unwrap())),
            ["generate", "train", "update"]
        );
        let in_turn = |pair: &[&Value]| {
            pair[0]["ts"].as_u64().unwrap() + pair[0]["dur"].as_u64().unwrap() <= pair[1]["ts"].as_u64().unwrap()
        };
        assert!([1, 2].into_iter().all(|track| slices(track).windows(2).all(in_turn)) && slices(2).len() > 2, "{file}");
    }
    let events = fs::read_to_string(trial.path("out/inspect/events.jsonl")).unwrap();
    let moves = events
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|event| event["is_copied"] == true);
    let moved = moves.map(|event| event["bytes"].as_f64().unwrap()).sum::<f64>();
    let outcome = trial.outcome();
    assert_eq!(moved, (0..=3).map(|step| outcome.metric(step, "memory/moved_bytes")).sum::<f64>());
    let silent = tight(swapping()).set_all(&["steps=3", "log.inspect=false"]).run();
    assert!(!silent.folder.join("inspect").exists());
    silent.assert_same_run(&outcome);
}

#[test]
fn the_dashboard_only_reads_and_only_the_runs_that_it_was_given() {
    let trial = Trial::new("llama");
    trial.launch().succeeded();
    let (_server, url) = dashboard(&trial);
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let get = |route: &str| client.get(format!("{url}{route}"));
    assert!(
        url.starts_with("http://127.0.0.1:")
            && get("").send().unwrap().headers()["content-security-policy"]
                .to_str()
                .unwrap()
                .starts_with("default-src 'self'")
    );
    assert_eq!(get("api/runs").send().unwrap().json::<Value>().unwrap(), json!({"runs": ["./out"], "newest": "./out"}));
    fs::create_dir(trial.path("out/images")).unwrap();
    fs::write(trial.path("out/images/0a.png"), "").unwrap();
    fs::write(trial.path("private.png"), "").unwrap();
    let requests = [
        get("api/snapshot?run=./out"),
        get("api/snapshot?run=./out/../out"),
        get("api/image?run=./out&image=images/0a.png"),
        get("api/image?run=./out&image=images/../../private.png"),
        get("").header("host", "rebound.example"),
        client.post(format!("{url}api/runs")),
    ];
    assert_eq!(requests.map(|request| request.send().unwrap().status().as_u16()), [200, 404, 200, 404, 403, 405]);
}

#[test]
fn compare_shows_the_settings_that_differ_and_each_runs_results() {
    let trial = Trial::new("llama").set("data.eval=[(path: \"builtin:sums/eval.jsonl\", take: 8)]");
    trial.launch().succeeded();
    fs::rename(trial.path("out"), trial.path("first")).unwrap();
    let trial = trial.set_all(&["policy.optimizer.lr=0.01", "rewards[0].weight=2", "steps=3"]);
    trial.launch().succeeded();

    let shown = trial.tidepool("compare first out").succeeded().stdout;
    let rows = Vec::from_iter(shown.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    for row in ["SETTING first out", "policy.optimizer.lr 0.001 0.01", "status finished finished", "step 2 3"] {
        assert!(rows.iter().any(|found| found == row), "{shown}");
    }
    let json = trial.tidepool("compare first out --json --metric rewards/regex").succeeded().stdout;
    let comparison: Value = serde_json::from_str(&json).unwrap();
    let settings = BTreeSet::from_iter(items(&comparison, "settings").map(|one| one["setting"].as_str().unwrap()));
    assert!(settings.is_superset(&["rewards[0].weight", "steps"].into()) && !settings.contains("seed"), "{json}");

    trial.tidepool("compare first first").said(0, &["The settings are the same."]);
    trial.tidepool("compare first gone").said(2, &["gone holds no run"]);
    trial.tidepool("compare first --metric train/rewrad").said(2, &["train/reward"]);

    let outcome = trial.outcome();
    let result = |metric: &str, statistic: &str| {
        let found = items(&comparison, "results").find(|one| one["metric"] == metric && one["statistic"] == statistic);
        found.unwrap()["values"][1].as_f64().unwrap()
    };
    assert_eq!(result("eval/reward", "first"), outcome.metric(0, "eval/reward"));
    assert_eq!(result("rewards/regex", "last"), outcome.metric(3, "rewards/regex"));
    assert_eq!(result("train/reward", "recent"), outcome.series("train/reward").iter().sum::<f64>() / 3.0);
}

//! What Weights & Biases holds after a crash.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{holding_trial, launch_after, stand_ins, start_and_hold};
use crate::support::{Trial, eventually, peer_python};

fn with_stand_in() -> String {
    format!("export PYTHONPATH={:?};", stand_ins())
}

fn current_id(trial: &Trial) -> String {
    fs::read_to_string(trial.path("out/wandb_id")).unwrap_or_default()
}

/// The stand-in server's file for the current run.
fn on_server(trial: &Trial) -> PathBuf {
    trial.path(&format!("server/{}.jsonl", current_id(trial)))
}

/// Each step with its time, which is never the same in a step that is run again.
fn step_times(log: &Path) -> Vec<Value> {
    let text = fs::read_to_string(log).unwrap_or_default();
    let lines = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines.map(|line| json!([line["step"], line["timing/step_s"]])).collect()
}

/// Kills `trial` in step 4, once it `has_sent` step 3. Returns the id of its run.
fn crash(trial: &Trial, shell: &str, has_sent: impl Fn() -> bool) -> String {
    let mut run = start_and_hold(trial, shell);
    assert!(eventually(has_sent));
    run.kill().unwrap();
    run.wait().unwrap();
    fs::remove_file(trial.path("hold")).unwrap();
    current_id(trial)
}

fn saving_every(steps: u64) -> Trial {
    holding_trial().set(format!("checkpoint=(every_steps: {steps}, background: false)")).set("log.wandb=()")
}

#[test]
fn a_run_with_undone_steps_is_replaced_by_one_with_each_step_as_it_was_finally_run() {
    let trial = saving_every(2);
    let crashed = crash(&trial, &with_stand_in(), || step_times(&on_server(&trial)).len() == 4);
    launch_after(&trial, &with_stand_in()).said(0, &["(step 2)", &format!("takes the place of {crashed}")]);
    assert_eq!(step_times(&on_server(&trial)), step_times(&trial.path("out/metrics.jsonl")));
}

#[test]
fn a_run_with_no_undone_step_goes_on_and_gets_those_that_the_crash_lost() {
    let trial = saving_every(3);
    let crashed = crash(&trial, &with_stand_in(), || step_times(&on_server(&trial)).len() == 4);
    let history = fs::read_to_string(on_server(&trial)).unwrap();
    fs::write(on_server(&trial), String::from_iter(history.split_inclusive('\n').take(2))).unwrap();
    launch_after(&trial, &with_stand_in()).said(0, &["(step 3)"]);

    // A folder of the first release has no such file.
    fs::remove_file(trial.path("out/wandb_progress.json")).unwrap();
    let trial = trial.set("steps=6");
    launch_after(&trial, &with_stand_in()).said(0, &["(step 5)"]);
    assert_eq!(current_id(&trial), crashed);
    assert_eq!(step_times(&on_server(&trial)), step_times(&trial.path("out/metrics.jsonl")));
}

#[test]
#[ignore = "needs wandb"]
fn the_real_packages_offline_files_hold_each_step_once() {
    let shell = format!("export TIDEPOOL_PYTHON={} WANDB_ERROR_REPORTING=false HOME=$PWD;", peer_python());
    let trial = saving_every(2).set("log.wandb.offline=true");
    let progress = trial.path("out/wandb_progress.json");
    let crashed = crash(&trial, &shell, || fs::read_to_string(&progress).is_ok_and(|text| text.contains('4')));
    launch_after(&trial, &shell).said(0, &[&format!("takes the place of {crashed}")]);
    let replacement = current_id(&trial);
    let trial = trial.set("steps=7");
    launch_after(&trial, &shell).said(0, &["(step 5)"]);
    assert_eq!(current_id(&trial), replacement);

    trial.python("wandb_history.py", &["out", "history.jsonl"]);
    assert_eq!(step_times(&trial.path("history.jsonl")), step_times(&trial.path("out/metrics.jsonl")));
    assert_eq!(fs::read_dir(trial.path("out/wandb_undone")).unwrap().count(), 1);
}

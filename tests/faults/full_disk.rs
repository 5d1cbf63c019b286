//! A disk that is full for two seconds, and a log that cannot be written at all.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tidepool_checkpoint::Checkpoint;

use super::{holding_trial, launch_after, stand_ins, start_and_hold};
use crate::ranks::on_ranks;
use crate::support::{Ended, Trial, read_json};

const WAITING: &str = "for room on the disk";

/// The shell commands that make the disk fill up in a write to `file`, after `earlier_writes` to it.
fn filling_up(trial: &Trial, file: &str, earlier_writes: usize) -> String {
    let library = trial.path("full_disk.so");
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(stand_ins().join("full_disk.c"));
    Ended::from(compile.output().unwrap()).succeeded();
    format!("export LD_PRELOAD={library:?} FULL_DISK_AT={file} FULL_DISK_AFTER={earlier_writes};")
}

/// The steps of the event log's updates, of which every line must be whole.
fn steps_with_updates(trial: &Trial) -> Vec<u64> {
    let log = fs::read_to_string(trial.path("out/inspect/events.jsonl")).unwrap();
    let events = log.lines().filter(|line| !line.is_empty()).map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|event| event["phase"] == "update").map(|event| event["step"].as_u64().unwrap()).collect()
}

/// How many of TensorBoard's records have a gradient norm. The records must fill the file.
fn tensorboard_steps(trial: &Trial) -> usize {
    let file = fs::read_dir(trial.path("out/tensorboard")).unwrap().next().unwrap().unwrap();
    let bytes = fs::read(file.path()).unwrap();
    let mut rest = &bytes[..];
    let mut steps = 0;
    while let Some(length) = rest.first_chunk() {
        // A record is its length, a checksum, its body and another checksum.
        let (record, after) = rest.split_at(8 + 4 + u64::from_le_bytes(*length) as usize + 4);
        steps += String::from_utf8_lossy(record).matches("train/grad_norm").count();
        rest = after;
    }
    assert!(rest.is_empty());
    steps
}

#[test]
fn whatever_is_being_written_as_the_disk_fills_nothing_is_lost() {
    let offload = r#"devices.offload=["optimizer_state"]"#;
    let new_trial = || Trial::new("llama").set_all(&["steps=3", "checkpoint=(every_steps: 2)", offload]);
    let unbroken = new_trial();
    unbroken.launch().succeeded();
    let expected_updates = steps_with_updates(&unbroken);
    assert!(expected_updates.contains(&3));
    let unbroken = unbroken.outcome();
    for (file, earlier_writes) in [
        ("metrics.jsonl", 2),
        ("rollouts.jsonl", 1),
        ("events.jsonl", 0),
        ("tfevents", 2),
        ("step_2.partial/policy/optimizer", 0),
        ("step_3.partial/manifest", 0),
        ("model.partial/model", 0),
        // The spill file has no name.
        ("deleted", 1),
    ] {
        let trial = new_trial();
        launch_after(&trial, &filling_up(&trial, file, earlier_writes)).said(0, &[WAITING]);
        assert_eq!(trial.checkpoints(), ["step_2", "step_3"], "{file}");
        for name in trial.checkpoints() {
            Checkpoint::open(&trial.path("out/checkpoints").join(name)).unwrap();
        }
        assert_eq!(steps_with_updates(&trial), expected_updates, "{file}");
        assert_eq!(tensorboard_steps(&trial), 3, "{file}");
        assert_eq!(read_json::<Value>(trial.path("out/inspect/snapshot.json"))["status"], "finished", "{file}");
        trial.outcome().assert_same_run(&unbroken);
    }
}

#[test]
fn the_checkpoint_of_a_stop_outlasts_a_full_disk_on_one_rank_or_several() {
    for ranks in [1, 2] {
        let trial = on_ranks(holding_trial(), ranks);
        let child = start_and_hold(&trial, &filling_up(&trial, "step_3.partial/policy/model", 0));
        rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::TERM).unwrap();
        std::thread::sleep(std::time::Duration::from_secs(1));
        fs::remove_file(trial.path("hold")).unwrap();
        Ended::from(child.wait_with_output().unwrap()).said(75, &[WAITING]);
        Checkpoint::open(&trial.path("out/checkpoints/step_3")).unwrap();
    }
}

#[test]
fn a_log_that_cannot_be_written_has_the_run_save_before_it_fails() {
    let trial = holding_trial();
    let child = start_and_hold(&trial, "");
    fs::rename(trial.path("out/metrics.jsonl"), trial.path("metrics.jsonl")).unwrap();
    fs::create_dir(trial.path("out/metrics.jsonl")).unwrap();
    fs::remove_file(trial.path("hold")).unwrap();
    Ended::from(child.wait_with_output().unwrap()).said(1, &["cannot write out/metrics.jsonl"]);
    assert_eq!(trial.checkpoints(), ["step_4"]);

    fs::remove_dir(trial.path("out/metrics.jsonl")).unwrap();
    fs::rename(trial.path("metrics.jsonl"), trial.path("out/metrics.jsonl")).unwrap();
    trial.launch().said(0, &["(step 4)"]);
    assert_eq!(trial.outcome().series("step"), [1.0, 2.0, 3.0, 4.0, 5.0]);
}

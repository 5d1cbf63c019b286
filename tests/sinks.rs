//! Where metrics go.

use std::fs;
use std::sync::mpsc::{Receiver, Sender, channel};

use tidepool::anyhow::{Result, bail};
use tidepool::prelude::*;

use crate::support::*;

struct Gated(Receiver<()>, Sender<StepRecord>);

impl MetricSink for Gated {
    fn record(&mut self, record: &StepRecord) -> Result<()> {
        let _ = self.0.recv();
        self.1.send(record.clone())?;
        assert!(record.step != 1, "a sink may panic too");
        bail!("it is broken")
    }
}

/// Stops after step 2, and then loses that checkpoint, so that step 2 is logged twice.
fn interrupted(settings: &[&str]) -> Trial {
    let trial = Trial::new("llama")
        .set_all(&["steps=2", "checkpoint.every_steps=1", r#"log.labels=["first", "try"]"#])
        .set_all(settings);
    trial.launch().succeeded();
    fs::remove_dir_all(trial.path("out/checkpoints/step_2")).and(fs::remove_file(trial.path("out/finished"))).unwrap();
    let trial = trial.set("steps=4");
    trial.launch().said(0, &["(step 1)"]);
    trial
}

#[test]
fn a_sink_that_blocks_and_fails_holds_up_nothing_and_gets_every_step() {
    let trial = Trial::new("llama").set("log.samples=3");
    let (gate, opened) = channel();
    let (sender, records) = channel();
    let app = trial.try_run_with(|app| _ = app.add_sink("gated", Gated(opened, sender))).unwrap();
    assert!(records.try_recv().is_err() && trial.path("out/finished").exists());
    drop((gate, app));
    let records = Vec::from_iter(records);
    let outcome = trial.outcome();
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| (record.step, record.samples.len()))),
        [(0, 0), (1, 3), (2, 3)]
    );
    assert_eq!(
        (records[2].metrics.get("train/loss"), &*records[1].samples[0].completion),
        (Some(outcome.metric(2, "train/loss")), outcome.rollouts[0]["text"].as_str().unwrap())
    );
}

#[test]
fn a_resumed_run_has_one_event_file_with_each_step_once() {
    let trial = interrupted(&[]);
    let files = Vec::from_iter(fs::read_dir(trial.path("out/tensorboard")).unwrap());
    let text = String::from_utf8_lossy(&fs::read(files[0].as_ref().unwrap().path()).unwrap()).into_owned();
    assert_eq!(
        (files.len(), text.matches("train/grad_norm").count(), text.matches("    reward: ").count()),
        (1, 4, 16)
    );
}

#[test]
#[ignore = "needs tensorboard"]
fn tensorboards_reader_finds_the_curves_of_a_resumed_run() {
    interrupted(&["data.eval_fraction=0.002"]).python("check_clients.py", &["tensorboard", "out"]);
}

#[test]
#[ignore = "needs wandb"]
fn a_launch_that_undoes_no_step_logs_to_the_same_wandb_run() {
    let shell = format!("export TIDEPOOL_PYTHON={} WANDB_ERROR_REPORTING=false HOME=$PWD;", peer_python());
    let settings = [r#"log.wandb=(project: "sums", offline: true)"#, "log.name=seaweed"];
    let mut trial = Trial::new("llama").set(r#"log.labels=["first", "try"]"#).set_all(&settings);
    for steps in ["steps=2", "steps=4"] {
        trial = trial.set(steps);
        let ended = Ended::from(trial.command(&shell).output().unwrap()).succeeded();
        assert!(!ended.stderr.contains("has failed"), "{}", ended.stderr);
    }
    let id = fs::read_to_string(trial.path("out/wandb_id")).unwrap();
    let folders = fs::read_dir(trial.path("out/wandb"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.to_string_lossy().ends_with(&id));
    let logs = Vec::from_iter(folders.map(|folder| {
        String::from_utf8_lossy(&fs::read(folder.join(format!("run-{id}.wandb"))).unwrap()).into_owned()
    }));
    assert!(
        logs.len() == 2
            && logs.iter().all(|log| ["train/reward", "seaweed", "first", "samples", "table-file"]
                .iter()
                .all(|word| log.contains(word)))
    );
}

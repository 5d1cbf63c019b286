//! A run that is stopped or killed, and then resumed, is the run that would have happened.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tidepool::prelude::{Added, AdvanceSystems, IntoScheduleConfigs, Job, Query, RegisterKernel, Stage, Update};
use tidepool_config::{Purpose, RandomKey};

use crate::support::*;

struct Running {
    child: Child,
    log: BufReader<std::process::ChildStderr>,
}

impl Running {
    fn start(trial: &Trial) -> Self {
        let mut child = trial.command("").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        Self { log: BufReader::new(child.stderr.take().unwrap()), child }
    }

    fn wait_for(&mut self, text: &str) {
        let mut seen = String::new();
        while !seen.contains(text) {
            assert!(self.log.read_line(&mut seen).unwrap() > 0, "it ended before `{text}`: {seen}");
        }
    }

    fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap().success()
        );
    }

    fn end(mut self) -> Ended {
        let mut stderr = String::new();
        self.log.read_to_string(&mut stderr).unwrap();
        Ended { status: self.child.wait().unwrap().code().unwrap_or(-1), stdout: String::new(), stderr }
    }
}

#[test]
fn twenty_kills_some_during_a_save_change_no_bit() {
    let trial = || {
        let rows = "{\"prompt\": \"Add 1 and 2.\"}\n".repeat(3);
        let settings =
            ["steps=50", KL_LOSS, "checkpoint=(every_steps: 1, keep: 1)", "eval=(every_steps: 4, max_new_tokens: 2)"];
        let small =
            ["rollout=(prompts_per_step: 2, completions_per_prompt: 4, max_new_tokens: 4)", "train.updates_per_step=2"];
        Trial::mid_sized().set_all(&settings).set_all(&small).set_file("data.eval", &rows)
    };
    let killed = trial();
    let mut kills_during_a_save = 0;
    let is_saving = || killed.checkpoints().iter().any(|name| name.ends_with(".partial"));
    for kill in 0..20 {
        let mut running = Running::start(&killed);
        // By turns: while it loads, as a checkpoint is being written, anywhere in a step, and in the save after
        // another.
        running.wait_for(["run folder", "/50  reward", "saved", "saved"][kill as usize % 4]);
        let aims_at_a_save = kill % 2 == 1;
        while aims_at_a_save && !is_saving() {
            assert!(running.child.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_micros(200));
        }
        let draw = RandomKey::new(0, Purpose::Shuffle).with(kill).uniform();
        std::thread::sleep(Duration::from_secs_f32(draw * if aims_at_a_save { 0.01 } else { 0.2 }));
        running.child.kill().unwrap();
        assert_eq!(running.end().status, -1, "it ended before it was killed");
        kills_during_a_save += usize::from(is_saving());
    }
    eprintln!("{kills_during_a_save} of 20 kills came during a save; then there were {:?}", killed.checkpoints());
    assert!(kills_during_a_save >= 3);
    killed.launch().said(0, &["resumed from"]);
    assert_eq!(killed.checkpoints(), ["step_50"]);
    let unbroken = trial().set("checkpoint=(at_end: false)");
    unbroken.launch().succeeded();
    killed.outcome().assert_same_run(&unbroken.outcome());
}

#[test]
fn a_stop_at_every_step_of_three_epochs_changes_no_bit() {
    let rows: String = (0..6).map(|row| format!("{{\"prompt\": \"Add {row} and 2.\"}}\n")).collect();
    for variant in ["policy.precision=F32", "policy.precision=Bf16", "policy.lora=(rank: 4)"] {
        let trial = || {
            Trial::new("qwen3")
                .set_all(&["steps=9", "rollout.prompts_per_step=2", KL_LOSS, variant])
                .set_file("data.train", &rows)
        };
        let broken = trial();
        (0..9).for_each(|step| broken.run_until(step));
        assert_eq!(broken.checkpoints(), ["step_7", "step_8"]);
        broken.run().assert_same_run(&trial().run());
    }
}

#[test]
fn signals_and_the_time_limit_save_and_exit_as_resumable() {
    let trial = Trial::new("llama").set("steps=100000");
    for name in ["INT", "TERM", "USR1"] {
        let mut running = Running::start(&trial);
        running.wait_for("/100000  reward");
        if name == "INT" {
            trial.launch().said(2, &["another process is running in out"]);
        }
        running.signal(name);
        running.end().said(
            75,
            &[
                &format!("stopped: the process got SIG{name}"),
                "saved out/checkpoints/step_",
                "`tidepool run --out out`",
            ],
        );
    }
    trial.tidepool("run --out out --set time_limit_minutes=0.03").said(75, &["the time limit is up"]);
    let newest = trial.checkpoints().iter().map(|name| name["step_".len()..].parse::<u64>().unwrap()).max().unwrap();
    let steps = format!("steps={}", newest + 1);
    trial.set(&steps).run().assert_same_run(&Trial::new("llama").set(&steps).run());
}

#[test]
fn a_second_ctrl_c_exits_at_once() {
    let trial = Trial::new("llama").set("steps=100000");
    let mut running = Running::start(&trial);
    running.wait_for("/100000  reward");
    // A pipe that nobody reads stands in for a disk that hangs.
    std::fs::remove_file(trial.path("out/metrics.jsonl")).ok();
    while !Command::new("mkfifo").arg(trial.path("out/metrics.jsonl")).stderr(Stdio::null()).status().unwrap().success()
    {
        std::fs::remove_file(trial.path("out/metrics.jsonl")).unwrap();
    }
    running.signal("INT");
    running.wait_for("a second Ctrl-C");
    running.signal("INT");
    running.end().said(130, &[]);
}

#[test]
fn a_stop_during_an_update_finishes_the_step() {
    struct RequestStop;
    let trial = || Trial::new("llama").set_all(&["steps=3", "train.updates_per_step=2"]);
    let broken = trial();
    let ended = broken.try_run_with(|app| {
        let stop = app.world().resource::<tidepool::prelude::Stop>().clone();
        let interfere = |mut jobs: Query<&mut Job, Added<Job>>| {
            for mut job in jobs.iter_mut().filter(|job| job.phase == "update") {
                let before_the_last_shard = job.stages.len() - 2;
                job.stages.insert(before_the_last_shard, Stage::new(RequestStop));
            }
        };
        app.add_systems(Update, interfere.in_set(AdvanceSystems::Record)).register_kernel(move |RequestStop, _| {
            stop.request("the test says so");
            std::thread::sleep(Duration::from_millis(20));
            Ok(())
        });
    });
    assert!(ended.unwrap_err().is::<tidepool::Stopped>() && broken.checkpoints() == ["step_1"]);
    broken.run().assert_same_run(&trial().run());
}

#[test]
fn updates_that_stay_non_finite_save_and_fail() {
    let trial = Trial::new("llama").set_all(&[
        "steps=9",
        "algorithm.entropy_loss.args.entropy_coef=1e300",
        "train.max_skipped_updates=3",
    ]);
    trial.run_until(1);
    trial.launch().said(1, &["not finite in 3 updates in a row"]);
    trial.launch().said(1, &["not finite in 4 updates in a row"]);
    assert_eq!(trial.checkpoints(), ["step_1", "step_3", "step_4"]);
    assert_eq!(
        relative_error(
            &read_weights(&trial.path("out/checkpoints/step_3/policy"))
                .into_iter()
                .filter(|(name, _)| !name.contains("exp_avg"))
                .collect(),
            &read_weights(&model_folder("llama"))
        ),
        0.0
    );
}

//! Runs and servers under real faults and at their limits.

mod adapters;
mod children;
mod full_disk;
mod hangup;
mod later_imports;
mod restarts;
mod secrets;
mod serving;
mod wandb;

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use crate::support::{Ended, Trial, eventually, fixture};

/// While the file `hold` exists, it waits once three steps have been trained, and makes the file `held`.
const HOLDING_REWARD: &str = r#"
import os, time
def reward(completions, trainer_state, **_):
    while trainer_state.global_step == 3 and os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.02)
    return [len(str(text)) % 5 for text in completions]
"#;

/// A run of five steps, which can be held in its fourth.
fn holding_trial() -> Trial {
    Trial::new("llama").python_reward(HOLDING_REWARD, "workers: 1, timeout_s: 600").set("steps=5")
}

/// Starts `trial` after the commands `shell`, and returns once its reward waits.
fn start_and_hold(trial: &Trial, shell: &str) -> Child {
    fs::write(trial.path("hold"), "").unwrap();
    let child = trial.command(shell).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert!((0..4).any(|_| eventually(|| trial.path("held").exists())));
    child
}

/// Runs `trial` after the commands `shell`.
fn launch_after(trial: &Trial, shell: &str) -> Ended {
    trial.command(shell).output().unwrap().into()
}

/// The folder of the programs that stand in for a terminal, a disk and a server.
fn stand_ins() -> PathBuf {
    fixture("../faults/stand_ins")
}

//! Processes that a reward starts, and that leave its process group.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use super::start_and_hold;
use crate::support::{Trial, eventually};

/// Its first call starts a child in a new group, one in a new session with no environment, and a daemon whose parent
/// has exited. Then it runs `ENDING`.
const REWARD: &str = r#"
import os, signal, subprocess, time
def compute_score(solution_str, **_):
    if os.path.exists("children"):
        return 1
    in_group = subprocess.Popen(["sleep", "120"], preexec_fn=os.setpgrp).pid
    in_session = subprocess.Popen(["/bin/sleep", "120"], start_new_session=True, env={}).pid
    daemon = subprocess.check_output("sleep 120 >/dev/null & echo $!", shell=True, start_new_session=True, text=True)
    with open("children", "w") as file:
        file.write(f"{in_group} {in_session} {daemon}")
    open("held", "w").close()
    ENDING
"#;

fn trial_ending_in(ending: &str, timeout_s: u32) -> Trial {
    let arguments = format!("workers: 1, timeout_s: {timeout_s}");
    Trial::new("llama").set("steps=1").python_reward(&REWARD.replace("ENDING", ending), &arguments)
}

fn running_children(trial: &Trial) -> usize {
    let children = fs::read_to_string(trial.path("children")).unwrap();
    assert_eq!(children.split_whitespace().count(), 3);
    children.split_whitespace().filter(|child| Path::new("/proc").join(child).exists()).count()
}

#[test]
fn they_end_with_a_run_that_is_killed_or_stopped() {
    for signal in [Signal::KILL, Signal::TERM] {
        let trial = trial_ending_in("while True: pass", 600);
        let mut run = start_and_hold(&trial, "");
        assert_eq!(running_children(&trial), 3);
        kill_process(Pid::from_child(&run), signal).unwrap();
        run.wait().unwrap();
        assert!(eventually(|| running_children(&trial) == 0), "{signal:?}");
    }
}

#[test]
fn they_end_with_their_worker_however_that_ends() {
    for (ending, timeout_s, words) in [
        ("return 1", 600, "step"),
        ("os._exit(3)", 600, "exit status: 3"),
        ("os.killpg(0, signal.SIGKILL)", 600, "SIGKILL"),
        ("time.sleep(600)", 3, "no result in 3s"),
    ] {
        let trial = trial_ending_in(ending, timeout_s);
        trial.launch().said(0, &[words]);
        assert_eq!(running_children(&trial), 0, "{ending}");
    }
}

//! Ranks that die, stall, or are asked to stop.

use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{finish, on_ranks};
use crate::support::{Ended, Trial, eventually};

/// While the file `hold` exists, it waits once two steps have been trained. It notes its rank's process and its own.
pub const WAITING_REWARD: &str = r#"
import os, time
def reward(completions, trainer_state, **_):
    if trainer_state.global_step == 2 and os.path.exists("hold"):
        with open(f"{os.environ['RANK']}.partial", "w") as file:
            # The worker's parent is its reaper, whose parent is the rank.
            rank = open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1]
            file.write(f"{rank} {os.getpid()}")
        os.rename(file.name, f"rank_{os.environ['RANK']}")
        while os.path.exists("hold"):
            time.sleep(0.02)
    return [len(str(text)) % 5 for text in completions]
"#;

pub fn waiting_trial() -> Trial {
    Trial::new("llama")
        .python_reward(WAITING_REWARD, "function: \"reward\", workers: 1, timeout_s: 600")
        .set_all(&["steps=4", "checkpoint=(every_steps: 1, background: false)"])
}

/// Returns once both ranks are in step 3, with each one's process and worker.
pub fn hold_at_step_3(trial: &Trial, start: impl FnOnce() -> Child) -> (Child, [[Pid; 2]; 2]) {
    std::fs::write(trial.path("hold"), "").unwrap();
    let child = start();
    let files = ["rank_0", "rank_1"].map(|name| trial.path(name));
    assert!((0..4).any(|_| eventually(|| files.iter().all(|file| file.exists()))));
    let read = |file| {
        let text = std::fs::read_to_string(file).unwrap();
        let (rank, worker) = text.split_once(' ').unwrap();
        [rank, worker].map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap())
    };
    (child, files.map(read))
}

/// Sends `signal` to what `choose` picks of the supervisor and the ranks.
/// Returns how the run ended, once no process is left.
fn disturb(trial: &Trial, signal: Signal, choose: fn(Pid, [Pid; 2]) -> Pid) -> Ended {
    let (child, processes) =
        hold_at_step_3(trial, || trial.command("").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    kill_process(choose(Pid::from_child(&child), processes.map(|[rank, _]| rank)), signal).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500));
    std::fs::remove_file(trial.path("hold")).unwrap();
    let ended = child.wait_with_output().unwrap().into();
    let is_gone =
        |pid: &Pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).ok().is_none_or(|stat| stat.contains(") Z "));
    assert!(eventually(|| processes.as_flattened().iter().all(is_gone)));
    ended
}

#[test]
fn when_a_rank_dies_or_stops_all_end_and_a_restart_gives_the_unbroken_run() {
    let unbroken = finish(on_ranks(waiting_trial(), 2));
    for (signal, choose, status, words) in [
        (
            Signal::KILL,
            (|_, ranks| ranks[1]) as fn(Pid, [Pid; 2]) -> Pid,
            1,
            &["exchange to share completions failed among ranks 0, 1", "rank 1 was killed"][..],
        ),
        (Signal::KILL, |supervisor, _| supervisor, -1, &[]),
        (Signal::TERM, |_, ranks| ranks[1], 75, &["on rank 1, the process got SIGTERM"]),
        (Signal::INT, |supervisor, _| supervisor, 75, &["resumes the run"]),
    ] {
        // A stop saves by itself.
        let trial = on_ranks(waiting_trial(), 2).set(if status == 75 { "checkpoint.every_steps=0" } else { "seed=0" });
        disturb(&trial, signal, choose).said(status, words);
        trial.launch().said(0, &["(step 2)"]);
        trial.outcome().assert_same_run(&unbroken);
    }
}

#[test]
fn a_rank_that_stalls_is_named_within_the_timeout() {
    let trial = on_ranks(waiting_trial(), 2).set("devices.timeout_s=20");
    disturb(&trial, Signal::STOP, |_, ranks| ranks[1])
        .said(1, &["exchange to share completions failed among ranks 0, 1"]);
}

#[test]
fn a_reward_that_fails_on_one_rank_saves_and_stops_them_all() {
    let code = "import os\ndef reward(completions, trainer_state, **_):\n    assert os.environ['RANK'] == '0' or trainer_state.global_step < 1, 'broken here'\n    return [len(str(text)) for text in completions]\n";
    let trial = on_ranks(Trial::new("llama"), 2)
        .python_reward(code, "function: \"reward\"")
        .set("rewards[0].max_failure_rate=0.3");
    trial.launch().said(1, &["broken here"]);
    assert_eq!(trial.checkpoints(), ["step_1"]);
}

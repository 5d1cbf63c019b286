//! Other work on the same cores, and other runs in the same memory.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::Value;
use tidepool_torch::{SpinLimiter, parallel_for};

use crate::support::*;

/// How often the calling thread has given up its core of its own accord.
fn num_sleeps() -> usize {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap().trim().parse().unwrap()
}

/// In how many of 100 parallel loops the calling thread sleeps while it waits for a slower one.
fn num_waits_asleep() -> usize {
    let before = num_sleeps();
    for _ in 0..100 {
        parallel_for(2, 1, |range| {
            if range.start == 1 {
                std::thread::sleep(Duration::from_micros(100));
            }
        });
    }
    num_sleeps() - before
}

#[test]
fn on_busy_cores_a_thread_that_waits_sleeps_and_does_not_spin() {
    // OpenMP counts the threads of the whole process, which other tests would add to.
    in_own_process(|| {
        tch::set_num_threads(2);
        let _limiter = SpinLimiter::for_this_thread(2).unwrap();
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        std::hint::spin_loop()
                    }
                });
            }
            let sleeps = (0..10).any(|_| num_waits_asleep() > 80);
            is_over.store(true, Ordering::Relaxed);
            assert!(sleeps);
        });
    });
}

/// It holds up the run's start while the file `hold` exists, and then its first step for good.
const WAITING_REWARD: &str = r#"
import os, time
open("started", "w").close()
while os.path.exists("hold"):
    time.sleep(0.02)
def reward(completions, **_):
    open("running", "w").close()
    time.sleep(600)
"#;

/// A run that is killed with the test.
struct Running {
    trial: Trial,
    child: Child,
}

impl Running {
    /// Starts a run whose plan takes the whole of its budget, and holds it before it plans.
    fn start(gpu: &FakeGpu) -> Self {
        // Evaluations have so many long completions that their KV cache takes all there is.
        let trial = Trial::new("llama").python_reward(WAITING_REWARD, "workers: 1, timeout_s: 900").set_all(&[
            r#"data.eval=["builtin:sums/eval.jsonl"]"#,
            r#"policy.config_overrides={"max_position_embeddings": 131072}"#,
            "eval=(before_training: false, temperature: 1.0, samples: 512, max_new_tokens: 1000)",
            "rollout.decode_slots=65536",
        ]);
        fs::write(trial.path("hold"), "").unwrap();
        let child = trial.command_on(gpu).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut running = Self { trial, child };
        running.wait_for("started");
        running
    }

    fn wait_for(&mut self, file: &str) {
        let has_ended = |child: &mut Child| child.try_wait().unwrap().is_some();
        assert!((0..10).any(|_| eventually(|| self.trial.path(file).exists() || has_ended(&mut self.child))));
        if has_ended(&mut self.child) {
            let lines = BufReader::new(self.child.stderr.take().unwrap()).lines();
            panic!("{}", Vec::from_iter(lines.map(Result::unwrap)).join("\n"));
        }
    }

    /// Lets it plan, and returns the bytes that its tensors may take.
    fn budget_bytes(&mut self) -> f64 {
        fs::remove_file(self.trial.path("hold")).unwrap();
        self.wait_for("running");
        let capacity = || {
            let snapshot = fs::read(self.trial.path("out/inspect/snapshot.json")).ok()?;
            serde_json::from_slice::<Value>(&snapshot).ok()?["devices"][0]["capacity_bytes"].as_f64()
        };
        assert!(eventually(|| capacity().is_some()));
        capacity().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn runs_that_start_together_share_a_gpu_and_one_that_was_killed_claims_nothing() {
    let machine = format!("shared{}", std::process::id());
    let gpu = FakeGpu::null().with("NULL_GPU_CARD", "t4").with("NULL_GPU_MACHINE", machine);
    let mut together = [Running::start(&gpu), Running::start(&gpu)];
    let shares = together.each_mut().map(Running::budget_bytes);
    drop(together);

    let whole = Running::start(&gpu).budget_bytes();
    for share in shares {
        assert!((0.45..0.58).contains(&(share / whole)), "{shares:?} of {whole}");
    }
}

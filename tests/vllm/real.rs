//! The recipe against a real server. No suite runs these; docs/vllm.md says how to.

use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepool::prelude::*;

use super::{MISMATCH, from_recipe};
use crate::support::{Outcome, Trial};

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("this test needs {name}; see docs/vllm.md"))
}

/// The recipe with its own model, and a hold on the server, which takes one run at a time.
fn recipe() -> (Trial, MutexGuard<'static, ()>) {
    static SERVER: Mutex<()> = Mutex::new(());
    let mut trial = from_recipe(Trial::new("llama"));
    trial.overrides = vec![format!("vllm.urls=[{:?}]", variable("TIDEPOOL_VLLM_URL"))];
    let trial = trial.set_all(&["eval.before_training=false", "checkpoint.at_end=false"]);
    (trial, SERVER.lock().unwrap_or_else(PoisonError::into_inner))
}

fn assert_agreement(outcome: &Outcome) {
    for key in [MISMATCH, "train/reward", "sync/probe_gap", "timing/generate_s", "timing/push_s", "timing/step_s"] {
        eprintln!("{key}: {:.6?}", outcome.series(key));
    }
    assert!(outcome.series(MISMATCH).iter().all(|&error| error < 1.01));
    // It would grow with training if a push left any tensor out.
    let gaps = outcome.series("sync/probe_gap");
    assert!(gaps.iter().all(|&gap| gap < 10.0 * gaps[0]));
}

#[test]
#[ignore = "needs a vLLM server"]
fn sums_is_learned_at_two_temperatures() {
    for temperature in [1.0, 0.7] {
        let (trial, _server) = recipe();
        let outcome = trial.set(format!("rollout.temperature={temperature}")).run();
        let accuracy = outcome.metric(outcome.metrics.len() - 1, "eval/reward");
        eprintln!("temperature {temperature}: held-out accuracy {accuracy}");
        assert_agreement(&outcome);
        assert!(accuracy > 0.5);
    }
}

#[test]
#[ignore = "needs a vLLM server, and a command that restarts it"]
fn a_server_that_is_killed_mid_run_gets_its_weights_back() {
    let (trial, _server) = recipe();
    let command = variable("TIDEPOOL_VLLM_RESTART");
    let restarting = Arc::new(Mutex::new(None::<Child>));
    let started = restarting.clone();
    let restart = move |opened: Single<&Step, Added<Step>>| {
        if opened.number == 3 {
            *started.lock().unwrap() = Some(Command::new("sh").args(["-c", &command]).spawn().unwrap());
        }
    };
    // With one request at a time, the round outlasts the kill even on a GPU.
    let outcome = trial.set_all(&["steps=4", "data.eval=[]", "eval=()", "vllm.concurrency=1"]).run_with(|app| {
        app.add_systems(Update, restart.in_set(TickSystems::Report));
    });
    assert!(restarting.lock().unwrap().take().unwrap().wait().unwrap().success());
    eprintln!("reloads {:?}, redone {:?}", outcome.series("sync/reloads"), outcome.series("sync/redone_rounds"));
    assert_agreement(&outcome);
    assert_eq!(outcome.series("sync/reloads"), [0.0, 0.0, 1.0, 0.0]);
}

//! A server that restarts, fails or stays away.

use std::process::Stdio;

use serde_json::{Value, json};

use super::stand_in::{Answer, Call, StandIn, State};
use super::{assert_on_policy, through};
use crate::support::{Ended, Outcome, Trial, eventually, relative_error};

/// Makes a bad answer of a sound one.
type Spoil = fn(Value) -> Answer;

/// The stand-in's draws follow from the seeds that it is sent, so a fault that is handled changes nothing.
#[track_caller]
fn assert_unharmed(outcome: &Outcome, unbroken: &Outcome) {
    assert!(outcome.rollouts == unbroken.rollouts && !outcome.rollouts.is_empty());
    assert_eq!(relative_error(&outcome.weights(), &unbroken.weights()), 0.0);
}

/// Restarts the server at the `nth` call that `is_due`, and has it stay down for a few more.
fn restart_at(mut nth: usize, is_due: fn(&Call, &State) -> bool) -> impl FnMut(&Call, &mut State) -> Option<Answer> {
    let mut unanswered = 0;
    move |call, state| {
        if nth > 0 && is_due(call, state) {
            nth -= 1;
            if nth == 0 {
                state.restart();
                unanswered = 3;
            }
        }
        (unanswered > 0).then(|| {
            unanswered -= 1;
            Answer::HangUp
        })
    }
}

fn in_step_3(call: &Call, state: &State) -> bool {
    call.is_rollout() && state.pushes == 3
}

#[test]
fn nothing_that_a_restarted_server_samples_is_trained_on() {
    let unbroken = through(&StandIn::start("llama")).run();
    assert_on_policy(&unbroken);
    // The version must be enough on its own, and so must the probe.
    for (has_versions, tolerance) in [(true, "vllm.tolerance=1e6"), (false, "vllm.tolerance=None")] {
        let server = StandIn::start("llama");
        let mut restart = restart_at(3, in_step_3);
        server.follow(move |call, state| match call.route.contains("weight") && !has_versions {
            true => Some(Answer::Reply(404, String::new())),
            false => restart(call, state),
        });
        let outcome = through(&server).set(tolerance).run();
        assert_unharmed(&outcome, &unbroken);
        assert_eq!(["sync/reloads", "sync/redone_rounds"].map(|key| outcome.series(key)), [[0.0, 0.0, 1.0]; 2]);
    }

    // It has loaded the weights, and has yet to be told their version.
    let server = StandIn::start("llama");
    server.follow(restart_at(3, |call, _| call.route == "update_weight_version"));
    assert_unharmed(&through(&server).set("vllm.tolerance=1e6").run(), &unbroken);
}

#[test]
fn a_server_that_stays_away_stops_the_run_and_it_resumes_to_the_bit() {
    let trial = |server: &StandIn| {
        through(server).set_all(&[
            "vllm.patience_s=0.3",
            r#"data.eval=[(path: "builtin:sums/eval.jsonl", take: 2)]"#,
            "eval=(every_steps: 2, before_training: false)",
        ])
    };
    let unbroken = trial(&StandIn::start("llama")).run();
    let moments: [(fn(&Call, &State) -> bool, &str); 3] = [
        (|call, state| call.is_rollout() && state.pushes == 2, "step_1"),
        (|call, state| call.route == "collective_rpc" && state.pushes == 2, "step_2"),
        (|call, _| call.is_rollout() && call.body["temperature"] == 0.0, "step_2"),
    ];
    for (is_due, saved) in moments {
        let server = StandIn::start("llama");
        let trial = trial(&server);
        stop_then_resume(&server, &trial, is_due, saved);
        let outcome = trial.outcome();
        assert_unharmed(&outcome, &unbroken);
        assert_eq!(outcome.metric(2, "eval/reward"), unbroken.metric(2, "eval/reward"));
    }
}

fn stop_then_resume(server: &StandIn, trial: &Trial, is_due: fn(&Call, &State) -> bool, saved: &str) {
    let mut is_away = false;
    server.follow(move |call, state| {
        is_away |= is_due(call, state);
        is_away.then_some(Answer::HangUp)
    });
    trial.launch().said(75, &["cannot be reached", "has not come back", "resumes the run"]);
    assert_eq!(trial.checkpoints(), [saved]);
    server.behave();
    trial.launch().said(0, &["resumed from"]);
}

#[test]
fn a_run_resumes_after_a_server_leaves_while_a_step_trains_or_with_several_ranks() {
    let in_step_2 = |call: &Call, state: &State| call.is_rollout() && state.pushes == 2;
    let ahead = "sync.asynchronous=true";
    let ranks = "devices.ranks=2";
    for (settings, saved) in [(&[ahead][..], "step_2"), (&[ranks], "step_1"), (&[ahead, ranks], "step_2")] {
        let server = StandIn::start("llama");
        let trial = through(&server)
            .set_all(&["vllm.patience_s=0.3", "vllm.timeout_s=20", "devices.timeout_s=60"])
            .set_all(settings);
        stop_then_resume(&server, &trial, in_step_2, saved);
        let outcome = trial.outcome();
        assert_eq!(outcome.series("sample/groups"), [4.0; 3]);
        assert!(outcome.metric(3, super::MISMATCH) < 1.001, "{settings:?}");
    }
}

#[test]
fn a_signal_does_not_wait_for_a_server_that_is_away_or_stalls() {
    for answer in [|| Answer::HangUp, || Answer::Stall] {
        let server = StandIn::start("llama");
        server.follow(move |_, state| (state.pushes == 1 && state.is_paused).then(answer));
        let trial = through(&server);
        let mut child = trial.command("").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert!(eventually(|| server.state().calls.iter().filter(|call| call.route == "collective_rpc").count() > 1));
        let process = rustix::process::Pid::from_child(&child);
        rustix::process::kill_process(process, rustix::process::Signal::TERM).unwrap();
        assert!(eventually(|| child.try_wait().unwrap().is_some()));
        Ended::from(child.wait_with_output().unwrap()).said(75, &["SIGTERM"]);
        assert_eq!(trial.checkpoints(), ["step_1"]);
    }
}

#[test]
fn a_push_that_cannot_be_written_saves_the_run() {
    let server = StandIn::start("llama");
    let trial = through(&server);
    let folder = trial.path("shared");
    let trial = trial.set(format!("vllm.folder={folder:?}"));
    server.follow(move |call, state| {
        if call.is_rollout() && state.pushes == 2 && folder.is_dir() {
            std::fs::remove_dir_all(&folder).and_then(|()| std::fs::write(&folder, "")).unwrap();
        }
        None
    });
    trial.launch().said(1, &["cannot write the weights"]);
    assert_eq!(trial.checkpoints(), ["step_2"]);
}

fn with(mut reply: Value, pointer: &str, value: Value) -> Answer {
    *reply.pointer_mut(pointer).unwrap() = value;
    reply.into()
}

/// Each bad answer, with the exit status and the words of a run that gets nothing else.
const SPOILS: [(Spoil, i32, &str); 10] = [
    (|_| Answer::Stall, 75, "did not answer within 2 s"),
    (|_| Answer::Reply(503, "busy".into()), 75, "503 Service Unavailable: busy"),
    (|reply| with(reply, "/choices/0/finish_reason", "abort".into()), 75, "aborted a request"),
    (|_| Answer::Reply(500, json!({"error": {"message": "\u{1b}[2Joops"}}).to_string()), 1, " [2Joops"),
    (|_| Answer::Reply(200, String::new()), 1, "answered /v1/completions with ``"),
    (|_| Answer::Reply(200, "<html>".into()), 1, "with `<html>`"),
    (|reply| with(reply, "/choices", json!([])), 1, "gave 0 completion(s) for 4"),
    (|reply| with(reply, "/choices/0/token_ids", json!([])), 1, "an empty completion"),
    (|reply| with(reply, "/choices/0/logprobs/token_logprobs", json!([])), 1, "gave 0 log-probabilities"),
    (|reply| with(reply, "/choices/0/logprobs/token_logprobs/0", json!(-9999.0)), 1, "log-probability -9999"),
];

#[test]
fn errors_empty_replies_and_timeouts_are_retried() {
    let server = StandIn::start("llama");
    let mut spoils = SPOILS.iter();
    let mut seen = Vec::new();
    // The first request for each group gets the next of them.
    server.follow(move |call, state| {
        let is_new = call.is_rollout() && !seen.contains(&call.body);
        seen.push(call.body.clone());
        is_new.then(|| spoils.next()).flatten().map(|(spoil, ..)| spoil(state.answer(call).unwrap()))
    });
    let outcome = through(&server).set("vllm.timeout_s=2").run();
    assert!(server.state().calls.iter().filter(|call| call.is_rollout()).count() >= 12 + SPOILS.len());
    assert_unharmed(&outcome, &through(&StandIn::start("llama")).run());
}

#[test]
fn errors_that_last_make_the_run_save_and_say_why() {
    let final_spoils: [(Spoil, i32, &str); 2] = [
        (|_| Answer::Reply(400, json!({"error": {"message": "too long"}}).to_string()), 1, "400 Bad Request: too long"),
        (|reply| with(reply, "/choices/0/token_ids/0", 9000.into()), 1, "sampled 9000, which is not a token"),
    ];
    for (spoil, status, words) in SPOILS.into_iter().chain(final_spoils) {
        let server = StandIn::start("llama");
        server.follow(move |call, state| {
            (call.is_rollout() && state.pushes == 2).then(|| spoil(state.answer(call).unwrap()))
        });
        let trial = through(&server).set_all(&["vllm.timeout_s=2", "vllm.patience_s=0"]);
        assert!(!trial.launch().said(status, &[words]).stderr.contains('\u{1b}'));
        assert_eq!(trial.checkpoints(), ["step_1"], "{words}");
    }
}

#[test]
fn a_push_that_does_not_take_effect_ends_the_run() {
    let reloads: [(fn() -> Answer, &str); 2] = [
        (|| json!({}).into(), "from the trainer's"),
        (|| Answer::Reply(500, "no such folder".into()), "check that it can read"),
    ];
    for (answer, words) in reloads {
        let server = StandIn::start("llama");
        server.follow(move |call, state| (call.route == "collective_rpc" && state.pushes > 0).then(answer));
        let trial = through(&server);
        trial.launch().said(1, &[words]);
        assert_eq!(trial.checkpoints(), ["step_1"]);
        assert_eq!(server.state().calls.iter().filter(|call| call.is_rollout()).count(), 4);
    }
}

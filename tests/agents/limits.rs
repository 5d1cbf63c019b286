//! Agents that hang, fail, loop or are killed.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;
use tidepool::experience::OpenEpisode;
use tidepool::prelude::*;

use super::{assert_trained_as_sampled, episodes, field, trial_of};
use crate::support::*;

#[test]
fn a_thousand_episodes_are_open_at_once_and_each_fault_costs_only_its_own() {
    let trial = trial_of("qwen3", "in_a_crowd").set_all(&[
        "rollout=(prompts_per_step: 125, completions_per_prompt: 8, max_new_tokens: 2)",
        "agent.max_calls=4",
        "agent.timeout_s=25",
    ]);
    let most_open = Arc::new(AtomicUsize::new(0));
    let watch = {
        let most_open = most_open.clone();
        move |open: Query<&OpenEpisode>| {
            most_open.fetch_max(open.iter().len(), Ordering::Relaxed);
        }
    };
    let add_watch = |app: &mut App| {
        app.add_systems(Update, watch);
    };
    let mut app = trial.try_run_with(add_watch).unwrap();
    assert_eq!(most_open.load(Ordering::Relaxed), 1000);
    assert_eq!(app.world_mut().query::<&OpenEpisode>().iter(app.world()).len(), 0);
    drop(app);

    let outcome = trial.outcome();
    let episodes = episodes(&outcome);
    assert_eq!(episodes.len(), 1000);
    // Ten each have hung, raised, exited and looped. Those that dropped a connection went on.
    assert_eq!(outcome.metric(1, "rewards/agent/failures"), 40.0);
    let mut numbers = BTreeSet::new();
    for rows in episodes.values() {
        let number: u64 = rows[0]["prompt"].as_str().unwrap().strip_prefix("episode ").unwrap().parse().unwrap();
        assert!(numbers.insert(number) && rows.iter().all(|row| row["prompt"] == rows[0]["prompt"]));
        if [1, 2, 3, 5].contains(&(number % 100)) {
            assert_eq!(rows[0]["reward"], 0.0);
            assert_eq!(rows.len(), if number % 100 == 5 { 4 } else { 1 });
        } else {
            assert_eq!(rows[0]["extras"]["agent/number"], number);
            assert_eq!(rows[0]["reward"], 1.0 + (number % 2) as f64);
            assert!(field::<u64>(&rows[0]["extras"]["agent/threads"]) < 8);
        }
    }
}

#[test]
fn only_the_key_of_an_open_episode_is_taken() {
    let outcome = trial_of("qwen3", "with_an_old_key").set_all(&["agent.concurrency=1", "steps=2"]).run();
    assert_eq!(outcome.rollouts.len(), 16);
    for (index, row) in outcome.rollouts.iter().enumerate() {
        assert_eq!(row["prompt"], "own");
        assert_eq!(field::<Vec<u16>>(&row["extras"]["agent/statuses"]), vec![401; index + 2]);
    }
}

#[test]
fn an_episode_is_refused_past_each_of_its_limits() {
    let sampled = |row: &Value| field::<Vec<usize>>(&row["loss_mask"]).iter().sum::<usize>();
    let run = |limit: &str| {
        let outcome = trial_of("qwen3", "greedy_for_more").set(limit).run();
        let setting = limit.split_once('=').unwrap().0;
        assert_eq!(outcome.rollouts.len(), 8);
        for row in &outcome.rollouts {
            let refusal = row["extras"]["agent/refusal"].as_str().unwrap();
            assert!(refusal.starts_with("400") && refusal.contains(setting), "{refusal}");
        }
        outcome
    };
    assert_eq!(run("agent.max_calls=3").metric(1, "episode/turns"), 3.0);
    assert!(run("agent.max_tokens=14").rollouts.iter().all(|row| sampled(row) == 14));
    for row in &run("agent.max_context=70").rollouts {
        let length = ["prompt_ids", "completion_ids"].map(|key| row[key].as_array().unwrap().len());
        assert!((40..=70).contains(&(length[0] + length[1])), "{length:?}");
    }
}

#[test]
fn code_that_never_gives_way_is_interrupted_alone() {
    for (function, timeout_s, cause) in
        [("blocking_the_loop", 10, "held up the event loop"), ("spinning", 5, "took over 5 s")]
    {
        let trial = trial_of("qwen3", function).set(format!("agent.timeout_s={timeout_s}"));
        trial.launch().said(0, &["the agent failed on 1 of 8", cause]);
        let outcome = trial.outcome();
        assert_eq!(episodes(&outcome).values().filter(|rows| rows[0]["reward"] != 0.0).count(), 7);
    }
}

#[test]
fn an_episode_is_not_charged_for_the_time_in_which_others_block_the_loop() {
    // Together they block it for twice the limit.
    let trial = trial_of("qwen3", "blocking_a_little").set_all(&["agent.timeout_s=8", "rollout.prompts_per_step=8"]);
    assert_eq!(trial.run().metric(1, "train/reward"), 1.0);
}

#[test]
fn the_episodes_of_a_worker_that_crashes_are_played_again() {
    let trial = trial_of("qwen3", "crashing_once");
    let marker = format!("agent.args.kwargs.marker={}", trial.path("crashed").display());
    let trial = trial.set(marker);
    let ended = trial.launch().said(0, &["are played again", "exit status: 7"]);
    assert!(!ended.stderr.contains("the agent failed"));
    let outcome = trial.outcome();
    assert_eq!(episodes(&outcome).len(), 8);
    episodes(&outcome).values().for_each(|rows| assert_trained_as_sampled(rows));
}

#[test]
fn only_the_episodes_that_crash_or_freeze_their_worker_fail() {
    for (holds_lock, num_prompts) in [(false, 8), (true, 2)] {
        let trial = trial_of("qwen3", "ending_its_process").set(format!("agent.args.kwargs.holds_lock={holds_lock}"));
        let outcome = trial.set(format!("rollout.prompts_per_step={num_prompts}")).set("agent.timeout_s=20").run();
        assert_eq!(outcome.rollouts.len(), 4 * num_prompts);
        assert!(outcome.metric(1, "rewards/agent/failures") > 0.0);
        for row in &outcome.rollouts {
            let is_fatal = field::<u32>(&row["completion_ids"][0]) % 8 == 3;
            assert_eq!(row["reward"], if is_fatal { 0.0 } else { 1.0 });
        }
    }
}

#[test]
fn inspect_shows_open_episodes_and_a_killed_run_resumes() {
    let trial = trial_of("qwen3", "waiting_for").set_all(&["steps=3", "checkpoint.every_steps=1"]);
    let arguments = format!("agent.args.kwargs=(gate: {:?}, free_episodes: 8)", trial.path("gate"));
    let trial = trial.set(arguments);
    let mut child = trial.command("").stderr(Stdio::null()).spawn().unwrap();
    let is_waiting = || {
        let shown = trial.tidepool("inspect out").stdout;
        shown.contains("step 2 of 3") && shown.contains("EPISODE (8 OPEN)") && shown.matches("acting").count() == 8
    };
    let has_waited = eventually(|| is_waiting() && trial.checkpoints() == ["step_1"]);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(has_waited);

    std::fs::write(trial.path("gate"), "").unwrap();
    trial.tidepool("run --out out").said(0, &["resumed from", "(step 1)"]);
    let outcome = trial.outcome();
    assert_eq!(outcome.series("episode/turns"), [1.0; 3]);
    assert_eq!(Vec::from_iter(episodes(&outcome).keys().map(|[step, ..]| *step)), [[1; 8], [2; 8], [3; 8]].concat());
}

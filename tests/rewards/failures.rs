//! What a completion scores when a reward or an environment forks, fails, or cannot be reached.

use std::fs;

use serde_json::json;

use super::{ROWS, four_rows, small_game};
use crate::episodes::GAME;
use crate::support::*;

const FORK: &str = "import os, sys
def fork(ending):
    if (child := os.fork()) == 0:
        if ending == 0: raise ValueError('in the child')
        if ending == 1: sys.exit(3)
        return
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == [1, 3, 0][ending]
";

fn rewards_of(outcome: &Outcome) -> Vec<Option<f64>> {
    outcome.rollouts.iter().map(|rollout| rollout["reward"].as_f64()).collect()
}

#[test]
fn the_child_of_a_reward_that_forks_never_answers() {
    let score = "def compute_score(solution_str, **_):
    FORK
    return len(solution_str) if os.getpid() == WORKER else -1
import os
WORKER = os.getpid()";
    let expected = rewards_of(&four_rows().python_reward(&score.replace("FORK", "pass"), "workers: 1").run());
    let forking = score.replace("FORK", "fork(len(solution_str) % 3)");
    for prefix in ["", "async "] {
        let outcome = four_rows().python_reward(&format!("{FORK}{prefix}{forking}"), "workers: 1").run();
        assert_eq!(rewards_of(&outcome), expected, "{prefix}");
    }
}

#[test]
fn the_child_of_an_environment_that_forks_never_answers() {
    let forking = GAME.replace("self.left -= 1", "self.left -= 1; fork(self.left)");
    let run = |code: &str| small_game(code).run().rollouts;
    assert!(run(&format!("{FORK}{forking}")) == run(GAME));
}

#[test]
fn a_reply_to_another_call_is_never_taken() {
    let code = r#"import gc, io
def compute_score(solution_str, extra_info, **_):
    if extra_info['stray']:
        replies = next(one for one in gc.get_objects() if isinstance(one, io.BufferedWriter) and one.fileno() > 2)
        replies.write(b'[0, {"result": [{"value": 9}]}]\n')
    return 1"#;
    let rows = [true, false, false, false].map(|stray| format!("{}\n", json!({"prompt": "a", "stray": stray})));
    let trial = four_rows().set_file("data.train", &rows.concat()).python_reward(code, "workers: 1");
    trial.launch().said(0, &["failed on 4 of 16", "something other than the reply"]);
    assert_eq!(trial.outcome().metric(1, "train/reward"), 0.75);
}

#[test]
fn a_reward_that_raises_on_wrong_answers_gives_the_run_of_one_that_scores_them() {
    // Every completion of the first row is wrong, and only those of the last are never raised on.
    let code = "def compute_score(solution_str, extra_info, right, wrong, raises, **_):
    row = extra_info['row']
    if row > 0 and (row == 1 or sum(solution_str.encode()) % 2): return right
    assert not raises or row == 3
    return wrong";
    let rows = [0, 1, 2, 3].map(|row| format!("{}\n", json!({"prompt": format!("{row}"), "row": row}))).concat();
    for (right, wrong, weight) in [(1, 0, 1), (-2, -5, 1), (0, 7, -1)] {
        let run = |raises: bool| {
            let kwargs = json!({"right": right, "wrong": wrong, "raises": raises});
            four_rows()
                .set_file("data.train", &rows)
                .set_file("data.eval", &rows)
                .python_reward(code, &format!("workers: 1, kwargs: {kwargs}"))
                .set(format!("rewards[0].weight={weight}"))
                .set_all(&["rewards[0].max_failure_rate=0.9", "eval.samples=4", "eval.temperature=1"])
                .run()
        };
        let raising = run(true);
        let scoring = run(false);
        assert!(raising.metric(1, "rewards/python/failures") > 4.0 && raising.metric(1, "train/grad_norm") > 0.0);
        for key in ["train/reward", "rewards/python", "eval/reward", "eval/python"] {
            assert_eq!(raising.metric(1, key), scoring.metric(1, key), "{key} from {wrong} to {right}");
        }
        assert_eq!(relative_error(&raising.weights(), &scoring.weights()), 0.0);
    }
}

#[test]
fn a_failure_costs_something_where_no_completion_is_scored_as_wrong() {
    for (right, weight, expected) in [(1, 1, 0.75), (0, -1, -0.25)] {
        let code = format!("def f(prompts, **_):\n    assert prompts[0] != '0'\n    return [{right}] * len(prompts)");
        let outcome = four_rows().python_reward(&code, "workers: 1").set(format!("rewards[0].weight={weight}")).run();
        assert_eq!(outcome.metric(1, "train/reward"), expected);
    }
}

#[test]
fn none_or_nan_from_one_trl_reward_leaves_the_others() {
    let code = "def gaps(prompts, **_): return [1, None, float('nan'), 0]
def steady(prompts, **_): return [2] * len(prompts)";
    let outcome = super::frameworks::with_functions(four_rows(), code, &["gaps", "steady"]).run();
    assert_eq!(rewards_of(&outcome), [3.0, 2.0, 2.0, 2.0].map(Some).repeat(4));
    assert_eq!(outcome.metric(1, "rewards/gaps"), 0.5);
    assert!(outcome.metrics.iter().all(|step| step.get("rewards/gaps/failures").is_none()));
}

#[test]
fn an_outage_is_left_out_and_counted_apart() {
    let code = "def f(prompts, **_):
    if prompts[0] == '0': raise RuntimeError('no judge') from ConnectionRefusedError()
    return [1] * len(prompts)";
    let trial = four_rows().set_file("data.eval", ROWS).python_reward(code, "workers: 1");
    trial.launch().said(0, &["was unavailable for 4 of 16 completions, which are left out", "no judge"]);
    let outcome = trial.outcome();
    assert_eq!(["train/reward", "eval/reward"].map(|key| outcome.metric(1, key)), [1.0, 1.0]);
    assert_eq!(outcome.metric(1, "rewards/python/outages"), 4.0);
    let last_step = outcome.metrics[1].as_object().unwrap();
    let accuracies = last_step.iter().filter(|(key, _)| key.ends_with("/accuracy"));
    assert_eq!(Vec::from_iter(accuracies.map(|(_, share)| share)), [1.0]);
    assert!(outcome.metrics.iter().all(|step| step.get("rewards/python/failures").is_none()));
}

#[test]
fn a_worker_that_cannot_start_is_an_outage() {
    // The first worker crashes on its first completion, and the second cannot load the file.
    let code = "import os
with open(__file__ + '.starts', 'a') as file: file.write('x')
starts = os.path.getsize(__file__ + '.starts')
assert starts != 2
def compute_score(solution_str, **_): return os._exit(1) if starts == 1 else 1";
    let trial = four_rows().python_reward(code, "workers: 1");
    trial.launch().said(0, &["no worker could be started"]);
    assert_eq!(fs::read_to_string(trial.path("code.py.starts")).unwrap(), "xxx");
    let outcome = trial.outcome();
    assert_eq!(["failures", "outages"].map(|kind| outcome.metric(1, &format!("rewards/python/{kind}"))), [1.0, 1.0]);
    assert_eq!(outcome.metric(1, "train/reward"), 14.0 / 15.0);
}

#[test]
fn an_episode_that_breaks_off_scores_worst_unless_it_never_began() {
    // Each turn costs 1, so breaking off early would pay if it only ended the episode.
    let code = "class Game:
    def __init__(self, turns): pass
    def reset(self, prompt):
        self.kind, self.turn = int(prompt), 0
        assert self.kind != 0
    def step(self, action):
        self.turn += 1
        assert self.kind != 1 or self.turn < 2
        return 'On.', -1, self.turn == 3";
    let outcome = small_game(code)
        .python_reward("def f(completions, **_): return [-2] * len(completions)", "workers: 1")
        .set_file("data.train", ROWS)
        .set_all(&["rollout.prompts_per_step=4", "rollout.completions_per_prompt=2"])
        .run();
    let counts = ["outages", "failures"].map(|kind| outcome.metric(1, &format!("rewards/environment/{kind}")));
    assert_eq!(counts, [2.0, 2.0]);
    assert_eq!(Vec::from_iter(rewards_of(&outcome).into_iter().flatten()), [-5.0; 6]);
}

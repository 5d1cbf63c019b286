//! Reward functions as users of TRL and verl write and arrange them.

use std::fs;

use serde_json::{Value, json};
use tidepool::Library;
use tidepool::anyhow::Result;
use tidepool::prelude::App;
use tidepool::task::{Attempt, Example, Mark, RewardFunction};
use tidepool_config::{Args, Part};

use super::{ROWS, four_rows, small_game};
use crate::episodes::GAME;
use crate::support::*;

/// Writes `code` to `code.py`, and makes each of its `functions` a reward with up to two workers.
pub fn with_functions(trial: Trial, code: &str, functions: &[&str]) -> Trial {
    let file = trial.path("code.py");
    fs::write(&file, code).unwrap();
    let reward = |function| format!(r#"(name: "python", args: (file: {file:?}, function: "{function}", workers: 2))"#);
    trial.set(format!("rewards=[{}]", Vec::from_iter(functions.iter().map(reward)).join(", ")))
}

/// The reward of the first completion of each group.
fn group_rewards(trial: Trial) -> Vec<Value> {
    trial.run().rollouts.iter().step_by(4).map(|rollout| rollout["reward"].clone()).collect()
}

#[test]
fn a_column_does_not_override_a_verl_functions_default() {
    let code = "def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0): return score";
    let trial = four_rows().set_file("data.train", r#"{"prompt": "a", "score": -3}"#).python_reward(code, "workers: 1");
    assert_eq!(trial.run().metric(1, "train/reward"), 1.0);
}

#[test]
fn verls_batch_signature_gets_lists() {
    let code = "def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
    assert len(data_sources) == len(solution_strs) == 4
    return [{'score': int(truth), 'turns': info['num_turns']} for truth, info in zip(ground_truths, extra_infos)]";
    let outcome = four_rows().python_reward(code, "workers: 1").run();
    assert_eq!(["train/reward", "rewards/python/turns"].map(|key| outcome.metric(1, key)), [7.0, 2.0]);
}

#[test]
fn an_episodes_turns_are_counted_as_verl_counts_them() {
    let code = "def compute_score(solution_str, extra_info, **_): return extra_info['num_turns']";
    assert_eq!(small_game(GAME).python_reward(code, "workers: 1").run().metric(1, "rewards/python"), 6.0);
}

#[test]
fn the_trainers_state_has_the_epoch() {
    let code = "def f(completions, trainer_state, **_): return [trainer_state.epoch] * len(completions)";
    let trial = four_rows().set_all(&["steps=4", "rollout.prompts_per_step=2"]).python_reward(code, "workers: 1");
    assert_eq!(trial.run().series("train/reward"), [0.0, 0.5, 1.0, 1.5]);
}

#[test]
fn a_key_that_only_other_rows_have_is_none() {
    let rows = r#"{"prompt": "a", "extra_info": {"id": 0}}
{"prompt": "b", "level": 2, "extra_info": {"id": 1, "hint": 3}}"#;
    let trial = |code| four_rows().set_file("data.train", rows).python_reward(code, "workers: 1");
    let trl = "def f(completions, level, extra_info, **_):
    return [(one or 0) + (info['hint'] or 0) for one, info in zip(level, extra_info)]";
    assert_eq!(group_rewards(trial(trl))[..2], [json!(0.0), json!(5.0)]);
    let verl = "def compute_score(solution_str, extra_info, **_):
    return (extra_info['level'] or 0) + (extra_info['hint'] or 0) + extra_info.get('hint', 10)";
    assert_eq!(group_rewards(trial(verl))[..2], [json!(10.0), json!(8.0)]);
    let misspelt = "def compute_score(solution_str, extra_info, **_): return extra_info['hnit']";
    trial(misspelt).launch().said(1, &["KeyError: 'hnit'"]);
}

#[test]
fn a_file_may_import_relatively() {
    let score = "def compute_score(solution_str, **_):\n    from . import late\n    return ONE + late.TWO";
    // A package, a folder that is none, one whose name is the standard library's, and a package's own file.
    for (folder, file, is_package) in [
        ("mine", "score.py", true),
        ("my-code", "score.py", false),
        ("json", "score.py", true),
        ("mine", "__init__.py", true),
    ] {
        let trial = four_rows();
        let top = trial.path(folder);
        fs::create_dir_all(top.join("inner")).unwrap();
        if is_package {
            fs::write(top.join("__init__.py"), "").unwrap();
            fs::write(top.join("inner/__init__.py"), "").unwrap();
        }
        fs::write(top.join("shared.py"), "ONE = 1").unwrap();
        fs::write(top.join("inner/late.py"), "TWO = 2").unwrap();
        let file = top.join("inner").join(file);
        fs::write(&file, format!("from ..shared import ONE\n{score}")).unwrap();
        let trial = trial.set(format!(r#"rewards=[(name: "python", args: (file: {file:?}, workers: 2))]"#));
        assert_eq!(trial.run().metric(1, "train/reward"), 3.0, "{file:?}");
    }
}

#[test]
fn a_factory_is_called_with_kwargs() {
    let code = "def closure(scale): return lambda completions, **_: [scale] * len(completions)
def open_ended(**options): return lambda solution_str, **_: options['scale']
class Scorer:
    def __init__(self, scale, **_): self.scale = scale
    def __call__(self, completions, **_): return [self.scale] * len(completions)";
    let names = ["closure", "open_ended", "Scorer"];
    let mut trial = with_functions(four_rows(), code, &names);
    for index in 0..names.len() {
        trial = trial.set(format!(r#"rewards[{index}].args.kwargs={{"scale": {}}}"#, index + 2));
    }
    let outcome = trial.run();
    assert_eq!(names.map(|name| outcome.metric(1, &format!("rewards/{name}"))), [2.0, 3.0, 4.0]);
}

#[test]
fn with_a_system_prompt_a_function_may_read_messages_or_strings() {
    let code = "def messages(prompts, completions, **_):
    assert [prompts[0][0]['content'], prompts[0][-1].get('role')] == ['Be brief.', 'user']
    return [len(completion[0]['content']) for completion in completions]
def strings(prompts, completions, **_):
    assert prompts[0] in '0123' and prompts[0][0] == prompts[0]
    return [len(completion) for completion in completions]";
    let outcome = with_functions(four_rows(), code, &["messages", "strings"])
        .set_all(&[
            r#"data.system_prompt="Be brief.""#,
            "rewards[0].max_failure_rate=0",
            "rewards[1].max_failure_rate=0",
        ])
        .run();
    assert!(outcome.metric(1, "rewards/strings") > 1.0);
    assert_eq!(outcome.metric(1, "rewards/messages"), outcome.metric(1, "rewards/strings"));
}

#[test]
fn functions_of_one_file_have_their_own_names_and_one_pool() {
    let code = "with open(__file__ + '.imports', 'a') as file: file.write('x')
def constant(value): return lambda completions, **_: [value] * len(completions)
a, b, c, d = map(constant, range(4))";
    let names = ["a", "b", "c", "d"];
    let trial = with_functions(four_rows(), code, &names);
    trial.launch().succeeded();
    assert!(fs::read_to_string(trial.path("code.py.imports")).unwrap().len() <= 2);
    let outcome = trial.outcome();
    assert_eq!(names.map(|name| outcome.metric(1, &format!("rewards/{name}"))), [0.0, 1.0, 2.0, 3.0]);
}

#[test]
fn a_resumed_run_keeps_the_labels_that_it_began_with() {
    let code = "def a(completions, **_): return [1] * len(completions)\nb = a";
    let trial = || with_functions(four_rows(), code, &["a", "b"]).set("steps=2").set_file("data.eval", ROWS);
    let labelled = trial();
    labelled.run_until(1);
    assert_eq!(labelled.run().series("rewards/b"), [1.0, 1.0]);

    let by_old_name = ["checkpoint.keep_best=1", r#"checkpoint.best_metric="eval/python_2""#];
    assert!(trial().set_all(&by_old_name).refusal().contains("choices are `eval/a`, `eval/b`"));

    // A run that recorded no labels logged its rewards under their name.
    let unlabelled = trial().set_all(&by_old_name).set("steps=1");
    let without_labels = |library: &mut Library| {
        library.rewards.register("python", |args: Value| {
            let mut part = Part::named("python");
            part.args = Args::of(&args);
            Ok(Box::new(Unlabelled(Library::default().rewards.build(&part, "")?.0)))
        });
    };
    unlabelled.run_with_library(without_labels, |_: &mut App| {}).unwrap();
    assert_eq!(unlabelled.set("steps=2").run().series("rewards/python_2"), [1.0, 1.0]);
}

/// A reward, less its default label.
struct Unlabelled(Box<dyn RewardFunction>);

impl RewardFunction for Unlabelled {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        self.0.score(attempts)
    }

    fn start(&self, example: &Example) -> Result<()> {
        self.0.start(example)
    }

    fn checksum(&self) -> Option<String> {
        self.0.checksum()
    }
}

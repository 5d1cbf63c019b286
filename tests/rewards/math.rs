//! The `math` reward.

use std::fs;

use super::four_rows;
use crate::support::*;

fn math_trial(rows: &str) -> Trial {
    four_rows().set_file("data.train", rows).set(r#"rewards=[(name: "math", args: (workers: 1))]"#)
}

/// Runs with `module` in the place of math-verify.
fn launch_with(trial: &Trial, module: &str) -> Ended {
    fs::write(trial.path("math_verify.py"), module).unwrap();
    trial.command("export PYTHONPATH=$PWD;").output().unwrap().into()
}

#[test]
fn a_missing_package_is_refused_before_the_model_is_looked_for() {
    let trial = math_trial(r#"{"prompt": "a", "answer": "1"}"#).set("policy.model=/absent");
    launch_with(&trial, "import not_installed").said(2, &["rewards[0]", "-m pip install math-verify"]);
}

#[test]
fn any_answer_of_a_list_is_right_and_one_that_cannot_be_parsed_gets_no_score() {
    let finds_seven = r"def parse(text): return {r'\boxed{?}': ['?'], r'\boxed{8}': [8]}.get(text, [7])
def verify(gold, found): return gold == found";
    let trial = math_trial(
        r#"{"prompt": "a", "answer": [8, 7]}
{"prompt": "b", "answer": "7 + 1\n#### 8"}
{"prompt": "c", "answer": "?"}
{"prompt": "d", "answer": ["?", "7"]}"#,
    );
    launch_with(&trial, finds_seven).said(0, &[":3: math-verify cannot parse the answer `?`", "no score"]);
    let rewards = Vec::from_iter(trial.outcome().rollouts.iter().step_by(4).map(|one| one["reward"].as_f64()));
    assert_eq!(rewards, [Some(1.0), Some(0.0), None, Some(1.0)]);
}

#[test]
#[ignore = "needs math-verify"]
fn math_verify_gives_the_verdicts() {
    let trial = math_trial(r#"{"prompt": "a", "answer": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}"#).set("steps=3");
    trial.python("check_math.py", &[]);
    let shell = format!("export TIDEPOOL_PYTHON={};", peer_python());
    Ended::from(trial.command(&shell).output().unwrap()).succeeded();
    let outcome = trial.outcome();
    assert!([0.0, 1.0].iter().all(|&verdict| outcome.rollouts.iter().any(|one| one["reward"] == verdict)));
}

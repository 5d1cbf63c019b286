//! Data as a run takes it.

use serde_json::json;

use crate::support::*;

#[test]
fn a_million_rows_start_untokenised_and_the_long_one_is_reported() {
    // The template fails on this row, so tokenising every row would stop the run.
    let trap = format!("{}\n", json!({"prompt": "x"}));
    let rows = "{\"prompt\": \"ab\"}\n".repeat(500_000);
    let long = format!("{}\n", json!({"prompt": "long ".repeat(5000)}));
    let trial = Trial::new("llama").set_file("data.train", &[&*rows, &trap, &rows, &long].concat()).set_file(
        "data.chat_template",
        "{{ raise_exception('tokenised') if messages[0].content == 'x' else messages[0].content }}",
    );
    let ended = trial.set("steps=1").launch().said(0, &["data.train:1000002: skipped, because the prompt has"]);
    assert!(ended.stderr.find("skipped") < ended.stderr.find("step 1/1"));
}

#[test]
fn an_over_long_prompt_is_truncated_or_refused_as_configured() {
    let rows = [json!({"prompt": "a"}), json!({"prompt": "long ".repeat(100)})].map(|row| format!("{row}\n")).concat();
    let trial = |choice: &str| {
        Trial::new("llama").set_file("data.train", &rows).set_all(&["steps=1", "data.max_prompt_tokens=60", choice])
    };
    assert!(trial("data.overlong=Refuse").refusal().contains("data.train:2: the prompt has"));
    let outcome = trial("data.overlong=Truncate").run();
    assert_eq!(outcome.rollouts_of(1).iter().filter(|rollout| rollout.prompt_ids.len() == 60).count(), 8);
}

#[test]
fn weighted_sources_have_their_own_rewards_and_figures_and_resume_to_the_bit() {
    let trial = || {
        Trial::new("llama").set_all(&[
            "steps=3",
            r#"data.train=[(path: "builtin:sums/train.jsonl", name: "a", weight: 3, take: 20), (path: "builtin:sums/eval.jsonl", take: 10, system_prompt: "Hi.")]"#,
            r#"rewards=[(name: "regex", args: (pattern: "[0-4]"), sources: ["a"], label: "digit"), (name: "length", sources: ["eval"])]"#,
            "data.eval_fraction=0.2",
            r#"eval=(samples: 4, temperature: 1, accuracy_of: ["digit", "length"])"#,
        ])
    };
    let unbroken = trial().run();
    let resumed = trial();
    assert_eq!(
        unbroken
            .rollouts
            .iter()
            .filter(|one| one["reward"].as_f64() == Some(one["completion_ids"].as_array().unwrap().len() as f64))
            .count(),
        12
    );
    let [average, pass] = ["avg@4", "pass@4"].map(|name| unbroken.metric(3, &format!("eval/source/a/{name}")));
    assert!(
        (average - unbroken.metric(3, "eval/digit")).abs() < 1e-9
            && average < pass
            && unbroken.metric(3, "eval/source/eval/pass@4") == 1.0
    );
    resumed.run_until(2);
    let resumed = resumed.set("data.train[0].take=21");
    assert!(resumed.refusal().contains("the files of `data.train` have changed"));
    resumed.set("data.train[0].take=20").run().assert_same_run(&unbroken);
}

//! `--set PATH=VALUE`.

use serde_json::json;
use tidepool_config::{DeviceKind, Part, Precision, Reward, Run};

use crate::{check_error, load, minimal_with};

/// Checks that `overrides` change what `change` changes, and nothing else.
#[track_caller]
fn check(overrides: &[&str], change: impl FnOnce(&mut Run)) {
    let text = minimal_with("devices: (kind: Cpu, threads: Some(2)), algorithm: (advantage: None)");
    let mut expected = load(&text, &[]).unwrap().run;
    change(&mut expected);
    assert_eq!(load(&text, overrides).unwrap().run, expected);
}

fn part(text: &str) -> Option<Part> {
    Some(ron::from_str(text).unwrap())
}

#[test]
fn values_are_ron() {
    check(&["steps=1", "steps=0"], |run| {
        run.steps = 0;
        run.settled.clear();
    });
    check(&["policy.optimizer.lr=1"], |run| run.policy.optimizer.lr = Some(1.0));
    check(&["policy.optimizer.betas=[0.5, 0.6]"], |run| run.policy.optimizer.betas = (0.5, 0.6));
    check(&["policy.precision=Bf16"], |run| run.policy.precision = Precision::Bf16);
    check(&["devices.kind=cuda"], |run| run.devices.kind = DeviceKind::Cuda);
    check(&["devices.threads=None"], |run| run.devices.threads = None);
    check(&["rollout.top_k=Some(4)"], |run| run.rollout.top_k = Some(4));
    check(&["data.prompt_column=\"a b\""], |run| run.data.prompt_column = "a b".into());
    check(&["algorithm.kl_loss=(name: \"k3\")"], |run| run.algorithm.kl_loss = Some(Part::named("k3")));
    check(&["rewards=[(name: regex)]"], |run| run.rewards = vec![Reward::named("regex")]);
}

#[test]
fn a_bare_value_is_a_string_where_one_is_wanted() {
    for text in ["question", "Qwen/Qwen3-0.6B", "123", "1e5", "true", "a=b", "a//b", "two words", "(x", "é"] {
        check(&[&format!("policy.revision={text}")], |run| run.policy.revision = Some(text.into()));
    }
}

#[test]
fn lists_take_an_index_or_a_single_item() {
    check(&["rewards[0].weight=0.5"], |run| run.rewards[0].weight = 0.5);
    check(&["rewards.0.weight=0.5"], |run| run.rewards[0].weight = 0.5);
    check(&["rewards[1].name=regex"], |run| run.rewards.push(Reward::named("regex")));
    check(&["rollout.stop_token_ids=7"], |run| run.rollout.stop_token_ids = vec![7]);
    check(&["data.eval[0]=/e.jsonl"], |run| run.data.eval = vec!["/e.jsonl".into()]);
}

#[test]
fn missing_parents_are_created() {
    check(&["algorithm.kl_loss.args.kl_coef=0.1"], |run| run.algorithm.kl_loss = part("(args: (kl_coef: 0.1))"));
    check(&["algorithm.advantage.args.a-b=x y"], |run| run.algorithm.advantage = part("(args: (r#a-b: \"x y\"))"));
    for value in ["false", "False"] {
        check(&[&format!("data.chat_template_args.enable_thinking={value}")], |run| {
            run.data.chat_template_args.insert("enable_thinking".into(), json!(false));
        });
    }
    check(&[r#"policy.config_overrides={"a": {"factor": 4.0}}"#, "policy.config_overrides.a.type=yarn"], |run| {
        run.policy.config_overrides.insert("a".into(), json!({"factor": 4.0, "type": "yarn"}));
    });
}

#[test]
fn paths_are_relative_to_the_working_directory() {
    let here = std::env::current_dir().unwrap().display().to_string();
    for assignment in ["data.train=b.jsonl", "data.train=[\"b.jsonl\"]", "data=(train: [\"b.jsonl\"])"] {
        check(&[assignment], |run| run.data.train = vec![format!("{here}/b.jsonl").as_str().into()]);
    }
    check(&["data.train[1]=b"], |run| {
        run.data.train = vec!["/base/a.jsonl".into(), format!("{here}/b").as_str().into()]
    });
    check(&["data.train[0].take=5"], |run| run.data.train[0].take = Some(5));
    check(&["data.train=b", "data.train[0].skip=2"], |run| {
        run.data.train[0].path = format!("{here}/b");
        run.data.train[0].skip = 2;
    });
    check(&["policy.model=src"], |run| run.policy.model = format!("{here}/src"));
}

#[test]
fn a_mistake_names_its_override() {
    for (assignment, expected) in [
        ("steps", "expected PATH=VALUE"),
        ("=1", "expected a path"),
        ("rewards[0.weight=1", "expected a path"),
        ("rolout.top_p=1", "rolout: unknown setting `rolout`; did you mean `rollout`?"),
        ("steps=many", "steps: expected a whole number, found `many`"),
        ("policy.model.name=x", "the setting before `name` is a single value"),
        ("rewards.weight=1", "the setting before `weight` is a list"),
        ("rewards[2].weight=1", "there is no item 2: the config gives 1"),
        ("data.train=[a.jsonl]", "data.train: expected a list in `[...]`, found `[a.jsonl]`, which is not valid RON"),
    ] {
        let error = load(&minimal_with(""), &["seed=1", assignment]).expect_err(assignment);
        check_error(&error, &format!("--set {assignment}: {expected}"));
    }
}

//! The plugins in `examples/`, through the public API alone.

#![allow(dead_code, reason = "each example has a `main`")]

#[path = "../examples/custom_loss.rs"]
mod custom_loss;
#[path = "../examples/early_stopping.rs"]
mod early_stopping;
#[path = "../examples/ema.rs"]
mod ema;
#[path = "../examples/eviction.rs"]
mod eviction;
#[path = "../examples/muon.rs"]
pub mod muon;
#[path = "../examples/starcoder2.rs"]
mod starcoder2;

use std::fs;
use std::process::Command;

use serde_json::Value;
use tch::Tensor;
use tidepool::prelude::*;
use tidepool::{AlreadyFinished, Plan, plugins};

use crate::support::*;

const EMA: &str = "plugins.ema.decay=0.75";

fn library() -> Library {
    let mut library = Library::default();
    [
        custom_loss::register,
        early_stopping::register,
        ema::register,
        eviction::register,
        muon::register,
        starcoder2::register,
    ]
    .iter()
    .for_each(|register| register(&mut library));
    library
}

fn run(trial: &Trial) -> tidepool::anyhow::Result<()> {
    trial.run_with_library(|own| *own = library(), |_| {})
}

fn finished(trial: Trial) -> Outcome {
    run(&trial).unwrap();
    trial.outcome()
}

fn average(trial: &Trial, step: u64) -> Tensors {
    Tensor::read_safetensors(trial.path(&format!("out/checkpoints/step_{step}/ema.safetensors")))
        .unwrap()
        .into_iter()
        .collect()
}

fn tight(trial: Trial) -> Trial {
    let least = Plan::with_library(&trial.config(), None, &library()).unwrap().least_budget_bytes();
    trial.set(format!("devices.memory={least}B"))
}

fn shaped() -> Trial {
    Trial::new("llama").set_all(&[
        "train=(micro_batch_tokens: 32, vocabulary_slice: 64, recompute: false)",
        "rollout.decode_slots=2",
        "rollout.kv_cache_tokens=128",
    ])
}

#[test]
fn the_moving_average_is_right_is_planned_for_and_is_the_same_offloaded_and_resumed() {
    let roomy = shaped().set_all(&[EMA, "steps=3", "checkpoint=(every_steps: 1, keep: 0)"]);
    run(&roomy).unwrap();
    let mut expected = read_weights(&model_folder("llama"));
    for step in 1..=3 {
        let weights = read_weights(&roomy.path(&format!("out/checkpoints/step_{step}/policy")));
        expected.iter_mut().for_each(|(name, tensor)| *tensor = &*tensor * 0.75 + &weights[name] * 0.25);
    }
    assert!(relative_error(&average(&roomy, 3), &expected) < 1e-6);
    let state = &Plan::with_library(&roomy.config(), None, &library()).unwrap().to_json()["model_state_bytes"];
    assert_eq!(state["ema"], state["weights"]);

    let resumed = tight(shaped().set_all(&[EMA, "steps=1"]));
    run(&resumed).unwrap();
    let resumed = resumed.set_all(&["steps=3", "devices.offload=ema"]);
    run(&resumed).unwrap();
    assert_eq!(relative_error(&average(&resumed, 3), &average(&roomy, 3)), 0.0);
    resumed
        .tidepool("inspect out --kind ema")
        .said(0, &["disk   policy  ema", "embedding, head, layers 0-1", "it is kept offloaded"]);
}

#[test]
fn a_family_from_outside_matches_transformers_and_is_the_same_offloaded_and_resumed() {
    let expected = crate::parity::Expected::of_fixture("starcoder2");
    crate::families::assert_like_transformers(&expected, |trial| trial.replay_with(&library(), &expected.rollouts).0);

    let starcoder2 = || shaped().set(format!("policy.model={}", model_folder("starcoder2").display()));
    let resumed = tight(starcoder2().set("steps=1"));
    run(&resumed).unwrap();
    let resumed = finished(resumed.set("steps=2"));
    assert!(resumed.metric(2, "memory/moved_bytes") > 0.0 && resumed.metric(2, "train/token_mult_prob_error") < 1.0001);
    assert_eq!(relative_error(&resumed.weights(), &finished(starcoder2()).weights()), 0.0);
    assert!(starcoder2().refusal().contains("the architecture \"starcoder2\" is not supported"));
}

#[test]
fn operations_that_leave_their_backward_pass_to_autograd_are_right_when_ranks_split_the_model() {
    crate::library_ranks::with_ranks(library(), |launcher| {
        let split = crate::ranks::grpo("starcoder2").set("devices.tensor_parallel=2");
        launcher.run(&split, 2);
        crate::ranks::assert_alike(
            &split.outcome(),
            &finished(crate::ranks::grpo("starcoder2")),
            "starcoder2",
            &["policy"],
        );
    });
}

#[test]
fn a_plugins_settings_are_checked_like_any_other() {
    for (settings, expected) in [
        (&["plugins.ema.decay=2"][..], "--set plugins.ema.decay=2: plugins.ema: `decay` must be"),
        (&["plugins.ema.decy=0.5"], "plugins.ema.decy: unknown setting `decy`; did you mean `decay`"),
        (&["plugins.emma=()"], "did you mean `ema`"),
        (&[EMA, "devices.pin=emma"], "did you mean `ema`"),
    ] {
        let message = format!("{:#}", run(&Trial::new("llama").set_all(settings)).unwrap_err());
        assert!(message.contains(expected), "{message}");
    }
    assert!(Trial::new("llama").set(EMA).refusal().contains("this program has no plugins"));
}

#[test]
fn early_stopping_finishes_the_run_at_the_same_step_resumed_or_not() {
    let trial = || {
        Trial::new("llama").set_all(&[
            "steps=2",
            "policy.optimizer.lr=0",
            "data.eval_fraction=0.002",
            "eval.every_steps=1",
            "plugins.early_stopping.patience=3",
        ])
    };
    let [unbroken, resumed] = [trial().set("steps=50"), trial()];
    run(&resumed).unwrap();
    let resumed = resumed.set("steps=50");
    [&unbroken, &resumed].into_iter().for_each(|trial| run(trial).unwrap());
    assert!(run(&resumed).unwrap_err().is::<AlreadyFinished>() && unbroken.checkpoints() == ["step_4"]);
    let unbroken = unbroken.outcome();
    assert_eq!(unbroken.series("early_stopping/misses"), [1.0, 2.0, 3.0, 4.0]);
    resumed.outcome().assert_same_run(&unbroken);
}

#[test]
fn an_eviction_policy_changes_what_moves_and_not_the_result() {
    // With no limit, the peak also has logits, which any smaller budget does not keep.
    let needed_bytes = plan(&with_budget(shaped(), plan(&shaped()).peak_bytes() - 1)).peak_bytes();
    let [usual, own] = ["plugins={}", "plugins.evict_first.kinds=[\"weights\"]"].map(|setting| {
        let trial = with_budget(shaped().set(setting), needed_bytes - 80_000);
        run(&trial).unwrap();
        let snapshot: Value = serde_json::from_str(
            &trial.tidepool("inspect out --json --kind weights --location disk --moves 64").succeeded().stdout,
        )
        .unwrap();
        (snapshot["moves"].as_array().unwrap().len(), trial.outcome())
    });
    assert!(usual.0 == 0 && own.0 > 0, "{} and {}", usual.0, own.0);
    own.1.assert_same_run(&usual.1);
}

#[test]
fn a_custom_loss_raises_a_custom_reward() {
    let settings = [
        "steps=12",
        "policy.optimizer.lr=3e-3",
        "rollout=(prompts_per_step: 4, completions_per_prompt: 32, max_new_tokens: 2)",
        r#"algorithm.policy_loss=(name: "softened", args: (negative_weight: 0.5))"#,
        r#"rewards=[(name: "digit_share")]"#,
    ];
    let outcome = finished(Trial::new("llama").set_all(&settings));
    let rewards = outcome.series("rewards/digit_share");
    assert!(
        rewards[11] > 3.0 * rewards[0] && outcome.metric(1, "actor/softened_loss") == outcome.metric(1, "train/loss"),
        "{rewards:?}"
    );
}

#[test]
fn a_built_in_plugin_can_be_left_out_and_one_that_would_hang_a_plan_is_refused() {
    let trial = Trial::new("llama");
    trial
        .run_with_library(
            |library| {
                _ = library
                    .disable_plugin::<plugins::ExportPlugin>()
                    .disable_plugin::<plugins::EvaluatePlugin>()
                    .add_plugin(|app: &mut App| assert!(!app.is_plugin_added::<plugins::ExportPlugin>()))
            },
            |_| {},
        )
        .unwrap();
    assert!(trial.path("out/finished").exists() && !trial.path("out/model").exists());
    let waits = |app: &mut App| {
        _ = app.add_observer(|step: On<Add<Step>>, mut commands: Commands| _ = commands.spawn(PartOf(step.entity)))
    };
    let outcome = Trial::new("llama").set("plugins.waits=()").run_with_library(
        |library| _ = library.register_plugin("waits", move |tidepool::algorithm::NoArgs| Ok(waits)),
        |_| {},
    );
    assert!(outcome.unwrap_err().to_string().contains("`Simulated`"));
}

/// Builds `example` as a crate of its own, from the guide's own files so that those cannot drift. It gives a function
/// that runs the program in the trial's folder.
fn built_outside(trial: &Trial, example: &str) -> impl Fn(&[&str]) -> Ended {
    let root = fixture("../..");
    let guide = include_str!("../docs/plugins.md");
    let block = |start: &str| format!("{start}{}", guide.split_once(start).unwrap().1.split_once("```").unwrap().0);
    let manifest = block("# Cargo.toml").replace("URL", &format!("file://{}", root.display()));
    fs::create_dir_all(trial.path("mine/src")).unwrap();
    fs::write(trial.path("mine/Cargo.toml"), manifest.replace("my-trainer", example)).unwrap();
    fs::write(trial.path("mine/build.rs"), block("// build.rs")).unwrap();
    fs::copy(root.join(format!("examples/{example}.rs")), trial.path("mine/src/main.rs")).unwrap();
    fs::copy(root.join("Cargo.lock"), trial.path("mine/Cargo.lock")).unwrap();
    let target = root.join("target/outside");
    let build = Command::new(env!("CARGO"))
        .arg("build")
        .env("CARGO_TARGET_DIR", &target)
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .current_dir(trial.path("mine"))
        .output();
    Ended::from(build.unwrap()).succeeded();

    let program = target.join("debug").join(example);
    move |arguments| {
        Ended::from(
            Command::new(&program).args(arguments).env_clear().current_dir(trial.folder.path()).output().unwrap(),
        )
    }
}

/// Has `program` run the trial's first step, and then resume it for two more.
fn run_and_resume(trial: &Trial, program: impl Fn(&[&str]) -> Ended) {
    let settings = Vec::from_iter(trial.overrides.iter().flat_map(|setting| ["--set", setting]));
    program(&[&["run", "config.ron", "--out", "out", "--set", "steps=1"], &settings[..]].concat()).succeeded();
    program(&["run", "--out", "out", "--set", "steps=3"]).said(0, &["resumed from"]);
}

#[test]
#[ignore = "builds the last commit again, which takes minutes"]
fn a_family_and_an_optimizer_build_outside_the_workspace_and_train_offload_and_resume() {
    let starcoder2 = format!("policy.model={}", model_folder("starcoder2").display());
    let muon = r#"policy.optimizer.groups=[(roles: ["matrix"], kind: Muon)]"#;
    for (example, setting) in [("starcoder2", &*starcoder2), ("muon", muon)] {
        let trial = tight(shaped().set(setting));
        run_and_resume(&trial, built_outside(&trial, example));
        let resumed = trial.outcome();
        assert!(resumed.metric(3, "memory/moved_bytes") > 0.0 && resumed.metric(3, "train/grad_norm") > 0.0);
        assert!(
            relative_error(&resumed.weights(), &finished(shaped().set_all(&[setting, "steps=3"])).weights()) < 1e-6
        );
    }
}

#[test]
#[ignore = "builds the last commit again, which takes minutes"]
fn the_moving_average_builds_and_runs_outside_the_workspace() {
    let trial = tight(shaped().set(EMA));
    let mine = built_outside(&trial, "ema");
    run_and_resume(&trial, &mine);
    mine(&["inspect", "out", "--kind", "ema"]).said(0, &["policy  ema", "to device: ema uses it"]);
    let events = fs::read_to_string(trial.path("out/inspect/events.jsonl")).unwrap();
    let mut moves = events.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    assert!(moves.any(|one| one["kind"] == "ema" && one["to"] == "disk" && one["reason"] == "generate needs"));
    let unbroken = shaped().set_all(&[EMA, "steps=3"]);
    run(&unbroken).unwrap();
    assert!(
        relative_error(&average(&trial, 3), &average(&unbroken, 3)) < 1e-6
            && include_str!("../examples/ema.rs").lines().count() < 100
    );
}

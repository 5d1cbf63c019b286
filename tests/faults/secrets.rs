//! Passwords and keys in a config: used, and written nowhere.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tidepool::prelude::{App, Library, Plugin, Setup};

use super::{launch_after, stand_ins};
use crate::episodes::{GAME, game};
use crate::ranks::on_ranks;
use crate::rewards::server::RewardServer;
use crate::support::{Ended, Trial, copy_folder};

/// Every secret here begins so.
const SECRET: &str = "swordfish";
const MASK: &str = "<hidden-secret>";

/// It fails on any other key than the real one. From step `fails_from` on it fails anyway, and quotes the key.
const REWARD: &str = r#"
def reward(completions, trainer_state, api_key, max_tokens, answer_key, fails_from=99, **_):
    assert api_key.startswith("sword" + "fish")
    print("connecting with", api_key)
    if trainer_state.global_step >= fails_from:
        raise ValueError(f"the judge refused {api_key!r}")
    return [len(str(text)) % 5 for text in completions]
"#;
const ARGUMENTS: &str = r#"workers: 1, kwargs: {"api_key": "swordfish-1", "max_tokens": 77, "answer_key": "gsm8k_a"}"#;

fn trial_with_key() -> Trial {
    Trial::new("llama").python_reward(REWARD, ARGUMENTS)
}

fn files_with_secrets(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let search = |path: PathBuf| {
        if path.is_dir() {
            return files_with_secrets(&path);
        }
        let has_secret = String::from_utf8_lossy(&fs::read(&path).unwrap()).contains(SECRET);
        Vec::from_iter(has_secret.then_some(path))
    };
    paths.flat_map(search).collect()
}

#[track_caller]
fn assert_no_secret(trial: &Trial, ended: &Ended) {
    assert!(!ended.stderr.contains(SECRET) && !ended.stdout.contains(SECRET), "{}{}", ended.stderr, ended.stdout);
    assert_eq!(files_with_secrets(&trial.path("out")), [] as [PathBuf; 0]);
}

#[test]
fn they_reach_their_rewards_and_no_file_or_sink_and_the_run_resumes_with_new_ones() {
    let server = RewardServer::start(|_, _| (200, r#"{"scores": [1, 0, 0, 1]}"#.into()));
    let url = |path: &str| format!("{}/{path}?key=swordfish-3", server.address.replace("//", "//me:swordfish-2@"));
    let trial = trial_with_key().set(format!(r#"rewards[1]=(name: "http", args: (url: "{}"))"#, url("old")));
    let trial = trial.set("log.wandb=()");
    let with_wandb = format!("export PYTHONPATH={:?};", stand_ins());
    assert_no_secret(&trial, &launch_after(&trial, &with_wandb).said(0, &["connecting with <hidden-secret>"]));
    let head = server.requests().remove(0).head;
    // That is `me:swordfish-2` in Base64.
    assert!(head.contains("Basic bWU6c3dvcmRmaXNoLTI=") && head.contains("/old?key=swordfish-3"), "{head}");
    let stored = fs::read_to_string(trial.path("out/config.ron")).unwrap();
    assert!(stored.contains(r#""max_tokens": 77"#) && stored.contains("gsm8k_a"), "{stored}");

    let trial = trial.set_all(&["steps=3", "rewards[0].args.kwargs.api_key=swordfish-4"]);
    let trial = trial.set(format!("rewards[1].args.url={}", url("new")));
    let resumed = launch_after(&trial, &with_wandb).said(0, &["(step 2)", "/new?key=<hidden-secret>"]);
    assert_no_secret(&trial, &resumed);
    assert_eq!(files_with_secrets(&trial.path("server")), [] as [PathBuf; 0]);
}

#[test]
fn a_key_that_a_reward_returns_in_the_text_of_an_error_is_not_logged() {
    const CATCHING: &str = r#"
def compute_score(data_source, solution_str, ground_truth, extra_info, api_key):
    return {"score": len(solution_str) % 2, "error": f"the judge refused {api_key}"}
"#;
    let trial = Trial::new("llama").python_reward(CATCHING, r#"kwargs: {"api_key": "swordfish-1"}"#);
    assert_no_secret(&trial, &trial.launch().said(0, &["the secrets in rewards[0].args.kwargs.api_key"]));
    let rollouts = fs::read_to_string(trial.path("out/rollouts.jsonl")).unwrap();
    assert!(rollouts.contains("the judge refused <hidden-secret>"), "{rollouts}");
}

#[test]
fn a_masked_config_is_refused_until_it_is_given_its_secrets() {
    let stopped = trial_with_key().set_all(&["steps=100000", "time_limit_minutes=0.01"]);
    stopped.launch().said(75, &["`tidepool run config.ron --out out` resumes the run; repeat any `--set`"]);

    let trial = trial_with_key().set("data.eval_fraction=0.002");
    trial.launch().succeeded();
    for command in ["run out/config.ron --out other", "run --out out --set steps=3", "run --from out", "eval out"] {
        trial.tidepool(command).said(2, &["rewards[0].args.kwargs.api_key", "give it with `--set`"]);
    }
    assert!(!trial.path("other").exists() && !trial.path("runs").exists());
    trial.tidepool("generate out a --max-tokens 1").succeeded();
    trial.tidepool("eval out --reward length").succeeded();
    let resumed = trial.tidepool("run --out out --set steps=3 --set rewards.0.args.kwargs.api_key=swordfish-5");
    assert_no_secret(&trial, &resumed.said(0, &["(step 2)"]));
}

#[test]
fn every_rank_gets_them_and_no_traceback_or_snapshot_repeats_them() {
    let trial = on_ranks(trial_with_key(), 2)
        .set_all(&["rewards[0].args.kwargs.fails_from=1", "rewards[0].max_failure_rate=0"]);
    assert_no_secret(&trial, &trial.launch().said(1, &["the judge refused '<hidden-secret>'"]));
    assert_eq!(trial.checkpoints(), ["step_1"]);
    assert!(fs::read_to_string(trial.path("out/inspect/snapshot.json")).unwrap().contains(MASK));
}

#[test]
fn an_environment_and_a_plugin_have_theirs_masked_too() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Notify {
        password: String,
    }
    impl Plugin for Notify {
        fn build(&self, _: &mut App) {}
    }
    let mut library = Library::default();
    library.register_plugin("notify", |settings: Notify| {
        assert_eq!(settings.password, "swordfish-6");
        Ok(settings)
    });
    let trial = game(&GAME.replace("turns):", "turns, hf_token):")).set_all(&[
        "environment.args.kwargs.hf_token=swordfish-7",
        "plugins.notify.password=swordfish-6",
        "rollout.prompts_per_step=1",
    ]);
    for steps in [1, 2] {
        let mut config = trial.config();
        config.run.steps = steps;
        let setup = Setup::with_library(&config, Some(&trial.path("out")), &library).unwrap();
        assert!(setup.summary().contains(r#"notify (password: "<hidden-secret>")"#), "{}", setup.summary());
        tidepool::run(App::new().add_plugins(setup.plugins())).unwrap();
    }
    assert_eq!(files_with_secrets(&trial.path("out")), [] as [PathBuf; 0]);
}

#[test]
fn a_folder_that_holds_them_in_clear_resumes_and_does_not_lose_them() {
    let trial = trial_with_key();
    trial.run_until(1);
    let checkpoint = trial.path("out/checkpoints/step_1");
    copy_folder(&checkpoint, &trial.path("masked"));
    // The checkpoint and the folder are written again as the first release wrote them.
    let masked = tidepool_checkpoint::Checkpoint::open(&trial.path("masked")).unwrap();
    let in_clear = fs::read_to_string(trial.path("out/config.ron")).unwrap().replace(MASK, "swordfish-1");
    fs::remove_dir_all(&checkpoint).unwrap();
    let mut draft = tidepool_checkpoint::Draft::new(&tidepool_checkpoint::Store::of(&trial.path("out")), 1).unwrap();
    for name in masked.names().filter(|&name| name != "state.json") {
        let contents = if name == "config.ron" { in_clear.clone().into() } else { masked.read(name).unwrap() };
        draft.write(name, &contents).unwrap();
    }
    draft.commit(&masked.record).unwrap();
    fs::write(trial.path("out/config.ron"), in_clear).unwrap();

    assert!(!trial.tidepool("run --out out").said(0, &["(step 1)"]).stderr.contains(SECRET));
    trial.tidepool("run --out out --set steps=3").said(0, &["(step 2)"]);
    assert_eq!(files_with_secrets(&trial.path("out")), [trial.path("out/config.ron")]);
    let trial = trial.set("steps=4");
    assert_no_secret(&trial, &trial.launch().said(0, &["(step 3)"]));
}

//! The command, as a user meets it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use crate::support::{Ended, Trial};

/// The address of a hub that answers every request with `response`.
fn hub(response: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
            let _ = stream.write_all(response.as_bytes());
        }
    });
    address
}

fn hub_without_models() -> String {
    hub("HTTP/1.1 404 Not Found\r\nX-Error-Code: RepoNotFound\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
}

/// Runs in the trial's folder with no variable set, but for where the hub is.
fn tidepool(trial: &Trial, arguments: &[&str], hub: &str) -> Ended {
    let output = Command::new(env!("CARGO_BIN_EXE_tidepool"))
        .arg("run")
        .args(arguments)
        .args(trial.overrides.iter().flat_map(|setting| ["--set", setting]))
        .current_dir(trial.folder.path())
        .env_clear()
        .env("HF_HOME", trial.path("hub"))
        .env("HF_ENDPOINT", hub)
        .output()
        .unwrap();
    output.into()
}

#[track_caller]
fn assert_one_message(ended: &Ended, status: i32, words: &[&str]) {
    let Ended { stdout, stderr, .. } = ended;
    assert!(ended.status == status && stdout.is_empty() && stderr.lines().count() == 1, "{}: {stderr}", ended.status);
    assert!(stderr.starts_with("error: ") && words.iter().all(|word| stderr.contains(word)), "{stderr}");
}

#[track_caller]
fn assert_refused(trial: &Trial, words: &[&str]) {
    assert_one_message(&tidepool(trial, &["config.ron"], &hub_without_models()), 2, words);
    assert!(!trial.path("runs").exists());
}

#[test]
fn the_quick_start_runs_from_any_folder_and_never_overwrites_a_run() {
    let trial = Trial::new("qwen2").set("steps=2");
    let Ended { status, stdout, stderr } = tidepool(&trial, &[], &hub_without_models());
    assert_eq!(status, 0, "{stderr}");
    for line in [
        "2300 rows, 0.01 epochs in 2 steps; 200 rows held out",
        "stop ids [297]",
        "▶ Worker Initialization Timing:",
        "step 2/2  reward",
    ] {
        assert!(stderr.contains(line), "{stderr}");
    }
    assert!(
        stdout.starts_with("held out, step 0:  reward")
            && stdout.contains("held out, step 2:")
            && stdout.ends_with("runs/1\n"),
        "{stdout}"
    );
    assert!(stdout.contains("\"Add 10 and 16.\" -> \"") && !stdout.contains(|c: char| c.is_control() && c != '\n'));

    let metrics = fs::read(trial.path("runs/1/metrics.jsonl")).unwrap();
    tidepool(&trial, &["--out", "runs/1"], &hub_without_models()).said(0, &["runs/1 finished at step 2"]);
    assert_one_message(
        &tidepool(&trial, &["--out", "runs/1", "--set", "seed=1"], &hub_without_models()),
        2,
        &["runs/1 holds a different run", "`seed` was 0 and is now 1", "new folder"],
    );
    assert!(tidepool(&trial, &["runs/1/config.ron"], &hub_without_models()).stdout.ends_with("runs/2\n"));
    assert_eq!(fs::read(trial.path("runs/1/metrics.jsonl")).unwrap(), metrics);
}

#[test]
fn a_sampler_that_disagrees_with_the_trainer_gets_a_warning() {
    let warns = |settings: &[&str]| {
        let trial = Trial::new("llama")
            .set_all(&[
                "rollout.completions_per_prompt=64",
                "rewards=[(name: \"length\"), (name: \"regex\", args: (pattern: \"[a-f]\"))]",
            ])
            .set_all(settings);
        tidepool(&trial, &["config.ron"], &hub_without_models()).stderr.contains("sampler and trainer disagree")
    };
    assert!(!warns(&[]));
    assert!(warns(&["policy.precision=Bf16", "rollout.temperature=0.01"]));
}

#[test]
fn config_data_and_rewards_are_checked_before_the_model() {
    // The model does not exist, so any look at it would give another message.
    let trial = || Trial::new("llama").set("policy.model=nobody/nothing");
    for (setting, words) in [
        ("data.train=absent.jsonl", ["absent.jsonl", "data.train"]),
        ("data.eval=absent.jsonl", ["absent.jsonl", "data.eval"]),
        ("data.prompt_column=promt", ["promt", "`prompt`"]),
        ("data.chat_template=absent.jinja", ["absent.jinja", "data.chat_template"]),
        ("rewards.0.name=regexp", ["regexp", "`regex`"]),
        ("rewards.0.args.pattern=\"(\"", ["pattern", "unclosed"]),
        ("algorithm.name=gpro", ["gpro", "`grpo`"]),
        ("algorithm.loss_agg_mode=token_mean", ["token_mean", "`token-mean`"]),
        ("algorithm.policy_loss.args.clip_ratio_c=1", ["clip_ratio_c", "above 1"]),
        ("devices.memory=12", ["devices.memory", "1.5GiB"]),
        ("devices.pin=weight", ["devices.pin", "`weights`"]),
        ("devices.threads=1024", ["devices.threads", "cores"]),
        ("rollout.top_p=0", ["rollout.top_p", "must be"]),
    ] {
        assert_refused(&trial().set(setting), &words);
    }
    for (from, to, words) in [
        ("max_new_tokens", "max_new_token", ["config.ron:7:", "`max_new_tokens`"]),
        ("(name: \"none\")", "(args: (kl_coeff: 1))", ["config.ron:4:", "`kl_coef`"]),
    ] {
        let trial = trial();
        fs::write(trial.path("config.ron"), fs::read_to_string(trial.path("config.ron")).unwrap().replace(from, to))
            .unwrap();
        assert_refused(&trial, &words);
    }
    assert_one_message(&tidepool(&trial(), &["absent.ron"], &hub_without_models()), 2, &["absent.ron"]);
    assert_one_message(
        &tidepool(&trial(), &["--out", "config.ron/run"], &hub_without_models()),
        2,
        &["is a file", "--out"],
    );
}

#[test]
fn settings_that_do_not_suit_the_model_are_refused() {
    for (setting, words) in [
        ("rollout.max_new_tokens=2048", ["rollout.max_new_tokens", "the model's context is 2048"]),
        ("rollout.kv_cache_tokens=12", ["rollout.max_new_tokens", "`rollout.kv_cache_tokens` is 12"]),
        ("rollout.kv_cache_tokens=20", ["rollout.max_new_tokens", "leaves 8 tokens for a prompt"]),
        ("policy.config_overrides.tie_word_embeddings=true", ["different ones", "tie_word_embeddings"]),
        ("policy.config_overrides.pad_token_id=298", ["pad_token_id", "vocab_size"]),
        ("rollout.stop_token_ids=[298]", ["rollout.stop_token_ids", "below 298"]),
        ("policy.config_overrides.rope_thetta=1", ["rope_thetta", "`rope_theta`"]),
        (
            "policy.config_overrides.num_hidden_layers=3",
            ["no `model.layers.2.input_layernorm.weight`", "config_overrides"],
        ),
        ("policy.config_overrides.intermediate_size=8", ["[48, 32] but should have [8, 32]", "config_overrides"]),
    ] {
        assert_refused(&Trial::new("llama").set(setting), &words);
    }
}

#[test]
fn a_late_row_that_no_template_can_render_is_found_at_the_start() {
    let rows =
        "{\"prompt\": \"a long enough prompt\"}\n".repeat(200) + r#"{"prompt": [{"role": "user", "content": "b"}]}"#;
    assert_refused(&Trial::new("llama_tied").set_file("data.train", &rows), &["data.train:201", "no chat template"]);
}

#[test]
fn settings_that_can_have_no_effect_get_a_warning() {
    let warnings = |settings: &[&str]| {
        let Ended { stderr, .. } =
            tidepool(&Trial::new("llama").set("steps=0").set_all(settings), &["config.ron"], &hub_without_models());
        stderr.matches("WARN").count()
    };
    let clip = "algorithm.policy_loss.args.clip_range_high=0.28";
    assert_eq!(warnings(&[clip, "train.updates_per_step=2"]), 0);
    assert_eq!(warnings(&[clip, "eval.every_steps=2", "rollout.top_k=1", "devices.pin=master_weights"]), 4);
}

#[test]
fn an_unknown_model_or_an_unreachable_hub_is_named() {
    let trial = Trial::new("llama").set("policy.model=nobody/nothing");
    assert_refused(&trial, &["no model nobody/nothing", "check the id"]);
    let silent = hub("");
    assert_one_message(&tidepool(&trial, &["config.ron"], &silent), 1, &[&silent, "nobody/nothing"]);
    assert_refused(&trial.set("policy.model=./absent"), &["absent"]);

    let trial = Trial::of_copy("llama");
    fs::write(trial.path("model/config.json"), r#"{"model_type": "gpt2"}"#).unwrap();
    assert_refused(&trial, &["\"gpt2\" is not supported", "llama", "qwen2, qwen2_5_vl, qwen3"]);
}

#[test]
fn a_damaged_weight_file_is_named() {
    const SHARD: &str = "model-00002-of-00003.safetensors";
    let damages: [(fn(&mut Vec<u8>), &str); 7] = [
        (|bytes| bytes.truncate(bytes.len() - 1), "is truncated"),
        (|bytes| bytes.truncate(100), "is truncated"),
        (|bytes| bytes.clear(), "is truncated"),
        (|bytes| bytes.push(0), "is damaged"),
        (|bytes| bytes[8] = b'!', "has a damaged header"),
        (|bytes| bytes[7] = 0xff, "is not in the safetensors format"),
        (|bytes| *bytes = b"version of a large file".into(), "Git LFS pointer"),
    ];
    for (damage, cause) in damages {
        let trial = Trial::of_copy("llama");
        let path = trial.path("model").join(SHARD);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, bytes).unwrap();
        assert_refused(&trial, &[SHARD, cause, "download or copy it again"]);
    }
}

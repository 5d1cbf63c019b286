//! Runs whose inputs come from the hub's cache. Requests to the hub are tested in `tidepool-hub`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tidepool_checkpoint::Checksum;

use crate::support::*;

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// Puts files in the trial's cache as `hf download` does, and returns their folder.
pub fn download(trial: &Trial, repository: &str, files: &[(String, Vec<u8>)]) -> PathBuf {
    let folder = trial.path("hub").join(repository);
    let listing = serde_json::Map::from_iter(files.iter().map(|(name, _)| (name.clone(), json!({}))));
    let notes = [
        ("refs/main".to_owned(), COMMIT.into()),
        (format!("trees/{COMMIT}.json"), json!({"format_version": 1, "files": listing}).to_string().into_bytes()),
    ];
    let snapshot = files.iter().map(|(name, content)| (format!("snapshots/{COMMIT}/{name}"), content.clone()));
    for (name, content) in snapshot.chain(notes) {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder.join("snapshots").join(COMMIT)
}

/// A data file of `count` sums, each of which starts with `Add FIRST`.
fn sums(name: &str, first: usize, count: usize) -> (String, Vec<u8>) {
    let row =
        |second| format!("{}\n", json!({"prompt": format!("Add {first} and {second}."), "answer": first + second}));
    (name.into(), (0..count).map(row).collect::<String>().into())
}

fn offline(trial: &Trial, mut command: Command) -> Ended {
    command.current_dir(trial.folder.path()).env("HF_HUB_CACHE", trial.path("hub")).env("HF_HUB_OFFLINE", "1");
    command.output().unwrap().into()
}

fn train_until(trial: &Trial, steps: u64) -> Ended {
    let mut command = trial.command("");
    command.args(["--set", &format!("steps={steps}")]);
    offline(trial, command)
}

/// Makes the checkpoint of `step` one that does not say by which rules its hub files were chosen.
fn forget_hub_rules(trial: &Trial, step: u64) {
    let checkpoint = trial.path(&format!("out/checkpoints/step_{step}"));
    let mut inputs: Value = read_json(checkpoint.join("inputs.json"));
    inputs.as_object_mut().unwrap().shift_remove("hub_rules").unwrap();
    let text = inputs.to_string();
    fs::write(checkpoint.join("inputs.json"), &text).unwrap();

    let mut manifest: Value = read_json(checkpoint.join("manifest.json"));
    manifest["files"]["inputs.json"] = json!({"bytes": text.len(), "xxh3_128": Checksum::of(text.as_bytes())});
    let mut summary = format!("{}\n", manifest["format"]);
    for (name, entry) in manifest["files"].as_object().unwrap() {
        summary += &format!("{} {} {name}\n", entry["xxh3_128"].as_str().unwrap(), entry["bytes"]);
    }
    manifest["checksum"] = Checksum::of(summary.as_bytes()).into();
    fs::write(checkpoint.join("manifest.json"), manifest.to_string()).unwrap();
}

#[test]
fn a_run_resumes_when_other_rules_choose_other_files_from_the_same_commits() {
    let trial = Trial::new("qwen2").set_all(&[
        "policy.model=acme/tiny",
        "data.train=hf:acme/sums",
        "data.shuffle=false",
        "data.eval_fraction=0.2",
    ]);
    let read = |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    let mut model = Vec::from_iter(fs::read_dir(model_folder("qwen2")).unwrap().map(Result::unwrap).map(read));
    download(&trial, "models--acme--tiny", &model);
    download(&trial, "datasets--acme--sums", &[sums("train.jsonl", 1, 5)]);
    train_until(&trial, 1).succeeded();

    // To the run, a longer listing of the same commit looks like rules that choose more files.
    model.push(("merges.txt".into(), "a b".into()));
    download(&trial, "models--acme--tiny", &model);
    download(&trial, "datasets--acme--sums", &[sums("train.jsonl", 1, 5), sums("train2.jsonl", 77, 20)]);
    train_until(&trial, 2).said(2, &["the files of `data.train` have changed", "the files of `policy.model`"]);

    forget_hub_rules(&trial, 1);
    let mut other_rows = trial.command("");
    other_rows.args(["--set", "data.train.0.skip=1"]);
    offline(&trial, other_rows).said(2, &["the files of `data.train` have changed"]);

    let notes = ["policy.model", "data.train", "data.eval"].map(|input| format!("`{input}` is at the same hub commit"));
    train_until(&trial, 2).said(0, &["resumed from", &notes[0], &notes[1], &notes[2]]);
    let rollouts = trial.outcome().rollouts;
    assert!(rollouts.iter().any(|rollout| rollout["step"] == 2 && rollout.to_string().contains("Add 77")));
}

#[test]
fn eval_takes_a_subset_and_a_split() {
    let trial = Trial::new("llama");
    let card = "---\nconfigs:\n- {config_name: easy, data_dir: easy}\n- {config_name: hard, data_dir: hard}\n---\n";
    let files = [
        ("README.md".into(), card.into()),
        sums("easy/test.jsonl", 1, 1),
        sums("hard/test.jsonl", 2, 2),
        sums("hard/train.jsonl", 3, 3),
    ];
    download(&trial, "datasets--acme--sums", &files);
    let eval = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidepool"));
        command.args(["eval", "--json", "--set", "eval.max_new_tokens=2", "--model"]).arg(model_folder("llama"));
        command.arg("--data").args(arguments);
        offline(&trial, command)
    };
    let num_rows = |arguments: &[&str]| {
        let figures: Value = serde_json::from_str(&eval(arguments).succeeded().stdout).unwrap();
        figures["sources"]["acme/sums"]["rows"].clone()
    };
    eval(&["hf:acme/sums"]).said(2, &[r#"(path: "hf:acme/sums", subset: "easy")"#]);
    eval(&[r#"(path: "hf:acme/sums", subset: "#]).said(2, &["data.eval"]);
    assert_eq!(num_rows(&[r#"(path: "hf:acme/sums", subset: "hard", split: "train")"#]), 3);
    assert_eq!(num_rows(&["hf:acme/sums", "--set", "data.eval.0.subset=hard"]), 2);
}

//! Checkpoints as files: damage, retention and the format.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use tidepool_checkpoint::{Checkpoint, Checksum, Retention, UnusableCheckpoint};
use tidepool_config::Checkpoints;

use crate::support::*;

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_checkpoint_is_named_and_the_one_before_is_used() {
    let trial = || Trial::new("llama").set_all(&["steps=4", "checkpoint.every_steps=1"]);
    let unbroken = trial().run();
    let damages: [(&str, fn(&Path), &str); 4] = [
        ("policy/model.safetensors", |path| edit(path, |bytes| bytes.truncate(5000)), "has 5000 bytes"),
        ("policy/optimizer.safetensors", |path| edit(path, |bytes| bytes[90_000] ^= 1), "fails its checksum"),
        ("policy/optimizer.safetensors", |path| fs::remove_file(path).unwrap(), "is missing"),
        ("manifest.json", |path| edit(path, Vec::clear), "cannot be parsed"),
    ];
    for (file, damage, cause) in damages {
        let broken = trial();
        broken.run_until(3);
        damage(&broken.path("out/checkpoints/step_3").join(file));
        broken.launch().said(0, &[&format!("step_3 is damaged: {file} {cause}"), "step_2 (step 2)"]);
        assert_eq!(broken.checkpoints(), ["step_3", "step_3.damaged1", "step_4"]);
        assert_eq!(fs::read_to_string(broken.path("out/metrics.undone.jsonl")).unwrap().lines().count(), 1);
        broken.outcome().assert_same_run(&unbroken);
    }
    let only = trial().set("checkpoint.keep=1");
    only.run_until(2);
    fs::remove_file(only.path("out/checkpoints/step_2/policy/optimizer.safetensors")).unwrap();
    assert!(only.refusal().contains("None is whole") && only.checkpoints() == ["step_2"]);
}

#[test]
fn a_full_disk_leaves_the_last_good_checkpoint() {
    let trial = Trial::new("llama").set_all(&["steps=4", "checkpoint=(every_steps: 1, keep: 1)", "log.rollouts=Off"]);
    trial.run_until(1);
    // Writes past this size fail as on a full disk. The weights are below it, and their moments above.
    let full = Ended::from(trial.command("trap '' XFSZ; ulimit -f 400;").output().unwrap());
    full.said(
        1,
        &[
            "cannot save out/checkpoints/step_2: policy/optimizer.safetensors",
            "error: cannot save out/checkpoints/step_4",
        ],
    );
    assert_eq!(trial.checkpoints(), ["step_1"]);
    assert!(Checkpoint::open(&trial.path("out/checkpoints/step_1")).is_ok());
    let unbroken = Trial::new("llama").set("steps=4").run();
    assert_eq!(relative_error(&trial.outcome().weights(), &unbroken.weights()), 0.0, "the model is still written");
}

#[test]
fn no_flipped_bit_of_a_manifest_goes_unnoticed_and_a_later_format_is_left_alone() {
    let trial = Trial::new("llama_tied").set("policy.lora=(rank: 1)");
    trial.run_until(1);
    let folder = trial.path("out/checkpoints/step_1");
    let path = trial.path("out/checkpoints/step_1/manifest.json");
    let manifest = fs::read_to_string(&path).unwrap();
    for at in 0..manifest.len() {
        edit(&path, |bytes| bytes[at] ^= 2);
        assert!(matches!(Checkpoint::open(&folder), Err(UnusableCheckpoint::Damaged(_))), "byte {at}");
        fs::write(&path, &manifest).unwrap();
    }
    fs::write(&path, r#"{"format": 2}"#).unwrap();
    assert!(trial.refusal().contains("it has format 2") && trial.checkpoints() == ["step_1"]);
}

#[test]
fn weights_that_are_not_finite_never_replace_a_checkpoint() {
    let trial = Trial::new("llama").set_all(&[
        "steps=2",
        "checkpoint=(every_steps: 1, keep: 1)",
        "policy.optimizer.weight_decay=100",
    ]);
    trial.run_until(1);
    let trial = trial.set("policy.optimizer.lr=3e38");
    trial.launch().said(1, &["not finite"]);
    assert_eq!(trial.checkpoints(), ["step_1"]);
}

#[test]
fn retention_keeps_the_last_every_mth_and_the_best() {
    let scores = BTreeMap::from([(1, 0.2), (2, 0.9), (4, 0.1), (5, 0.9), (7, 0.5)]);
    let kept = |choose: fn(&mut Checkpoints)| {
        let mut settings = Checkpoints::default();
        let mut steps = BTreeSet::from_iter(1..=8);
        choose(&mut settings);
        let surplus = Retention { settings: &settings, scores: &scores }.surplus(&steps);
        steps.retain(|step| !surplus.contains(step));
        Vec::from_iter(steps)
    };
    assert_eq!(kept(|_| {}), [7, 8]);
    assert_eq!(kept(|settings| settings.keep = 0).len(), 8);
    assert_eq!(kept(|settings| settings.keep_every_steps = 3), [3, 6, 7, 8]);
    assert_eq!(kept(|settings| settings.keep_best = 1), [2, 7, 8]);
    assert_eq!(kept(|settings| (settings.keep_best, settings.best_is_lowest) = (2, true)), [1, 4, 7, 8]);
}

#[test]
fn retention_survives_restarts_and_leaves_other_files_alone() {
    let trial = Trial::new("qwen2")
        .set_all(&[
            "steps=9",
            "checkpoint=(keep: 1, keep_every_steps: 4, keep_best: 1, best_is_lowest: true)",
            "eval=(every_steps: 1, temperature: 1)",
        ])
        .set_file("data.eval", &"{\"prompt\": \"Add 1 and 2.\"}\n".repeat(40));
    trial.run_until(1);
    fs::create_dir_all(trial.path("out/checkpoints/step_01")).unwrap();
    fs::write(trial.path("out/checkpoints/notes.txt"), "mine").unwrap();
    (2..9).step_by(3).for_each(|step| trial.run_until(step));
    let trial = trial.set("checkpoint.keep_every_steps=0");
    drop(trial.try_run_with(|_| {}).unwrap());
    let names = trial.checkpoints();
    let outcome = trial.outcome();
    let best =
        (1..=9).min_by(|&a, &b| outcome.metric(a, "eval/reward").total_cmp(&outcome.metric(b, "eval/reward"))).unwrap();
    assert!(![4, 8, 9].contains(&best), "another rule would keep step {best}");
    let expected = BTreeSet::from([best, 4, 8, 9].map(|step| format!("step_{step}")));
    assert_eq!(names, ["notes.txt".into(), "step_01".into()].into_iter().chain(expected).collect::<Vec<String>>());

    let annotated = Trial::new("llama").set("checkpoint.keep=1");
    annotated.run_until(1);
    fs::write(annotated.path("out/checkpoints/step_1/notes.txt"), "mine").unwrap();
    drop(annotated.try_run_with(|_| {}).unwrap());
    assert_eq!(fs::read_dir(annotated.path("out/checkpoints/step_1.retired")).unwrap().count(), 1);
}

#[test]
fn a_checkpoint_is_the_same_bytes_from_every_tier_and_moves_nothing() {
    let manifest = |settings: &[&str]| {
        let trial = Trial::new("qwen3")
            .set_all(&["checkpoint=(every_minutes: 1e-9, at_end: false, background: false)", "steps=3"])
            .set_all(settings);
        let outcome = trial.run();
        assert!(outcome.series("timing/checkpoint_write_s").iter().all(|&seconds| seconds > 0.0));
        let sums = ["model", "optimizer"].map(|name| {
            Checksum::of(
                &fs::read(outcome.folder.join(format!("checkpoints/step_2/policy/{name}.safetensors"))).unwrap(),
            )
        });
        (sums, outcome.metric(2, "memory/moved_bytes"))
    };
    let offload = r#"devices.offload=["weights", "optimizer_state"]"#;
    let [on_device, on_disk, on_host] = [&[][..], &[offload], &[offload, "devices.host_memory=1GiB"]].map(manifest);
    assert!(on_device.0 == on_disk.0 && on_device.0 == on_host.0);
    assert_eq!(on_disk.1, Trial::new("qwen3").set_all(&[offload, "steps=3"]).run().metric(2, "memory/moved_bytes"));
}

/// These fixtures are never regenerated. Each is a run folder that was stopped after step 2.
#[test]
fn run_folders_of_format_1_resume_and_export() {
    for (name, variant) in [("full", "policy.lora=None"), ("lora", "policy.lora=(rank: 2)")] {
        let trial = || Trial::new("llama_tied").set_all(&["steps=3", KL_LOSS, variant]);
        let stored = trial();
        let fresh = trial().run();
        copy_folder(&fixture(&format!("checkpoints/format_1/{name}")), &stored.path("out"));
        let base = if name == "lora" {
            format!(" --merge --base {}", model_folder("llama_tied").display())
        } else {
            String::new()
        };
        stored.tidepool(&format!("export out --to exported{base}")).succeeded();
        let exported = Twin::load(&stored.path("exported"));
        let resumed = stored.run();
        assert!(exported.largest_gap(&resumed.rollouts_of(3), 1.0) < 1e-4);
        // Another CPU rounds otherwise, and Adam magnifies that.
        assert!(relative_error(&resumed.weights(), &fresh.weights()) < 1e-3 && resumed.metrics.len() == 4);
        assert_eq!(resumed.rollouts_of(3)[0].prompt_ids, fresh.rollouts_of(3)[0].prompt_ids);
        assert_eq!(resumed.rollouts.last().unwrap()["weight_version"], 2);
    }
}

//! What may and may not differ when a run goes on.

use std::fs;

use crate::support::*;

#[test]
fn the_reference_stays_the_base_model_and_a_changed_one_is_refused() {
    let trial = || Trial::of_copy("qwen2").set_all(&["steps=3", KL_LOSS, "policy.optimizer.lr=1e-2"]);
    let broken = trial();
    broken.run_until(2);
    let file = broken.path("model/model.safetensors");
    let moved = broken.path("moved");
    copy_folder(&broken.path("model"), &moved);
    let mut bytes = fs::read(&file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&file, bytes).unwrap();
    assert!(broken.refusal().contains("the files of `policy.model` have changed"));

    let resumed = broken.set(format!("policy.model={}", moved.display())).run();
    let unbroken = trial().run();
    assert!(unbroken.metric(3, "train/kl") > 1e-3);
    resumed.assert_same_run(&unbroken);
}

#[test]
fn a_run_resumes_under_the_smallest_budget_that_it_starts_under() {
    for variant in ["policy.precision=F32", "policy.precision=Bf16", "policy.lora=(rank: 8)"] {
        let trial =
            || Trial::mid_sized().set_all(&[KL_LOSS, variant, "devices.host_memory=3MiB", "checkpoint.every_steps=1"]);
        let budget = plan(&trial()).least_budget_bytes();
        let broken = with_budget(trial(), budget);
        broken.run_until(1);
        assert!(!broken.launch().said(0, &["resumed from"]).stderr.contains("changed"));
        let resumed = broken.outcome();
        let peaks = resumed.metrics[1..].iter().flat_map(|line| line.as_object().unwrap());
        let peaks: Vec<_> = peaks.filter(|(key, _)| key.contains("load_") && key.ends_with("peak_bytes")).collect();
        assert!(!peaks.is_empty() && peaks.iter().all(|(_, bytes)| bytes.as_f64() <= Some(budget as f64)), "{peaks:?}");
        assert!(resumed.metric(2, "memory/peak_bytes") <= budget as f64);
        resumed.assert_same_run(&with_budget(trial(), budget).run());
    }
}

#[test]
fn shapes_are_kept_under_any_budget_that_they_fit_and_else_settled_again() {
    let trial = || Trial::mid_sized().set("steps=3");
    let least = plan(&trial()).least_budget_bytes();
    let broken = trial();
    broken.run_until(1);
    let kept = tidepool::Config::from_file(&broken.path("out/config.ron"), &[]).unwrap();
    let broken = with_budget(broken, tidepool::Plan::new(&kept, None).unwrap().least_budget_bytes());
    broken.run().assert_same_run(&trial().run());

    let squeezed = trial().set("train.vocabulary_slice=32");
    squeezed.run_until(1);
    squeezed
        .tidepool(&format!("run --out out --set devices.memory={least}B"))
        .said(0, &["`rollout.decode_slots` was 64 and is now"]);
    assert!(
        fs::read_to_string(squeezed.path("out/config.ron")).unwrap().contains("vocabulary_slice: 32"),
        "the user's own shape stays"
    );
}

#[test]
fn changes_are_applied_and_reported_or_refused_with_the_difference() {
    let rows = "{\"prompt\": \"Add 1 and 2.\"}\n".repeat(9);
    let mut trial = Trial::new("llama").set("steps=4").set_file("data.train", &rows);
    trial.run_until(2);
    let logged = fs::read(trial.path("out/metrics.jsonl")).unwrap();
    for (setting, words) in [
        ("rollout.temperature=0.5", "`rollout.temperature` was 1.0 and is now 0.5"),
        ("rewards.0.args.pattern=x", "`rewards[0].args.pattern` was \"[0-9]\" and is now \"x\""),
        ("policy.lora.rank=2", "`policy.lora` was None"),
        ("policy.precision=Bf16", "--from"),
        ("steps=1", "the checkpoint is at step 2"),
        ("checkpoint.resume=Never", "already holds a run"),
        ("checkpoint.resume=From(\"elsewhere\")", "did not start from"),
    ] {
        trial.overrides.push(setting.into());
        assert!(trial.refusal().contains(words), "{setting}: {}", trial.refusal());
        trial.overrides.pop();
    }
    fs::write(trial.path("data.train"), rows.replace('2', "3")).unwrap();
    assert!(trial.refusal().contains("the files of `data.train` have changed"));
    fs::write(trial.path("data.train"), rows).unwrap();
    assert_eq!(fs::read(trial.path("out/metrics.jsonl")).unwrap(), logged);

    let trial = trial.set_all(&["steps=3", "policy.optimizer.lr=0.5e-3", "log.rollouts=Off"]);
    trial.launch().said(
        0,
        &["`steps` was 4 and is now 3", "`policy.optimizer.lr` was 0.001 and is now 0.0005", "`log.rollouts`"],
    );
    let outcome = trial.outcome();
    assert_eq!((outcome.series("train/lr"), outcome.rollouts_of(3).len()), (vec![1e-3, 1e-3, 0.5e-3], 0));
}

#[test]
fn a_finished_run_says_so_and_goes_further_without_losing_its_model() {
    let trial = Trial::new("llama");
    trial.launch().succeeded();
    let first = read_weights(&trial.path("out/model"));
    trial.launch().said(0, &["finished at step 2"]);
    let config = fs::read_to_string(trial.path("out/config.ron")).unwrap();
    fs::write(trial.path("out/config.ron"), config.replace("steps: 2,", "steps: 4,")).unwrap();
    trial.tidepool("run --out out").succeeded();
    assert_eq!(relative_error(&read_weights(&trial.path("out/model_step_2")), &first), 0.0);
    trial.outcome().assert_same_run(&Trial::new("llama").set("steps=4").run());

    let unsaved = Trial::new("llama").set("checkpoint.at_end=false");
    drop(unsaved.try_run_with(|_| {}).unwrap());
    assert!(
        unsaved.checkpoints().is_empty() && unsaved.set("steps=4").refusal().contains("no checkpoint to go on from")
    );
    let occupied = Trial::new("llama");
    copy_folder(&model_folder("llama"), &occupied.path("out/model"));
    assert!(occupied.refusal().contains("would overwrite"));
}

#[test]
fn a_named_checkpoint_resumes_in_a_new_folder_and_a_branch_may_change_anything() {
    let trial = || Trial::new("qwen2").set_all(&["steps=4", "checkpoint=(every_steps: 1, keep: 0)"]);
    let trunk = trial().run();
    let second = trunk.folder.join("checkpoints/step_2").display().to_string();
    let resumed = trial().set(format!("checkpoint.resume=From({second:?})"));
    resumed.run_until(3);
    resumed.run().assert_same_run(&trunk);
    assert!(
        trial().set_all(&[&format!("checkpoint.resume=From({second:?})"), "seed=1"]).refusal().contains("`seed` was 0")
    );

    let branch = || trial().set(format!("checkpoint.resume=Branch({second:?})"));
    branch().run().assert_same_run(&trunk);
    let fresh_optimizer = branch().set("checkpoint.load_optimizer=false").run();
    assert!(
        fresh_optimizer.rollouts_of(3)[0].logprobs == trunk.rollouts_of(3)[0].logprobs
            && relative_error(&fresh_optimizer.weights(), &trunk.weights()) > 0.0
    );
    assert!(branch().set("policy.lora=()").refusal().contains("tidepool export"));
    // A branch saves at once. Killed before that, it still knows where it came from.
    let early = branch().set("rollout.temperature=0.7");
    early.run_until(2);
    assert_eq!(early.checkpoints(), ["step_2"]);
    fs::remove_dir_all(early.path("out/checkpoints")).unwrap();
    early.tidepool("run --out out").said(0, &["branched from"]);

    let changed = trial();
    let line =
        format!("run --from {second} --out out --set rollout.completions_per_prompt=3 --set algorithm.kl_loss.name=k3");
    changed.tidepool(&line).said(0, &["branched from", "`rollout.completions_per_prompt` was 4 and is now 3"]);
    changed.tidepool(&line).said(0, &["finished at step 4"]);
    let changed = changed.outcome();
    assert!(changed.metrics.len() == 5 && changed.rollouts_of(3).len() == 12 && changed.metric(3, "train/kl") > 0.0);
    let back = format!("run --from {second} --out {}", trunk.folder.display());
    trial().tidepool(&back).said(2, &["has gone past it"]);
}

#[test]
fn a_checkpoint_with_no_optimizer_can_be_branched_from_but_not_resumed() {
    let trial = Trial::new("llama").set_all(&["steps=3", "checkpoint.save_optimizer=false"]);
    trial.run_until(1);
    assert!(!trial.path("out/checkpoints/step_1/policy/optimizer.safetensors").exists());
    assert!(trial.refusal().contains("`checkpoint.save_optimizer: false`"));
    trial.tidepool("run --from out --out other").said(0, &["branched from"]);
}

//! Runs with images, through every feature.

use std::fs;

use serde_json::{Value, json};
use tidepool::api::images::Image;

use super::{ENCODED, TOLERANCE, TRAINED_TOWER, VISION_MODELS, grpo, is_of_tower, lines, picture, sft};
use crate::families::{assert_same_but_for_rounding, assert_sampler_agrees, launched};
use crate::ranks::on_ranks;
use crate::support::*;

const ADAPTED: [&str; 2] = ["policy.lora=(rank: 2)", "policy.optimizer.lr=1"];

/// The names of the tensors that differ between `after` and `before`, which must have the same ones.
fn changed(after: &Tensors, before: &Tensors) -> Vec<String> {
    assert!(after.keys().eq(before.keys()), "{:?}", after.keys());
    after.iter().filter(|(name, tensor)| !tensor.equal(&before[*name])).map(|(name, _)| name.clone()).collect()
}

/// The mean loss of the demonstrations under the model in `folder`.
fn loss_of(model: &str, folder: &std::path::Path) -> f64 {
    sft(model).set(format!("policy.model={}", folder.display())).run().metric(1, "train/loss")
}

#[test]
fn every_family_generates_trains_resumes_and_splits_with_images_on_a_cpu_and_on_the_mock_gpu() {
    for model in VISION_MODELS {
        for tower in ["policy.freeze_vision_tower=true", TRAINED_TOWER] {
            let trial = || grpo(model).set(tower);
            let plain = trial().run();
            assert_sampler_agrees(&plain, 1.0 + TOLERANCE);
            let start = read_weights(&model_folder(model));
            assert_eq!(changed(&plain.weights(), &start).iter().any(|name| is_of_tower(name)), tower == TRAINED_TOWER);

            let tight = with_least_budget(trial());
            let budget = plan(&tight).least_budget_bytes() as f64;
            tight.run_until(1);
            let resumed = launched(tight);
            resumed.assert_same_run(&plain);
            assert!(resumed.metric(2, "memory/peak_bytes") <= budget);

            if ["idefics3", "qwen3_vl"].contains(&model) {
                let split = ["devices.tensor_parallel=2", "devices.context_parallel=2", "devices.shard_weights=true"];
                assert_same_but_for_rounding(&launched(on_ranks(trial(), 4).set_all(&split)), &plain, &start);
            }
            let on_gpu = trial();
            on_gpu.launch_on(&FakeGpu::mock()).succeeded();
            assert_same_but_for_rounding(&on_gpu.outcome(), &plain, &start);
        }
    }
}

#[test]
fn ranks_keep_in_step_where_only_some_have_images_and_generating_ranks_get_the_trained_tower() {
    let model = "qwen2_5_vl";
    let trial = || grpo(model).set(TRAINED_TOWER);
    let plain = trial().run();
    let start = read_weights(&model_folder(model));
    // Of four ranks, one has the prompt with no image, and those with short groups stand by.
    let replicated = on_ranks(trial(), 4).set("devices.shard_weights=true");
    assert_same_but_for_rounding(&launched(replicated), &plain, &start);
    assert_same_but_for_rounding(&launched(on_ranks(trial(), 2).set("devices.generation_ranks=1")), &plain, &start);
}

#[test]
fn prompts_that_differ_only_in_their_picture_get_their_own_results() {
    for model in VISION_MODELS {
        // The sampler's keys follow the group's number, so the two runs draw alike for their second groups.
        let second_group = |first_picture: &str| {
            let row = |name| json!({"prompt": "What is it?", "image": picture(name)});
            let trial = grpo(model).set_file("data.train", &lines(&[row(first_picture), row("second.png")]));
            let outcome = trial.set_all(&["steps=1", "rollout.prompts_per_step=2"]).run();
            assert_sampler_agrees(&outcome, 1.0 + TOLERANCE);
            outcome.rollouts_of(1).split_off(4)
        };
        for (after_other, after_same) in second_group("first.png").iter().zip(second_group("second.png")) {
            assert_eq!(after_other.completion_ids, after_same.completion_ids, "{model}");
            assert!(f64::from(largest_gap(&after_other.logprobs, &after_same.logprobs)) < TOLERANCE, "{model}");
        }
    }
}

#[test]
fn a_frozen_encoder_runs_once_for_each_image_in_a_step() {
    let more_passes = [KL_LOSS, "train.epochs=2", "train.updates_per_step=2", "train.micro_batch_rows=2"];
    // The four prompts have three pictures among them.
    assert_eq!(grpo("qwen3_vl").set_all(&more_passes).run().series(ENCODED), [3.0, 3.0]);

    let with_critic = grpo("idefics3").set_all(&["algorithm=(name: \"ppo\")", KL_LOSS]).run();
    assert_eq!(with_critic.series(ENCODED), [3.0, 3.0]);
    assert_sampler_agrees(&with_critic, 1.0 + TOLERANCE);

    let pair = |name| json!({"prompt": "What is it?", "image": picture(name), "chosen": "7", "rejected": "It is 9."});
    let dpo = sft("qwen2_5_vl").set_file("data.train", &lines(&[pair("first.png"), pair("second.png")]));
    let dpo = dpo.set_all(&["algorithm=(name: \"dpo\")", "steps=3", "rollout.prompts_per_step=2"]).run();
    assert_eq!(dpo.series(ENCODED), [2.0; 3]);
    let losses = dpo.series("train/loss");
    assert!((losses[0] - 2_f64.ln()).abs() < 1e-5 && losses[2] < losses[0], "{losses:?}");
}

#[test]
fn exports_of_runs_checkpoints_and_merged_adapters_score_as_the_run_that_went_on() {
    for model in ["idefics3", "qwen2_5_vl", "qwen3_5_vision"] {
        for (tower, is_adapted) in [false, true].into_iter().flat_map(|tower| [(tower, false), (tower, true)]) {
            let trial = || {
                let trial = sft(model).set(format!("policy.freeze_vision_tower={}", !tower));
                trial.set_all(if is_adapted { &["policy.lora=(rank: 2)", "policy.optimizer.lr=0.02"] } else { &[] })
            };
            let losses = trial().set("steps=2").run().series("train/loss");
            assert!(losses[1] < losses[0] - 0.01, "{losses:?}");

            let shorter = trial().run();
            let exported = shorter.folder.join("exported");
            let mut options = tidepool::ExportOptions::default();
            options.merge = is_adapted;
            tidepool::export(&shorter.folder, &exported, &options).unwrap();
            let has_moved = changed(&read_weights(&exported), &read_weights(&model_folder(model)));
            assert_eq!(has_moved.iter().any(|name| is_of_tower(name)), tower, "{model}");
            assert!((loss_of(model, &exported) - losses[1]).abs() < TOLERANCE, "{model}, {tower}, {is_adapted}");

            let from_run = trial().set(format!("policy.model={}", shorter.folder.display())).run();
            assert!((from_run.metric(1, "train/loss") - losses[1]).abs() < TOLERANCE, "{model}, {tower}, {is_adapted}");
        }
    }
}

#[test]
fn adapters_of_the_tower_are_generated_with_and_cannot_be_left_frozen() {
    let adapted = grpo("qwen3_vl").set_all(&ADAPTED).set(TRAINED_TOWER).set(KL_LOSS).run();
    assert_sampler_agrees(&adapted, 1.0 + TOLERANCE);
    assert!(adapted.weights().keys().any(|name| is_of_tower(name)));
    let continued = grpo("qwen3_vl").set(format!("policy.model={}", adapted.folder.display()));
    assert!(continued.refusal().contains("adapts the vision tower"));

    let text_alone = grpo("qwen3_vl").set_all(&[TRAINED_TOWER, "policy.lora=(target_modules: [\"q_proj\"])"]);
    assert!(text_alone.refusal().contains("adapts none of the tower's modules"));
    assert!(Trial::new("qwen3_vl").set(TRAINED_TOWER).refusal().contains("the run has no images"));
}

#[test]
fn overrides_of_the_processor_change_the_tokens_and_are_exported() {
    let num_tokens = |outcome: &Outcome| outcome.rollouts_of(1)[0].prompt_ids.len();
    for (model, overrides) in [("qwen3_vl", r#"{"max_pixels": 256}"#), ("idefics3", r#"{"do_image_splitting": false}"#)]
    {
        let trial = || grpo(model).set("steps=1");
        let smaller = trial().set(format!("policy.processor_overrides={overrides}")).run();
        assert!(num_tokens(&smaller) < num_tokens(&trial().run()));
        let from_export = trial().set(format!("policy.model={}", smaller.folder.join("model").display())).run();
        assert_eq!(num_tokens(&from_export), num_tokens(&smaller));
    }
    let mistyped = grpo("qwen3_vl").set(r#"policy.processor_overrides={"max_pixel": 256}"#);
    assert!(mistyped.refusal().contains("max_pixels"));
}

#[test]
fn the_plan_counts_the_tower_and_placement_offloads_it() {
    let report = grpo("idefics3").set("devices.offload=[\"weights\"]");
    assert!(plan(&report).to_string().contains("in a frozen vision tower"));
    let outcome = report.run();
    let snapshot: Value = read_json(outcome.folder.join("inspect/snapshot.json"));
    let resources = snapshot["resources"].as_array().unwrap();
    let of_tower =
        Vec::from_iter(resources.iter().filter(|one| one["name"].as_str().unwrap().contains("image encoder")));
    // The stem, two blocks and the merger.
    assert_eq!(of_tower.len(), 4);
    assert!(of_tower.iter().all(|shard| shard["location"] != "device"), "{of_tower:?}");
}

#[test]
fn rewards_get_the_images_and_the_log_refers_to_them() {
    let code = "def reward(completions, images=None, **others):\n    \
                return [float(sum(map(len, own or []))) for own in images]\n";
    let outcome = grpo("qwen2_5_vl").set("steps=1").python_reward(code, "function: \"reward\"").run();
    let expected = [&["first.png"][..], &["second.png"], &["odd.png", "first.png"], &[]];
    for rollout in &outcome.rollouts {
        let files =
            Vec::from_iter(expected[rollout["group"].as_u64().unwrap() as usize].iter().map(|one| picture(one)));
        let logged = rollout["images"].as_array().cloned().unwrap_or_default();
        let open_logged = |path: &Value| Image::open(&outcome.folder.join(path.as_str().unwrap())).unwrap();
        assert!(logged.iter().map(open_logged).eq(files.iter().map(|path| Image::open(path).unwrap())));
        let file_bytes: u64 = files.iter().map(|path| fs::metadata(path).unwrap().len()).sum();
        assert_eq!(rollout["reward"], file_bytes as f64);
    }
}

#[test]
fn groups_that_wait_in_the_buffer_keep_their_images_across_a_resume() {
    let trial = || grpo("qwen3_vl").set_all(&["train.prompts_per_step=1", "steps=3"]);
    let stopped = trial();
    stopped.run_until(1);
    let saved = std::fs::read_to_string(stopped.path("out/checkpoints/step_1/state/buffer.ron")).unwrap();
    // The three groups that wait have three images, whatever the number of their completions.
    assert_eq!(saved.matches("data:image/png").count(), 3);
    stopped.run().assert_same_run(&trial().run());
}

//! When ranks sum their gradients: once an update, or after each micro-batch.

use std::fs;

use super::{assert_alike, finish, grpo, on_ranks};
use crate::support::{Trial, plan, with_budget};

fn recorded(trial: &Trial) -> Option<bool> {
    tidepool::Config::from_file(&trial.path("out/config.ron"), &[]).unwrap().run.train.reduce_once
}

/// Five groups among two or three ranks leave some rank without a micro-batch in the last pass.
fn uneven_passes() -> Trial {
    grpo("llama_tied").set_all(&["rollout.prompts_per_step=5", "train.micro_batch_rows=2"])
}

#[test]
fn either_way_gives_one_ranks_gradients() {
    let single = uneven_passes().run();
    for (ranks, shard_weights) in [(2, true), (3, false)] {
        for reduce_once in [true, false] {
            let trial = on_ranks(uneven_passes(), ranks)
                .set(format!("devices.shard_weights={shard_weights}"))
                .set(format!("train.reduce_once={reduce_once}"));
            assert_alike(&finish(trial), &single, "llama_tied", &["policy"]);
        }
    }
}

#[test]
fn the_plan_reduces_once_only_where_that_moves_nothing_more() {
    let trial = || {
        let shapes = "train=(micro_batch_tokens: 32, vocabulary_slice: 64, recompute: true)";
        on_ranks(Trial::mid_sized(), 4).set_all(&[shapes, "rollout.decode_slots=1", "rollout.kv_cache_tokens=64"])
    };
    let peak_bytes = |reduce_once: bool| plan(&trial().set(format!("train.reduce_once={reduce_once}"))).peak_bytes();
    let once = peak_bytes(true);
    let each_time = peak_bytes(false);
    assert!(once > each_time, "{once} and {each_time}");
    for (budget, reduces_once) in [(once, true), (once - 1, false)] {
        let planned = plan(&with_budget(trial(), budget)).to_json();
        assert!(planned["shapes"]["reduce_once"] == reduces_once && planned["moved_bytes_per_step"] == 0, "{planned}");
    }
}

#[test]
fn the_choice_is_recorded_kept_on_resume_and_made_again_for_other_ranks() {
    let trial = Trial::new("llama").set("steps=1");
    trial.launch().succeeded();
    assert_eq!(recorded(&trial), None);

    let resume = |settings: &str| trial.tidepool(&format!("run out/config.ron --out out {settings}")).succeeded();
    resume("--set steps=2 --set devices.ranks=2");
    assert_eq!(recorded(&trial), Some(true));
    resume("--set steps=3 --set train.reduce_once=false");
    assert_eq!(recorded(&trial), Some(false));

    // The first config leaves it open, and the plan would choose otherwise.
    let trial = on_ranks(trial, 2).set("steps=4");
    trial.launch().said(0, &["(step 3)"]);
    assert_eq!(recorded(&trial), Some(false));
}

#[test]
fn a_run_that_recorded_no_choice_goes_on_reducing_after_each_micro_batch() {
    let trial = on_ranks(uneven_passes(), 2);
    trial.launch().succeeded();
    assert_eq!(recorded(&trial), Some(true));

    // This leaves the folder of such a run that was killed before its first checkpoint.
    let config = fs::read_to_string(trial.path("out/config.ron")).unwrap();
    let config = config.replace("reduce_once: true,", "").replace("\"train.reduce_once\",", "");
    fs::write(trial.path("out/config.ron"), config).unwrap();
    fs::remove_dir_all(trial.path("out/checkpoints")).unwrap();
    fs::remove_file(trial.path("out/finished")).unwrap();
    assert_eq!(recorded(&trial), None);

    trial.launch().succeeded();
    assert_eq!(recorded(&trial), Some(false));
}

#[test]
fn on_one_rank_the_setting_is_pointed_out() {
    let trial = Trial::new("llama").set_all(&["steps=1", "train.reduce_once=true"]);
    trial.launch().said(0, &["`train.reduce_once` has no effect"]);
}

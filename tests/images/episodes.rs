//! Images that come from an environment or from an agent.

use serde_json::{Value, json};
use tidepool::api::images::Image;

use super::{ENCODED, TOLERANCE, data_url, grpo, lines, picture};
use crate::families::{assert_sampler_agrees, launched};
use crate::ranks::on_ranks;
use crate::support::*;

fn with_pictures(model: &str, row: Value) -> Trial {
    grpo(model).set_file("data.train", &lines(&[row])).set_all(&["rewards=[]", "steps=1", "rollout.prompts_per_step=1"])
}

/// How the log refers to these pictures.
fn references(names: &[&str]) -> Value {
    names.iter().map(|name| format!("images/{}", Image::open(&picture(name)).unwrap().file_name())).collect()
}

#[test]
fn an_environments_pictures_follow_the_rows_own_and_are_trained_on_as_they_were_seen() {
    let urls = ["first.png", "odd.png", "second.png"].map(data_url);
    let environment = format!(
        "environment=(name: \"python\", args: (file: {:?}, class: \"Slides\"), max_turn_tokens: 5)",
        python_file("pictures.py")
    );
    for model in ["idefics3", "qwen3_vl"] {
        let row = json!({"prompt": "What is it?", "image": picture("wide.png"), "urls": urls});
        let trial = || with_pictures(model, row.clone()).set(&environment).set("rollout.max_new_tokens=250");
        let outcome = trial().run();
        assert_sampler_agrees(&outcome, 1.0 + TOLERANCE);
        assert_eq!(outcome.series(ENCODED), [4.0]);
        for rollout in &outcome.rollouts {
            assert_eq!(rollout["images"], references(&["wide.png", "first.png", "odd.png", "second.png"]));
            assert!(!rollout.to_string().contains("base64"));
            assert_eq!(rollout["prompt"], "What is it?Look.");
        }
        // Each turn is then a sample, which has only the pictures before it. The other rank is sent those.
        let by_turn = on_ranks(trial(), 2).set_all(&["algorithm.name=multi_step_grpo", "rollout.prompts_per_step=2"]);
        assert_sampler_agrees(&launched(by_turn), 1.0 + TOLERANCE);
    }
}

#[test]
fn an_agents_calls_are_one_sequence_only_if_their_pictures_agree() {
    let agent =
        format!("agent=(args: (file: {:?}, function: \"agent\"), max_context: 256)", python_file("pictures.py"));
    let row = json!({"task": 1, "urls": [data_url("first.png"), data_url("second.png")]});
    let outcome = with_pictures("qwen3_5_vision", row).set(agent).set("rollout.max_new_tokens=5").run();
    assert_sampler_agrees(&outcome, 1.0 + TOLERANCE);
    assert_eq!(outcome.series(ENCODED), [2.0]);
    assert_eq!(outcome.rollouts.len(), 2 * 4);
    for sequences in outcome.rollouts.chunks(2) {
        assert_eq!(sequences[0]["images"], references(&["first.png", "second.png"]));
        assert_eq!(sequences[1]["images"], references(&["second.png", "second.png"]));
        let num_turns = |sequence: &Value| sequence["turn_rewards"].as_array().unwrap().len();
        assert_eq!([num_turns(&sequences[0]), num_turns(&sequences[1])], [2, 1]);
    }
}

//! Vision-language models. Each tiny one has the same pictures and demonstrations, in `fixtures/images`.

mod episodes;
mod parity;
mod rows;
mod serving;
mod training;

use std::path::PathBuf;

use serde_json::{Value, json};
use tidepool::api::images::Image;

use crate::families;
use crate::support::*;

const VISION_MODELS: [&str; 5] = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5_vision", "qwen3_5_moe_vision"];
const TRAINED_TOWER: &str = "policy.freeze_vision_tower=false";
const ENCODED: &str = "images/encoded";
/// The agreement in f32 that is asked of every family.
const TOLERANCE: f64 = 1e-4;

fn picture(name: &str) -> PathBuf {
    fixture(&format!("images/{name}"))
}

fn data_url(name: &str) -> String {
    Image::open(&picture(name)).unwrap().into()
}

fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

/// Whether the tensor `name` is one of the vision tower's, or of its adapters'.
fn is_of_tower(name: &str) -> bool {
    ["visual.", "vision_model.", "connector."].iter().any(|module| name.contains(module))
}

/// GRPO on four prompts a step. The first two differ only in their picture, and the last has none.
fn grpo(model: &str) -> Trial {
    let rows = [
        json!({"prompt": "What is it?", "image": picture("first.png")}),
        json!({"prompt": "What is it?", "image": picture("second.png")}),
        json!({"prompt": "<image> or <image>?", "images": [picture("odd.png"), picture("first.png")]}),
        json!({"prompt": "Add 1 and 2."}),
    ];
    let settings = ["data.shuffle=false", "rollout.prompts_per_step=4", "rollout.kv_cache_tokens=400"];
    families::trial(model).set_file("data.train", &lines(&rows)).set_all(&settings)
}

/// SFT on all the demonstrations in each step.
fn sft(model: &str) -> Trial {
    Trial::new(model).set(format!("data.train={}", picture("rows.jsonl").display())).set_all(&[
        "algorithm=(name: \"sft\")",
        "rewards=[]",
        "data.shuffle=false",
        "rollout=(prompts_per_step: 6)",
        "steps=1",
    ])
}

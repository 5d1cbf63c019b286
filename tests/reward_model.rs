//! A sequence classifier as a reward.

use std::fs;

use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};
use tidepool_hub::ModelSource;
use tidepool_tokenizer::{Prompt, Tokenizer};

use crate::support::*;

const PROMPT: &str = "Add 1 and 2.";

/// The classifier is of another family than the policy, with another tokenizer and template.
pub fn judged() -> Trial {
    let trial = Trial::new("llama").set_file("data.train", &format!("{}\n", json!({"prompt": PROMPT})));
    let folder = trial.path("judge");
    copy_folder(&model_folder("qwen3"), &folder);
    let mut config: Value = read_json(folder.join("config.json"));
    config["architectures"] = json!(["Qwen3ForSequenceClassification"]);
    config["id2label"] = json!({"0": "LABEL_0"});
    let mut weights = read_weights(&folder);
    weights.remove("lm_head.weight");
    weights.insert(
        "score.weight".into(),
        Tensor::arange(config["hidden_size"].as_i64().unwrap(), (Kind::Float, Device::Cpu)).sin().unsqueeze(0),
    );
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    Tensor::write_safetensors(&Vec::from_iter(weights), folder.join("model.safetensors")).unwrap();
    trial.set_all(&["rewards=[]", &format!("reward_model.model={}", folder.display())])
}

#[test]
fn its_score_is_read_at_the_last_token_and_joins_the_other_rewards() {
    let trial = judged().set_all(&[
        "steps=1",
        "rewards=[(name: \"length\")]",
        "reward_model.weight=0.5",
        "reward_model.micro_batch_rows=3",
    ]);
    let folder = trial.path("judge");
    let tokenizer =
        Tokenizer::load(&ModelSource::open(folder.to_str().unwrap(), None).unwrap(), &Default::default()).unwrap();
    let twin = Twin::load(&folder);
    let outcome = trial.run();
    for line in &outcome.rollouts {
        let ids = tokenizer.encode_scored(&Prompt::Text(PROMPT.into()), line["text"].as_str().unwrap()).unwrap();
        let expected = line["completion_ids"].as_array().unwrap().len() as f64
            + 0.5 * twin.scalars("score", &ids).double_value(&[-1]);
        assert!((line["reward"].as_f64().unwrap() - expected).abs() < 1e-4, "{line}: {expected}");
    }
    assert!(outcome.rollouts.len() == 16 && outcome.metrics[1]["rewards/reward_model"].is_number());
}

#[test]
fn an_added_token_needs_no_embedding_unless_prompts_use_it() {
    let with_added_token = |text: &str| {
        let trial = judged().set("steps=1");
        let path = trial.path("judge/tokenizer_config.json");
        let mut settings: Value = read_json(&path);
        // The fillers take up any rows that the embeddings have to spare.
        let fillers = (0..64).map(|index| format!("<filler{index}>"));
        settings["additional_special_tokens"] = Value::from_iter(fillers.chain([text.into()]));
        fs::write(path, settings.to_string()).unwrap();
        trial
    };
    assert_eq!(with_added_token("<image>").run().rollouts.len(), 16);
    assert!(with_added_token(PROMPT).refusal().contains("more tokens than it embeds"));
}

#[test]
fn the_policy_learns_from_it_within_the_least_budget() {
    let settings = [
        "steps=12",
        "policy.optimizer.lr=1e-2",
        "rollout=(prompts_per_step: 1, completions_per_prompt: 48, max_new_tokens: 1)",
    ];
    let outcome = with_least_budget(judged().set_all(&settings)).run();
    assert!(
        outcome.metric(12, "train/reward") > outcome.metric(1, "train/reward") + 0.3,
        "{:?}",
        outcome.series("train/reward")
    );
    assert!(outcome.metric(12, "memory/moved_bytes") > 0.0);
    let language_model = format!("reward_model.model={}", model_folder("qwen3").display());
    assert!(Trial::new("llama").set(language_model).refusal().contains("use a sequence classifier"));
}

#[test]
#[ignore = "needs transformers; `./x parity` runs it"]
fn transformers_gives_the_same_scores() {
    let trial = judged().set("steps=1");
    drop(trial.try_run_with(|_| {}).unwrap());
    trial.python("check_reward_model.py", &["judge", "out/rollouts.jsonl", PROMPT]);
}

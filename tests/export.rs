//! What a run leaves can be used again.

use serde_json::{Map, Value, json};

use crate::support::*;

#[test]
fn an_export_holds_the_weights_and_generates_as_its_source_does() {
    for model in MODELS {
        let exported = Trial::new(model).set("steps=0").run();
        assert_eq!(relative_error(&exported.weights(), &read_weights(&model_folder(model))), 0.0);
        let reloaded = Trial::new(model).set(format!("policy.model={}", exported.folder.join("model").display()));
        assert_eq!(reloaded.run().rollouts, Trial::new(model).run().rollouts, "{model}");
    }
}

#[test]
fn an_export_keeps_the_template_that_it_was_trained_with() {
    let trained =
        Trial::new("qwen2").set("steps=1").set_file("data.chat_template", "Q: {{ messages[0].content }} A:").run();
    let reloaded = Trial::new("qwen2")
        .set("steps=1")
        .set(format!("policy.model={}", trained.folder.join("model").display()))
        .run();
    assert_eq!(reloaded.rollouts[0]["prompt_ids"], trained.rollouts[0]["prompt_ids"]);
}

#[test]
fn the_saved_config_repeats_the_run_to_the_bit() {
    let first = Trial::new("qwen3").set_all(&["algorithm=()", "policy.precision=Auto", "devices=(kind: Cpu)"]).run();
    let saved = std::fs::read_to_string(first.folder.join("config.ron")).unwrap();
    for unsettled in [
        "precision: Auto",
        "kind: Auto",
        "threads: None",
        " micro_batch_tokens: None",
        "slots: None",
        "slice: None",
        "loss: None",
    ] {
        assert!(!saved.contains(unsettled), "{unsettled} in {saved}");
    }
    let mut again = Trial::new("qwen3");
    again.overrides.clear();
    std::fs::write(again.path("config.ron"), &saved).unwrap();
    let again = again.run();
    assert_eq!(std::fs::read_to_string(again.folder.join("config.ron")).unwrap(), saved);
    assert_eq!(relative_error(&again.weights(), &first.weights()), 0.0);
}

#[test]
fn an_export_has_its_rotary_base_in_both_spellings() {
    let yarn = r#"{"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}"#;
    // Llama's config has only the older spelling, and Qwen2's only the newer.
    for (model, overrides, theta, rope_type) in [
        ("llama", "{}", 500.0, "llama3"),
        ("qwen2", "{}", 1e6, "default"),
        ("qwen2", r#"{"rope_theta": 77.0}"#, 77.0, "default"),
        ("qwen2", yarn, 1e6, "yarn"),
        ("llama", r#"{"rope_scaling": None}"#, 500.0, "default"),
        ("llama", r#"{"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}}"#, 9.0, "linear"),
    ] {
        let trial = Trial::new(model).set_all(&[
            "steps=1",
            "policy.optimizer.lr=0",
            &format!("policy.config_overrides={overrides}"),
        ]);
        let outcome = trial.run();
        let config: Value = read_json(outcome.folder.join("model/config.json"));
        assert_eq!(
            [&config["rope_theta"], &config["rope_parameters"]["rope_theta"]],
            [theta; 2],
            "{model} {overrides}"
        );
        assert_eq!(config["rope_parameters"]["rope_type"], rope_type);
        let rope_without = |keys: &[&str]| {
            let mut config = config.clone();
            config.as_object_mut().unwrap().retain(|key, _| !keys.contains(&key.as_str()));
            architecture(&config, &Map::new()).unwrap().ropes.remove(0)
        };
        assert_eq!(rope_without(&["rope_parameters"]), rope_without(&["rope_theta", "rope_scaling"]));
        assert!(Twin::load(&outcome.folder.join("model")).largest_gap(&outcome.rollouts_of(1), 1.0) < 1e-4);
    }
}

#[test]
fn an_overridden_original_context_length_replaces_the_top_level_one() {
    let mut config: Value = read_json(model_folder("llama").join("config.json"));
    config["original_max_position_embeddings"] = 16.into();
    let overrides =
        json!({"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}});
    let exported = architecture(&config, overrides.as_object().unwrap()).unwrap().config;
    assert_eq!(exported["rope_parameters"]["original_max_position_embeddings"], 64);
    assert_eq!(exported["original_max_position_embeddings"], 64);
}

#[test]
fn what_would_be_computed_wrongly_is_refused() {
    for (changes, message) in [
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "needs a `short_factor`"),
        (json!({"rope_scaling": null, "rope_parameters": {"type": "dynamic"}}), "rope type \"dynamic\""),
        (json!({"rope_scaling": {"rope_type": "linear"}}), "need a positive `factor`"),
        (json!({"rope_scaling": {"factor": 2}}), "no `rope_type`"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        (json!({"use_sliding_window": true}), "sliding-window"),
        (json!({"is_causal": false}), "`is_causal: false`"),
        (json!({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}), "`per_layer_config`"),
        (json!({"rope_scaling": {"full_attention": {"rope_theta": 50.0}}}), "each type of layer"),
        (json!({"transformers_weights": "other.safetensors"}), "`transformers_weights`"),
        (json!({"hidden_act": "gelu"}), "\"gelu\""),
        (json!({"quantization_config": {}}), "quantised"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"num_key_value_heads": 3}), "multiple of"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` must be from 1"),
        (json!({"hidden_size": "32"}), "`hidden_size`: invalid type"),
        (json!({"vocab_size": null}), "no `vocab_size`"),
    ] {
        let mut config: Map<String, Value> = read_json(model_folder("llama").join("config.json"));
        config.extend(changes.as_object().unwrap().clone());
        let error = architecture(&config.into(), &Map::new()).unwrap_err();
        assert!(error.to_string().contains(message) && tidepool::InputError::caused(&error), "{changes}: {error}");
    }
}

#[test]
fn a_model_that_is_ruined_or_was_never_updated_is_not_exported() {
    for (settings, message) in [
        (["policy.optimizer=(lr: 3e38, weight_decay: 100)", "steps=1"], "its weights are not finite"),
        (["algorithm.entropy_loss.args.entropy_coef=1e300", "steps=2"], "no update had a finite gradient"),
    ] {
        let trial = Trial::new("llama").set_all(&settings);
        let error = format!("{:#}", trial.try_run_with(|_| {}).unwrap_err());
        assert!(error.contains(message) && !trial.path("out/model").exists(), "{error}");
    }
}

#[test]
fn an_export_with_fewer_layers_lists_that_many() {
    let outcome = Trial::new("qwen2").set_all(&["steps=0", "policy.config_overrides.num_hidden_layers=1"]).run();
    assert_eq!(read_json::<Value>(outcome.folder.join("model/config.json"))["layer_types"], json!(["full_attention"]));
}

//! What the families make of a `config.json`.

use serde_json::{Map, Value, json};
use tidepool_model::{Architecture, Lora};

use crate::support::*;

fn parse(model: &str, changes: &Value, overrides: &Value) -> anyhow::Result<Architecture> {
    let mut config: Map<String, Value> = read_json(model_folder(model).join("config.json"));
    config.extend(changes.as_object().unwrap().clone());
    architecture(&config.into(), overrides.as_object().unwrap())
}

fn windows(architecture: &Architecture) -> Vec<Option<usize>> {
    (0..architecture.num_layers()).map(|layer| architecture.attention(layer).unwrap().window).collect()
}

#[test]
fn what_a_family_would_compute_wrongly_is_refused() {
    for (model, changes, message) in [
        ("gemma3_text", json!({"attn_logit_softcapping": 50.0}), "`attn_logit_softcapping`"),
        ("gemma3_text", json!({"use_bidirectional_attention": true}), "causal"),
        ("gemma3_text", json!({"sliding_window": 0}), "`sliding_window` must be from 1"),
        ("gemma3_text", json!({"sliding_window": null}), "no window"),
        ("gemma3_text", json!({"layer_types": ["chunked_attention"]}), "\"chunked_attention\""),
        ("gemma3_text", json!({"final_logit_softcapping": -1.0}), "must be above 0"),
        ("gemma3", json!({"architectures": ["Gemma3ForSequenceClassification"]}), "a causal language model"),
        ("gemma3", json!({"text_config": {"final_logit_softcapping": 30.0}}), "multimodal"),
        ("gemma3", json!({"text_config": {"quantization_config": {}}}), "quantised"),
        ("granitemoe", json!({"num_experts_per_tok": 6}), "`num_experts_per_tok` must be from 1 to 5"),
        ("granitemoe", json!({"num_local_experts": 20_000}), "`num_local_experts` must be from 1 to 16384"),
        ("deepseek_v3", json!({"num_key_value_heads": 2}), "must equal `num_attention_heads`"),
        ("deepseek_v3", json!({"head_dim": 16}), "must equal `qk_rope_head_dim`"),
        ("gpt_oss", json!({"rope_scaling": null}), "would assume YaRN"),
        ("nemotron_h", json!({"moe_latent_size": 8}), "`moe_latent_size`"),
        ("granite", json!({"logits_scaling": 0}), "`logits_scaling` must be above 0"),
        ("phi3", json!({"partial_rotary_factor": 0.4}), "`partial_rotary_factor`"),
        ("phi3", json!({"partial_rotary_factor": 0.5}), "`short_factor` of 2 positive numbers"),
        ("smollm3", json!({"no_rope_layers": [1]}), "an entry for each layer"),
        ("olmo2", json!({"layer_types": ["sliding_attention"]}), "no window"),
    ] {
        let error = parse(model, &changes, &json!({})).unwrap_err();
        assert!(error.to_string().contains(message) && tidepool::InputError::caused(&error), "{changes}: {error}");
    }
}

#[test]
fn only_a_key_that_the_family_reads_can_be_overridden() {
    let overridden = parse("gemma3", &json!({}), &json!({"sliding_window": 5, "num_hidden_layers": 4})).unwrap();
    assert_eq!(windows(&overridden), [Some(5), None, Some(5), None]);
    let listed_types =
        json!({"layer_types": ["full_attention", "full_attention", "full_attention"], "use_sliding_window": true});
    for (model, changes, key) in [
        ("qwen2", &json!({}), "attention_bias"),
        ("llama", &json!({}), "sliding_window"),
        ("llama", &json!({}), "model_type"),
        ("qwen2", &listed_types, "max_window_layers"),
        ("gemma3_text", &listed_types, "sliding_window_pattern"),
    ] {
        let error = parse(model, changes, &json!({ key: true })).unwrap_err();
        assert!(error.to_string().contains(&format!("unknown override `{key}`")), "{error}");
    }
}

#[test]
fn a_multimodal_gemma_that_leaves_out_its_defaults_has_the_size_of_its_release() {
    let text_config = json!({
        "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    });
    let gemma = parse("gemma3", &json!({"text_config": text_config}), &json!({})).unwrap();
    assert_eq!(gemma.parameter_count(), 3_880_263_168);
    assert_eq!(gemma.max_positions, 131_072);
    assert_eq!(windows(&gemma).iter().filter(|window| window.is_none()).count(), 5);
}

#[test]
fn longrope_keeps_to_its_original_context_unless_the_long_factors_are_asked_for() {
    let short = parse("phi3", &json!({}), &json!({})).unwrap();
    let long = parse("phi3", &json!({}), &json!({"use_long_factor": true})).unwrap();
    assert_eq!([short.max_positions, long.max_positions], [512, 2048]);
    assert!(short.context_name().contains("use_long_factor") && !long.context_name().contains("use_long_factor"));
    assert_eq!([short.ropes[0].inverse_frequencies[0], long.ropes[0].inverse_frequencies[0]], [1.0, 0.5]);

    // The export says the same in transformers' own terms.
    assert!(!long.config.contains_key("use_long_factor"));
    assert_eq!(parse("phi3", &long.config.clone().into(), &json!({})).unwrap().ropes, long.ropes);
}

#[test]
fn a_window_that_no_sequence_can_outgrow_is_dropped() {
    let mistral = parse("mistral", &json!({"sliding_window": 2048}), &json!({})).unwrap();
    assert_eq!(windows(&mistral), [None, None]);
}

#[test]
fn rope_scaling_lengthens_the_context_although_layers_with_a_window_are_not_scaled() {
    let yarn = json!({"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}});
    for model in ["gemma3_text", "olmo3"] {
        assert_eq!(parse(model, &json!({}), &yarn).unwrap().max_positions, 8192, "{model}");
    }
}

#[test]
fn an_export_names_no_python_files() {
    let phi = parse("phi3", &json!({"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}), &json!({})).unwrap();
    let (_, contents) = phi.config_file(tch::Kind::Float);
    assert!(!String::from_utf8(contents).unwrap().contains("auto_map"));
}

#[test]
fn an_adapter_of_a_multimodal_gemma_fits_its_text_model_under_any_of_its_names() {
    let factor = |layers: &str| format!("base_model.model.{layers}.0.self_attn.q_proj.lora_A.weight");
    for (model, own_layers) in [("gemma3", "model.language_model.layers"), ("gemma3_text", "model.layers")] {
        let outline = &parse(model, &json!({}), &json!({})).unwrap().outline;
        for stored_layers in ["model.language_model.layers", "language_model.model.layers", "model.layers"] {
            assert_eq!(Lora::own_factor_name(&factor(stored_layers), outline), Some(factor(own_layers)));
        }
        assert_eq!(Lora::own_factor_name(&factor("model.vision_tower.encoder.layers"), outline), None);
    }
}

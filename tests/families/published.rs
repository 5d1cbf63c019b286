//! Checkpoints as they are published, and exports that keep their layout.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};
use tidepool_torch::to_vec;

use super::{TOLERANCE, assert_same_but_for_rounding, launched, trial};
use crate::ranks::on_ranks;
use crate::support::*;

/// Blocks that divide no side of the tiny models' matrices.
const BLOCK: [i64; 2] = [5, 12];

fn export(from: &Path, to: &Path, merge: bool) -> anyhow::Result<Tensors> {
    let mut options = tidepool::ExportOptions::default();
    options.merge = merge;
    tidepool::export(from, to, &options).map(|_| read_weights(to))
}

fn edit_config(trial: &Trial, edit: impl FnOnce(&mut Value)) {
    let path = trial.path("model/config.json");
    let mut config = read_json(&path);
    edit(&mut config);
    fs::write(path, config.to_string()).unwrap();
}

/// Replaces the weights of `trial`'s own copy of its model. tch does not write FP8.
fn write_weights(trial: &Trial, tensors: &Tensors) {
    let mut header = Map::new();
    let mut data = Vec::new();
    for (name, tensor) in tensors {
        let start = data.len();
        data.extend(to_vec::<u8>(&tensor.contiguous().view(-1).view_dtype(Kind::Uint8)));
        let dtype = match tensor.kind() {
            Kind::Float => "F32",
            Kind::Uint8 => "U8",
            _ => "F8_E4M3",
        };
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": tensor.size(), "data_offsets": [start, data.len()]}));
    }
    let header = Value::from(header).to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(trial.path("model/model.safetensors"), bytes).unwrap();
}

/// Stores the layers' matrices of a copy of `model` in FP8. It also returns the weights as libtorch widens them.
fn in_fp8(model: &str) -> (Trial, Tensors) {
    let trial = Trial::of_copy(model);
    let mut stored = Tensors::new();
    let mut widened = read_weights(&model_folder(model));
    for (name, weight) in &mut widened {
        if !name.contains("_proj") || weight.dim() < 2 {
            stored.insert(name.clone(), weight.shallow_clone());
            continue;
        }
        let block_of = |axis: i64| {
            let size = weight.size()[(weight.dim() as i64 + axis) as usize];
            Tensor::arange(size, (Kind::Int64, tch::Device::Cpu)).floor_divide_scalar(BLOCK[(axis + 2) as usize])
        };
        let scales = weight.slice(-2, 0, None, BLOCK[0]).slice(-1, 0, None, BLOCK[1]).abs() * 0.1 + 0.01;
        let factors = scales.index_select(-2, &block_of(-2)).index_select(-1, &block_of(-1));
        let codes = (&*weight / &factors).to_kind(Kind::Float8e4m3fn);
        *weight = codes.to_kind(Kind::Float) * factors;
        stored.extend([(name.clone(), codes), (format!("{name}_scale_inv"), scales)]);
    }
    write_weights(&trial, &stored);
    edit_config(&trial, |config| {
        config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": BLOCK})
    });
    (trial, widened)
}

#[test]
fn fp8_weights_are_widened_to_the_bit_whether_experts_are_stacked_or_not_and_on_any_rank() {
    for (model, ranks) in [("qwen3_moe", 1), ("qwen3_5_moe", 4)] {
        let (trial, widened) = in_fp8(model);
        let tensor_parallel = format!("devices.tensor_parallel={}", ranks.min(2));
        let outcome = launched(on_ranks(trial, ranks).set_all(&["steps=0", &tensor_parallel]));
        assert_eq!(relative_error(&outcome.weights(), &widened), 0.0, "{model}");
        assert_eq!(read_json::<Value>(outcome.folder.join("model/config.json")).get("quantization_config"), None);
    }
}

/// Gives a copy of `gpt_oss` random experts in MXFP4. It also returns the weights that they stand for.
fn in_mxfp4() -> (Trial, Tensors) {
    let magnitudes = Tensor::from_slice(&[0.0_f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
    let values = Tensor::cat(&[&magnitudes, &-&magnitudes], 0);
    let trial = Trial::of_copy("gpt_oss");
    let mut widened = read_weights(&model_folder("gpt_oss"));
    let mut stored = Tensors::new();
    for (name, weight) in &mut widened {
        if weight.dim() < 3 {
            stored.insert(name.clone(), weight.shallow_clone());
            continue;
        }
        let codes = (weight.mt().abs() * 1e4).to_kind(Kind::Int64).remainder(16).unflatten(2, [-1, 32]);
        let exponents = codes.select(3, 0) - 16;
        *weight = (values.take(&codes) * exponents.exp2().unsqueeze(3)).flatten(2, 3).mt().contiguous();
        let blocks = codes.slice(3, 0, None, 2) + codes.slice(3, 1, None, 2) * 16;
        stored.insert(format!("{name}_blocks"), blocks.to_kind(Kind::Uint8));
        stored.insert(format!("{name}_scales"), (exponents + 127).to_kind(Kind::Uint8));
    }
    write_weights(&trial, &stored);
    edit_config(&trial, |config| config["quantization_config"] = json!({"quant_method": "mxfp4"}));
    (trial, widened)
}

#[test]
fn mxfp4_experts_are_widened_to_the_bit_on_any_rank() {
    let (trial, widened) = in_mxfp4();
    let split = ["steps=0", "devices.tensor_parallel=2", "devices.expert_parallel=2"];
    assert_eq!(relative_error(&launched(on_ranks(trial, 4).set_all(&split)).weights(), &widened), 0.0);
}

#[test]
fn mxfp4_blocks_with_no_scales_are_refused() {
    let (trial, _) = in_mxfp4();
    let mut stored = read_weights(&trial.path("model"));
    stored.retain(|name, _| !name.ends_with("down_proj_scales"));
    write_weights(&trial, &stored);
    assert!(trial.refusal().contains("down_proj_blocks` is not in MXFP4"));
}

#[test]
fn scales_that_do_not_suit_their_weights_and_other_quantisations_are_refused() {
    let (trial, _) = in_fp8("qwen3_moe");
    for (settings, words) in [
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), "one scale for each block"),
        (json!({"quant_method": "fp8", "weight_block_size": [0, 128]}), "two positive numbers"),
        (json!({"quant_method": "awq"}), "\"awq\" cannot be trained"),
        (Value::Null, "is stored as F8_E4M3"),
    ] {
        edit_config(&trial, |config| config["quantization_config"] = settings);
        let refusal = trial.refusal();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn an_export_has_the_names_the_stacks_and_the_untrained_tensors_of_its_base() {
    for (model, untrained) in [("qwen3_5_moe", "model.visual."), ("glm4_moe", "e_score_correction_bias")] {
        let base = read_weights(&model_folder(model));
        let assert_keeps_layout = |exported: &Tensors| {
            assert!(relative_error(exported, &base) > 0.0);
            let kept = Vec::from_iter(base.keys().filter(|name| name.contains(untrained)));
            assert!(!kept.is_empty() && kept.iter().all(|&name| exported[name].equal(&base[name])), "{model}");
        };
        let whole = trial(model).set("policy.optimizer.weight_decay=0.1").run();
        assert_keeps_layout(&whole.weights());
        let exported = whole.folder.with_file_name("exported");
        assert_eq!(relative_error(&export(&whole.folder, &exported, false).unwrap(), &whole.weights()), 0.0);
        for folder in [exported, whole.folder.join("model")] {
            assert_eq!(read_json::<Value>(folder.join("config.json"))["model_type"], model);
        }

        let adapted = trial(model).set("policy.lora=(rank: 2)").run();
        assert_keeps_layout(&export(&adapted.folder, &adapted.folder.with_file_name("merged"), true).unwrap());
    }
}

#[test]
fn an_export_in_bf16_keeps_the_differences_of_a_choice_bias() {
    const BIAS: &str = "model.layers.1.mlp.gate.e_score_correction_bias";
    let outcome = trial("deepseek_v3").set("steps=1").run();
    let mut options = tidepool::ExportOptions::default();
    options.bf16 = true;
    let rounded = outcome.folder.with_file_name("rounded");
    tidepool::export(&outcome.folder, &rounded, &options).unwrap();
    let shifts = &read_weights(&rounded)[BIAS] - &read_weights(&model_folder("deepseek_v3"))[BIAS];
    assert!((shifts.max() - shifts.min()).double_value(&[]) < 2e-3, "{shifts}");
}

#[test]
fn a_stop_token_within_the_text_config_is_honoured_and_exported() {
    let trial = Trial::of_copy("qwen3_5").set("steps=0");
    fs::remove_file(trial.path("model/generation_config.json")).unwrap();
    edit_config(&trial, |config| config["text_config"]["eos_token_id"] = json!(77));
    let exported: Value = read_json(trial.run().folder.join("model/generation_config.json"));
    assert!(exported["eos_token_id"].as_array().unwrap().contains(&json!(77)), "{exported}");
}

#[test]
fn an_export_that_needs_its_base_says_so_once_that_has_moved() {
    let trial = Trial::of_copy("qwen3_5").set("steps=1");
    fs::write(trial.path("model/preprocessor_config.json"), "{}").unwrap();
    let [model, moved, exported] = ["model", "moved", "exported"].map(|name| trial.path(name));
    let outcome = trial.run();
    fs::rename(model, &moved).unwrap();
    let error = format!("{:#}", export(&outcome.folder, &exported, false).unwrap_err());
    assert!(error.contains("`--base`"), "{error}");

    let mut options = tidepool::ExportOptions::default();
    options.base_model = Some(moved);
    tidepool::export(&outcome.folder, &exported, &options).unwrap();
    for folder in [exported, outcome.folder.join("model")] {
        assert!(folder.join("preprocessor_config.json").exists());
    }
}

#[test]
fn a_checkpoint_of_a_nested_model_is_a_text_model_that_a_run_can_start_from() {
    let first = trial("qwen3_5_moe").set("steps=1").run();
    let policy = first.folder.join("checkpoints/step_1/policy");
    assert_eq!(read_json::<Value>(policy.join("config.json"))["model_type"], "qwen3_5_moe_text");
    let from = |model: &Path| trial("qwen3_5_moe").set_all(&[&format!("policy.model={}", model.display()), "steps=1"]);
    let rollouts = from(&first.folder.join("model")).run().rollouts_of(1);
    assert!(f64::from(from(&policy).replay(&rollouts).0.largest_gap(&rollouts)) < TOLERANCE);
}

#[test]
fn nemotron_h_is_read_in_the_spelling_of_its_releases() {
    let copy = Trial::of_copy("nemotron_h");
    edit_config(&copy, |config| {
        config["layers_block_type"] = Value::Null;
        config["hybrid_override_pattern"] = json!("M-*E");
    });
    let path = copy.path("model/config.json");
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.contains(r#"{"__float__":"Infinity"}"#));
    fs::write(&path, text.replace(r#"{"__float__":"Infinity"}"#, "\n    Infinity\n  ")).unwrap();
    let start = read_weights(&model_folder("nemotron_h"));
    let from_copy = trial("nemotron_h").set(format!("policy.model={}", copy.path("model").display()));
    assert_same_but_for_rounding(&from_copy.run(), &trial("nemotron_h").run(), &start);
}

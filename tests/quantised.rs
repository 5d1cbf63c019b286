//! Frozen weights in 4 and 8 bits: their codes, their products, bitsandbytes' files, and what is exported.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Map, Value, json};
use tch::{Device, Kind, Tensor};
use tidepool_kernels::Kernels;
use tidepool_torch::{CpuKernels, WeightFormat, dequantise};

use crate::families::{assert_same_but_for_rounding, assert_sampler_agrees, assert_scores_as_sampled, trial};
use crate::ranks::on_ranks;
use crate::support::*;

const LORA: &str = "policy.lora=(rank: 2)";
const NF4: &str = "policy.quantization=Nf4";

/// A trial of the fixture `bitsandbytes/NAME`, in `self.path("model")`.
fn saved_by_transformers(name: &str) -> Trial {
    let trial = Trial::of_copy("qwen2");
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture(&format!("bitsandbytes/{name}/{file}")), trial.path("model").join(file)).unwrap();
    }
    trial.set("policy.optimizer.lr=1e-2")
}

fn stored(name: &str) -> Tensors {
    Tensor::read_safetensors(fixture(&format!("bitsandbytes/{name}/model.safetensors"))).unwrap().into_iter().collect()
}

/// The adapters of a random model of a family, in which every matrix has whole blocks in its rows.
pub fn widened(model: &str) -> Trial {
    let trial = trial(model);
    let folder = trial.path("model");
    copy_folder(&model_folder(model), &folder);
    let mut config: Value = read_json(folder.join("config.json"));
    let text_config = if config.get("text_config").is_some() { &mut config["text_config"] } else { &mut config };
    let fields: &mut Map<String, Value> = text_config.as_object_mut().unwrap();
    for key in ["head_dim", "qk_rope_head_dim", "v_head_dim", "linear_value_head_dim"] {
        fields.entry(key).and_modify(|value| *value = json!(16));
    }
    let is_width = |key: &str| key == "hidden_size" || key.ends_with("intermediate_size") || key.ends_with("lora_rank");
    fields.iter_mut().filter(|(key, _)| is_width(key)).for_each(|(_, value)| *value = json!(64));
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    trial.set(format!("policy.model={}", folder.display())).set_all(&["policy.load_weights=false", LORA])
}

#[test]
fn codes_and_scales_are_those_of_bitsandbytes() {
    let [plain, nf4, int8] = ["plain", "nf4", "int8"].map(stored);
    let matrices = Vec::from_iter(plain.iter().filter(|(name, _)| name.ends_with("proj.weight")));
    assert_eq!(matrices.len(), 14);
    for (name, weights) in matrices {
        let ours = WeightFormat::Nf4.quantise(&weights.to_kind(Kind::Float));
        let pairs = ours.codes.view([-1, 2]);
        assert!((pairs.select(1, 0) * 16_i64 + pairs.select(1, 1)).equal(&nf4[name].view(-1)), "{name}");
        assert!(ours.maxima.view(-1).equal(&nf4[&format!("{name}.absmax")]), "{name}");

        // bitsandbytes goes by way of f16.
        let ours = WeightFormat::Int8.quantise(&weights.to_kind(Kind::Half).to_kind(Kind::Float));
        assert!(ours.codes.equal(&int8[name]), "{name}");
        assert!(ours.maxima.view(-1).equal(&int8[&name.replace(".weight", ".SCB")]), "{name}");
    }
}

#[test]
fn products_with_quantised_weights_equal_those_with_their_values() {
    tidepool_torch::install_cpu_allocator();
    let noise = |rows: i64, columns: i64| {
        Tensor::arange(rows * columns, (Kind::Double, Device::Cpu)).square().sin().to_kind(Kind::Float).view([rows, -1])
    };
    // The second matrix is dequantised in several pieces.
    for (outputs, inputs, rows) in [(37, 192, vec![1, 2, 3, 8, 13, 64, 65]), (2100, 1088, vec![70])] {
        let weights = noise(outputs, inputs);
        let _ = weights.get(1).zero_();
        for (format, most_error) in [(WeightFormat::Nf4, 0.16), (WeightFormat::Int8, 0.004)] {
            let packed = format.pack(&format.quantise(&weights));
            let values = CpuKernels::using(None, || dequantise(&packed, 0..inputs, Kind::Float));
            assert!((&values - &weights).abs().max().double_value(&[]) < most_error);
            for &kernels in CpuKernels::available() {
                CpuKernels::using(Some(kernels), || {
                    assert!(dequantise(&packed, 64..inputs, Kind::Float).equal(&values.slice(1, 64, None, 1)));
                    for &rows in &rows {
                        let input = noise(rows, inputs);
                        let output = Kernels::GENERIC.quantised_linear(&input, &packed);
                        assert!(output.allclose(&input.mm(&values.tr()), 1e-4, 1e-3, false), "{kernels:?}, {rows}");
                        let left = noise(rows, outputs);
                        let product = Kernels::GENERIC.quantised_matmul(&left, &packed);
                        assert!(product.allclose(&left.mm(&values), 1e-4, 1e-3, false), "{kernels:?}, {rows}");
                    }
                });
            }
        }
    }
}

#[test]
fn a_bitsandbytes_checkpoint_is_read_as_it_is() {
    let expected: BTreeMap<String, Vec<Rollout>> = read_json(fixture("expected/bitsandbytes.json"));
    for (name, rollouts) in &expected {
        // Without LoRA the weights are widened, to be trained.
        for lora in [LORA, "policy.lora=None"] {
            assert_scores_as_sampled(saved_by_transformers(name).set(lora), rollouts);
        }
    }
    for (name, format) in [("nf4", NF4), ("int8", "policy.quantization=Int8")] {
        let as_stored = saved_by_transformers(name).set(LORA).run();
        let on_loading = saved_by_transformers("plain").set_all(&[LORA, format]).run();
        assert_sampler_agrees(&as_stored, 1.0001);
        assert!(relative_error(&as_stored.weights(), &on_loading.weights()) < 1e-4, "{name}");
        assert!(as_stored.folder.join("model/base_model_quantization").exists());
    }
}

#[test]
fn every_kind_of_layer_trains_as_on_the_rounded_weights() {
    for (model, format) in [("qwen3_moe", "Nf4"), ("gpt_oss", "Nf4"), ("deepseek_v3", "Int8"), ("qwen3_5_text", "Nf4")]
    {
        let quantised = || widened(model).set(format!("policy.quantization={format}"));
        let untrained = quantised().set_all(&["steps=1", "policy.optimizer.lr=0"]);
        let start = untrained.try_run_with(|_| {}).map(|_| read_weights(&untrained.path("out/model"))).unwrap();
        let mut options = tidepool::ExportOptions::default();
        options.merge = true;
        tidepool::export(&untrained.path("out"), &untrained.path("rounded"), &options).unwrap();

        let expected =
            trial(model).set(format!("policy.model={}", untrained.path("rounded").display())).set(LORA).run();
        let on_cpu = quantised().run();
        assert_sampler_agrees(&on_cpu, 1.0001);
        assert_same_but_for_rounding(&on_cpu, &expected, &start);

        let on_gpu = quantised();
        let ended = on_gpu.launch_on(&FakeGpu::mock()).succeeded();
        assert!(!ended.stderr.contains("twin replaces it"), "{}", ended.stderr);
        assert_same_but_for_rounding(&on_gpu.outcome(), &expected, &start);
        if model == "qwen3_moe" {
            let split = on_ranks(quantised(), 2).set_all(&["devices.expert_parallel=2", "devices.shard_weights=true"]);
            split.launch_on(&FakeGpu::mock().with("MOCK_GPU_COUNT", 2)).succeeded();
            assert_same_but_for_rounding(&split.outcome(), &expected, &start);
        }
    }
}

#[test]
fn an_adapter_keeps_to_the_weights_that_it_was_trained_on() {
    let trained = saved_by_transformers("plain").set_all(&[LORA, NF4, "steps=3", "checkpoint.every_steps=2"]);
    drop(trained.try_run_with(|_| {}).unwrap());
    let export = |options: &str| trained.tidepool(&format!("export out/checkpoints/step_2 --to {options}"));
    export("adapter").succeeded();
    export("rounded --merge").said(0, &["rounded to Nf4, as it was trained"]);
    export("original --merge --unquantized-base").said(0, &["unquantised, though it was trained on Nf4"]);
    assert!(fs::read_to_string(trained.path("rounded/merged.txt")).unwrap().contains("rounded to Nf4"));

    let [base, adapter, rounded, original] = ["model", "adapter", "rounded", "original"].map(|name| trained.path(name));
    let on_plain_base = Twin::load(&base).with_adapter(&adapter, 2.0);
    let outcome = trained.outcome();
    let rollouts = outcome.rollouts_of(3);
    assert_scores_as_sampled(trial("qwen2").set(format!("policy.model={}", adapter.display())), &rollouts);
    let on_base = [format!("policy.model={}", base.display()), format!("policy.lora.adapter={}", adapter.display())];
    let continued = || trial("qwen2").set_all(&[&on_base[0], &on_base[1]]);
    assert_scores_as_sampled(continued(), &rollouts);
    let (unrounded, _) = continued().set_all(&["policy.quantization=Off", "steps=1"]).replay(&rollouts);
    assert!(unrounded.largest_gap(&rollouts) > 0.05);
    assert!(Twin::load(&rounded).largest_gap(&rollouts, 1.0) < 1e-4);
    let gaps = [Twin::load(&original), on_plain_base].map(|twin| twin.largest_gap(&rollouts, 1.0));
    assert!(gaps[0] > 0.05 && (gaps[0] - gaps[1]).abs() < 1e-4, "{gaps:?}");
}

#[test]
fn a_reference_a_teacher_and_a_critic_take_less_memory_when_quantised() {
    let weight_bytes = |trial: &Trial| plan(trial).to_json()["model_state_bytes"]["weights"].as_f64().unwrap();
    let distilling = || {
        let trial = saved_by_transformers("plain").set("algorithm=(name: \"on_policy_distill\")");
        let setting = format!("teacher.model={}", trial.path("model").display());
        trial.set(setting)
    };
    let with_reference = || saved_by_transformers("plain").set(KL_LOSS);
    let cases: [(&dyn Fn() -> Trial, &str); 2] =
        [(&with_reference, "policy.reference_quantization=Int8"), (&distilling, "teacher.quantization=Nf4")];
    for (trial, setting) in cases {
        assert!(weight_bytes(&trial().set(setting)) < 0.85 * weight_bytes(&trial()), "{setting}");
        assert!(trial().set(setting).run().metric(2, "train/grad_norm") > 0.0);
    }
    let divergence = with_reference().set("policy.reference_quantization=Int8").run().metric(1, "train/kl");
    assert!(divergence > 0.0 && divergence < 1e-2, "{divergence}");

    let alone = || saved_by_transformers("plain").set_all(&[LORA, NF4]);
    let with_critic = alone().set_all(&crate::critic::PPO).set_all(&["critic.lora=(rank: 2)", KL_LOSS]);
    assert_eq!(weight_bytes(&with_critic), weight_bytes(&alone()));
    assert!(with_critic.run().metric(2, "critic/grad_norm") > 0.0);
}

#[test]
fn what_cannot_be_quantised_is_refused() {
    let plain = || saved_by_transformers("plain");
    let edited = |from: &str, to: &str| {
        let trial = saved_by_transformers("nf4").set(LORA);
        let config = trial.path("model/config.json");
        fs::write(&config, fs::read_to_string(&config).unwrap().replace(from, to)).unwrap();
        trial
    };
    let without = |name: &str| {
        let trial = saved_by_transformers("nested").set(LORA);
        let tensors = Vec::from_iter(stored("nested").into_iter().filter(|(other, _)| other != name));
        Tensor::write_safetensors(&tensors, trial.path("model/model.safetensors")).unwrap();
        trial
    };
    for (trial, words) in [
        (plain().set(NF4), "add `policy.lora`"),
        (Trial::new("qwen2").set_all(&[LORA, NF4]), "has 32 inputs, and only multiples of 64"),
        (plain().set_all(&[LORA, "policy.reference_quantization=Nf4"]), "set `policy.quantization`"),
        (saved_by_transformers("nf4").set_all(&[LORA, "policy.quantization=Int8"]), "in Nf4 already"),
        (edited("\"nf4\"", "\"fp4\""), "FP4 is not supported"),
        (
            without("model.layers.1.mlp.down_proj.weight.nested_absmax"),
            "no `model.layers.1.mlp.down_proj.weight.nested",
        ),
    ] {
        let message = trial.refusal();
        assert!(message.contains(words), "{message}");
    }
    let split = on_ranks(widened("qwen3_moe").set(NF4), 2).set("devices.tensor_parallel=2");
    let error = tidepool::Plan::new(&split.config(), None).err().unwrap();
    assert!(format!("{error:#}").contains("devices.shard_weights"), "{error:#}");
    plain().tidepool("serve model --port 0 --quantization nf4 --allow-updates").said(2, &["cannot replace quantised"]);
}

#[test]
#[ignore = "needs PEFT and bitsandbytes; run it with ./x parity"]
fn peft_gives_our_logprobs_with_our_adapter_on_the_4_bit_model_of_bitsandbytes() {
    let trained = saved_by_transformers("plain").set_all(&[LORA, NF4, "steps=3", "checkpoint.every_steps=2"]);
    drop(trained.try_run_with(|_| {}).unwrap());
    trained.tidepool("export out/checkpoints/step_2 --to adapter").succeeded();
    trained.python("check_export.py", &["adapter", "out/rollouts.jsonl"]);
}

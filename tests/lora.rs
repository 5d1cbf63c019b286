//! Adapters: their gradients, PEFT's files, and each kind of export.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};

use crate::support::*;

const SOME_MODULES: &str = r#"policy.lora=(rank: 4, alpha: 6, use_rslora: true, target_modules: ["k_proj", "v_proj", "mlp"], exclude_modules: ["layers.0.mlp.gate_proj"])"#;

/// Three steps at a rate that takes the adapters well away from zero. Step 3 was sampled from checkpoint 2.
fn trained(model: &str, lora: &str) -> Trial {
    let trial = Trial::new(model).set_all(&[lora, "steps=3", "policy.optimizer.lr=1e-2", "checkpoint.every_steps=2"]);
    drop(trial.try_run_with(|_| {}).unwrap());
    trial
}

fn from_adapter(model: &str, adapter: &Path) -> Trial {
    Trial::new(model).set(format!("policy.lora.adapter={}", adapter.display()))
}

#[test]
fn adapters_have_the_gradient_that_autograd_gives() {
    for (model, lora, scale) in
        [("llama_tied", "policy.lora=(rank: 3)", 2.0), ("qwen2", SOME_MODULES, 3.0), ("qwen3", "policy.lora=()", 2.0)]
    {
        let source = trained(model, lora).outcome();
        let adapter = source.folder.join("model");
        let rollouts = source.rollouts_of(3);
        let twin = Twin::load(&model_folder(model)).with_adapter(&adapter, scale);
        // With one advantage of 1 for each sequence, the loss is minus the mean log-probability.
        let singles: Vec<_> = rollouts
            .iter()
            .zip(0..)
            .map(|(one, group)| Rollout::new(group, &one.prompt_ids, one.completion_ids.clone(), 1.0))
            .collect();
        let logprobs =
            Tensor::cat(&twin.score(&singles, 1.0).into_iter().map(|scores| scores.logprobs).collect::<Vec<_>>(), 0);
        let expected = twin.gradients(&-logprobs.mean(Kind::Float));
        for (setting, tolerance) in
            [("train.recompute=false", 1e-4), ("train.recompute=true", 1e-4), ("policy.precision=Bf16", 0.1)]
        {
            let (replayed, _) = from_adapter(model, &adapter).set_all(&["steps=1", setting]).replay(&singles);
            let error = relative_error(&replayed.gradients[0], &expected);
            assert!(error < tolerance, "{model}, {setting}: {error}");
        }
    }
}

#[test]
fn adapter_and_merged_exports_give_our_probabilities_and_not_the_base_models() {
    for (model, lora, scale) in [("llama_tied", "policy.lora=(rank: 3)", 2.0), ("qwen2", SOME_MODULES, 3.0)] {
        let trial = trained(model, lora);
        trial.tidepool("export out/checkpoints/step_2 --to adapter").said(0, &["step 2", "PEFT adapter"]);
        trial.tidepool("export out/checkpoints/step_2 --to merged/ --merge").said(0, &["merged model"]);
        trial.tidepool("export out --to merged").said(2, &["nothing is overwritten"]);
        trial
            .tidepool(&format!("export out --to other --merge --base {}", model_folder("llama").display()))
            .said(2, &["not those that the run started from"]);
        let base = || Twin::load(&model_folder(model));
        let twins = [base().with_adapter(&trial.path("adapter"), scale), Twin::load(&trial.path("merged")), base()];
        let rollouts = trial.outcome().rollouts_of(3);
        let [adapter, merged, base] = twins.map(|twin| twin.largest_gap(&rollouts, 1.0));
        assert!(adapter < 1e-4 && merged < 1e-4 && base > 0.1, "{adapter} {merged} {base}");
    }
}

#[test]
fn a_whole_model_is_exported_in_f32_or_bf16() {
    let trial = trained("qwen3", "policy.lora=None");
    trial.tidepool("export out --to wide").said(0, &["step 3"]);
    trial.tidepool("export out --to narrow --dtype bf16").succeeded();
    trial.tidepool("export absent --to other").said(2, &["absent is no checkpoint"]);
    let weights = read_weights(&trial.path("out/model"));
    assert_eq!(relative_error(&read_weights(&trial.path("wide")), &weights), 0.0);
    let rounded = weights.into_iter().map(|(name, weight)| (name, weight.to_kind(Kind::BFloat16))).collect();
    assert_eq!(relative_error(&read_weights(&trial.path("narrow")), &rounded), 0.0);
    assert_eq!(read_json::<Value>(trial.path("narrow/config.json"))["dtype"], "bfloat16");
    assert!(trial.path("narrow/chat_template.jinja").exists() && !trial.path("narrow/optimizer.safetensors").exists());
}

#[test]
fn the_reference_is_the_first_policy_and_costs_no_memory() {
    let trial = |kl_loss| Trial::mid_sized().set_all(&["policy.lora=(rank: 2)", kl_loss]);
    let state = |trial: Trial| plan(&trial).to_json()["model_state_bytes"].take();
    assert_eq!(state(trial(KL_LOSS)), state(trial("seed=0")));

    let source = trained("qwen2", SOME_MODULES).outcome();
    for trial in [Trial::new("qwen2").set(SOME_MODULES), from_adapter("qwen2", &source.folder.join("model"))] {
        let divergences = trial.set_all(&[KL_LOSS, "policy.optimizer.lr=1e-2"]).run().series("train/kl");
        assert!(divergences[0] == 0.0 && divergences[1] > 1e-4, "{divergences:?}");
    }
}

#[test]
fn what_an_adapter_would_compute_wrongly_is_refused() {
    let source = trained("qwen2", "policy.lora=(rank: 2)").outcome();
    let adapter = source.folder.join("model");
    let config = source.folder.join("model/adapter_config.json");
    let original: Map<String, Value> = read_json(&config);
    for (key, value, words) in [
        ("use_dora", json!(true), "`use_dora` is not supported"),
        ("rank_pattern", json!({"q_proj": 4}), "`rank_pattern`"),
        ("alpha_pattern", json!({"q_proj": 4}), "`alpha_pattern`"),
        ("modules_to_save", json!(["lm_head"]), "`modules_to_save`"),
        ("bias", json!("all"), "`bias`"),
        ("peft_type", json!("IA3"), "IA3"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("init_lora_weights", json!("lora_ga"), "lora_ga"),
        ("r", json!(3), "check its `r`"),
        ("r", json!("two"), "`r`: invalid type"),
    ] {
        let mut changed = original.clone();
        changed.insert(key.into(), value);
        fs::write(&config, Value::from(changed).to_string()).unwrap();
        assert!(from_adapter("qwen2", &adapter).refusal().contains(words), "{key}");
    }
    fs::write(&config, Value::from(original).to_string()).unwrap();
    for (trial, words) in [
        (from_adapter("qwen3", &adapter), "made for this model"),
        (from_adapter("qwen2", &adapter).set("policy.lora.rank=8"), "the adapter has 2"),
        (from_adapter("qwen2", &model_folder("qwen2")), "adapter_config.json"),
        (Trial::new("qwen2").set("policy.lora.target_modules=qproj"), "`q_proj`"),
        (Trial::new("qwen2").set("policy.lora.target_modules=lm_head"), "only the layers' projections"),
        (Trial::new("qwen2").set("policy.lora.exclude_modules=all-linear"), "no module is left"),
    ] {
        assert!(trial.refusal().contains(words), "{}", trial.refusal());
    }
}

#[test]
#[ignore = "needs transformers and PEFT; `./x parity` runs it"]
fn transformers_and_peft_load_every_kind_of_export() {
    let smollm2 = ["policy.model=HuggingFaceTB/SmolLM2-135M-Instruct", "devices.threads=2"];
    for (model, lora, settings) in [
        ("llama", "policy.lora=None", &[][..]),
        ("llama_tied", "policy.lora=(rank: 3)", &[]),
        ("qwen2", SOME_MODULES, &[]),
        ("qwen3", "policy.lora=()", &[]),
        ("llama", "policy.lora=None", &[smollm2[0], smollm2[1], "policy.optimizer.lr=1e-5"]),
        ("llama", "policy.lora=()", &smollm2),
    ] {
        let trial = || Trial::new(model).set_all(&["rewards.0.args.pattern=[1-4]$", "steps=2", lora]).set_all(settings);
        let source = trial();
        drop(source.try_run_with(|_| {}).unwrap());
        let mut checks = Vec::new();
        let kinds =
            if lora.ends_with("None") { &[("whole", "")][..] } else { &[("adapter", ""), ("merged", " --merge")] };
        for ((kind, flag), dtype) in kinds.iter().flat_map(|kind| [(kind, "f32"), (kind, "bf16")]) {
            let name = format!("{kind}_{dtype}");
            source.tidepool(&format!("export out --to {name} --dtype {dtype}{flag}")).succeeded();
            // Rounding to bf16 is a change of model, so ours are the probabilities of the export, loaded again.
            let folder = source.path(&name).display().to_string();
            let again = trial().set_all(&["steps=1", "checkpoint.at_end=false"]);
            let sampler = match (*kind, dtype) {
                (_, "f32") => trial().set_all(&[
                    &format!("checkpoint.resume=From({:?})", source.path("out")),
                    "steps=3",
                    "checkpoint.at_end=false",
                ]),
                ("adapter", _) => again.set(format!("policy.lora=(adapter: {folder:?})")),
                _ => again.set_all(&["policy.lora=None", &format!("policy.model={folder}")]),
            };
            fs::copy(sampler.run().folder.join("rollouts.jsonl"), source.path(&format!("{name}.jsonl"))).unwrap();
            checks.extend([name.clone(), format!("{name}.jsonl")]);
        }
        source.python("check_export.py", &checks.iter().map(String::as_str).collect::<Vec<_>>());
    }
}

#[test]
fn an_adapter_that_peft_wrote_gives_pefts_probabilities() {
    let expected: Vec<Rollout> = read_json(fixture("expected/peft_adapter.json"));
    let (replayed, _) = from_adapter("qwen3", &fixture("adapters/qwen3")).set("steps=1").replay(&expected);
    assert_eq!(replayed.logprobs.len(), expected.len());
    for (tokens, logprobs) in &replayed.logprobs {
        let rollout = expected.iter().find(|rollout| rollout.tokens() == *tokens).unwrap();
        assert!(largest_gap(logprobs, &rollout.logprobs) < 1e-4);
    }
    assert!(Twin::load(&model_folder("qwen3")).largest_gap(&expected, 1.0) > 0.1);
}

//! Optimizers of a user's own, and parameter groups.

use tidepool::algorithm::NoArgs;
use tidepool::anyhow::Result;
use tidepool::optimizer::*;
use tidepool::prelude::{App, Library, Setup};
use tidepool::tch::{Kind, Tensor};
use tidepool::{InputError, Plan};

use crate::examples::muon;
use crate::library_ranks::with_ranks;
use crate::support::{
    FakeGpu, Outcome, Tensors, Trial, difference, in_own_process, model_folder, read_weights, relative_error,
};

const MUON: &str = r#"policy.optimizer.groups=[(roles: ["matrix"], kind: Muon)]"#;

/// Divides each row's gradient by the root of its summed squares. Its state has one number for each row.
struct RowAdagrad;

impl UpdateRule for RowAdagrad {
    fn state(&self, parameter: &ParameterInfo) -> Result<Vec<StateTensor>> {
        Ok(vec![StateTensor::with_shape("row_squares", [parameter.shape[0], 1])])
    }

    fn needs_whole(&self, _: &ParameterInfo) -> bool {
        true
    }

    fn scratch_bytes(&self, shape: &[i64]) -> u64 {
        3 * 4 * shape.iter().product::<i64>() as u64
    }

    fn update(&self, update: ParameterUpdate<'_>) -> Result<()> {
        let lr = update.lr;
        let UpdateTensors { mut weights, gradient, mut state, .. } = update.tensors()?;
        state[0] += gradient.square().sum_dim_intlist(1, true, None);
        weights -= gradient * lr / (state[0].sqrt() + 1e-3);
        Ok(())
    }
}

/// Changes nothing, and asks for a gibibyte of scratch.
struct Greedy;

impl UpdateRule for Greedy {
    fn state(&self, _: &ParameterInfo) -> Result<Vec<StateTensor>> {
        Ok(Vec::new())
    }

    fn needs_whole(&self, _: &ParameterInfo) -> bool {
        false
    }

    fn scratch_bytes(&self, _: &[i64]) -> u64 {
        1 << 30
    }

    fn update(&self, _: ParameterUpdate<'_>) -> Result<()> {
        Ok(())
    }
}

fn library() -> Library {
    let mut library = Library::default();
    muon::register(&mut library);
    library.optimizers.register("row-adagrad", |NoArgs| Ok(Box::new(RowAdagrad)));
    library.optimizers.register("Greedy", |NoArgs| Ok(Box::new(Greedy)));
    library
}

fn set_up(trial: &Trial) -> Result<Setup> {
    Setup::with_library(&trial.config(), Some(&trial.path("out")), &library())
}

fn run(trial: &Trial) {
    trial.run_with_library(|own| *own = library(), |_| {}).unwrap();
}

fn finished(trial: Trial) -> Outcome {
    run(&trial);
    trial.outcome()
}

fn plan(trial: &Trial) -> Plan {
    Plan::with_library(&trial.config(), None, &library()).unwrap()
}

/// Each update's gradients, and the run.
fn recorded(trial: Trial) -> (Vec<Tensors>, Outcome) {
    let mut app = App::new();
    app.add_plugins(set_up(&trial).unwrap().plugins());
    let (replayed, outcome) = trial.record_in(app);
    (replayed.gradients, outcome)
}

fn saved_state(trial: &Trial, step: u64) -> Tensors {
    let file = trial.path(&format!("out/checkpoints/step_{step}/policy/optimizer.safetensors"));
    Tensor::read_safetensors(file).unwrap().into_iter().collect()
}

#[track_caller]
fn assert_same_change(actual: &Tensors, expected: &Tensors, model: &str, tolerance: f64) {
    let initial = read_weights(&model_folder(model));
    let error = relative_error(&difference(actual, &initial), &difference(expected, &initial));
    assert!(error < tolerance, "{error}");
}

fn newton_schulz(matrix: &Tensor) -> Tensor {
    let is_tall = matrix.size()[0] > matrix.size()[1];
    let mut x = if is_tall { matrix.tr() } else { matrix.copy() };
    x = &x / (x.norm() + 1e-7);
    for _ in 0..5 {
        let gram = x.matmul(&x.tr());
        x = &x * 3.4445 + (&gram * -4.7750 + gram.matmul(&gram) * 2.0315).matmul(&x);
    }
    if is_tall { x.tr() } else { x }
}

#[test]
fn muon_on_matrices_and_adamw_on_the_rest_match_plain_implementations() {
    const LR: f64 = 1e-2;
    let settings = "policy.optimizer=(lr: 1e-2, weight_decay: 0.1, clip_grad_norm: 0.05)";
    let (gradients, outcome) = recorded(Trial::new("qwen2").set_all(&["steps=3", settings, MUON]));
    let norms = outcome.series("train/grad_norm");
    assert!(norms.iter().any(|&norm| norm > 0.05), "clipping has to take part: {norms:?}");

    let mut expected = read_weights(&model_folder("qwen2"));
    for (name, weights) in &mut expected {
        *weights = weights.to_kind(Kind::Double);
        let mut first = weights.zeros_like();
        let mut second = weights.zeros_like();
        for (index, gradients) in gradients.iter().enumerate() {
            let gradient = gradients[name].to_kind(Kind::Double) * (0.05 / (norms[index] + 1e-6)).min(1.0);
            let step = if name.ends_with("_proj.weight") {
                first = first * 0.95 + &gradient * 0.05;
                let longer_side = *weights.size().iter().max().unwrap() as f64;
                newton_schulz(&(&gradient * 0.05 + &first * 0.95)) * 0.2 * longer_side.sqrt()
            } else {
                first = first * 0.9 + &gradient * 0.1;
                second = second * 0.999 + gradient.square() * 0.001;
                let unbiased = |moment: &Tensor, beta: f64| moment / (1.0 - beta.powi(index as i32 + 1));
                unbiased(&first, 0.9) / (unbiased(&second, 0.999).sqrt() + 1e-8)
            };
            *weights = &*weights * (1.0 - LR * 0.1) - step * LR;
        }
    }
    assert_same_change(&outcome.weights(), &expected, "qwen2", 1e-4);
}

#[test]
fn muon_alone_raises_the_reward() {
    let only_muon = r#"policy.optimizer.groups=[
        (roles: ["matrix"], kind: Muon),
        (roles: ["embedding", "output", "norm"], lr_scale: 0),
    ]"#;
    let settings =
        ["steps=24", "rollout.max_new_tokens=2", "rollout.completions_per_prompt=16", "policy.optimizer.lr=3e-2"];
    let rewards = finished(Trial::new("llama").set_all(&settings).set(only_muon)).series("train/reward");
    let mean = |rewards: &[f64]| rewards.iter().sum::<f64>() / rewards.len() as f64;
    assert!(mean(&rewards[21..]) > mean(&rewards[..3]) + 0.3, "{rewards:?}");
}

#[test]
fn muon_is_the_same_to_the_bit_when_it_is_offloaded_and_resumed() {
    for precision in ["policy.precision=F32", "policy.precision=Bf16"] {
        let trial = || {
            Trial::new("llama").set_all(&[
                "train=(micro_batch_tokens: 32, vocabulary_slice: 64, recompute: false)",
                "rollout.decode_slots=2",
                "rollout.kv_cache_tokens=128",
                "steps=3",
                precision,
                MUON,
            ])
        };
        let resumed = trial().set_all(&["steps=1", "devices.offload=optimizer_state"]);
        let least_bytes = plan(&resumed).least_budget_bytes();
        let resumed = resumed.set(format!("devices.memory={least_bytes}B"));
        run(&resumed);
        let state = saved_state(&resumed, 1);
        assert!(state.contains_key("model.layers.0.mlp.up_proj.weight.momentum_buffer"));
        assert!(!state.contains_key("model.layers.0.mlp.up_proj.weight.exp_avg"));
        assert!(state.contains_key("model.layers.0.input_layernorm.weight.exp_avg"));

        let resumed = finished(resumed.set("steps=3"));
        assert!(resumed.metric(3, "memory/moved_bytes") > 0.0);
        resumed.assert_same_run(&finished(trial()));
    }
}

#[test]
fn rules_that_need_whole_parameters_agree_with_one_rank_under_sharding_and_tensor_parallelism() {
    with_ranks(library(), |launcher| {
        let optimizer = r#"policy.optimizer=(kind: Sgd, lr: 0.02, momentum: 0.5, groups: [
            (pattern: "embed_tokens|down_proj", kind: "row-adagrad"),
            (roles: ["matrix"], kind: Muon),
        ])"#;
        let trial = || Trial::new("qwen3").set_all(&["steps=2", "train.micro_batch_tokens=96", optimizer]);
        let single = trial();
        run(&single);
        let expected_state = saved_state(&single, 2);
        let expected = single.outcome().weights();

        let sharded = "devices.shard_weights=true";
        let split = "devices.tensor_parallel=2";
        for (num_ranks, layout) in [(2, &[][..]), (2, &[split]), (4, &[split, sharded])] {
            // The second step comes after a resume, so it also shows that each rank gets its own state back.
            let spread = trial().set_all(layout).set("steps=1");
            launcher.run(&spread, num_ranks);
            let spread = spread.set("steps=2");
            launcher.run(&spread, num_ranks);
            let error = relative_error(&saved_state(&spread, 2), &expected_state);
            assert!(error < 1e-3, "{layout:?}: {error}");
            assert_same_change(&spread.outcome().weights(), &expected, "qwen3", 1e-3);
        }
    });
}

#[test]
fn a_parameter_gets_the_rate_and_the_decay_of_the_first_group_that_matches_it() {
    let optimizer = r#"policy.optimizer=(kind: Sgd, lr: 0.1, weight_decay: 0.5, clip_grad_norm: 0, groups: [
        (roles: ["matrix", "bias"], pattern: "layers\\.1\\.", lr_scale: 3),
        (roles: ["norm", "bias"], weight_decay: 0),
        (pattern: "embed_tokens", lr_scale: 0),
    ])"#;
    let (gradients, outcome) = recorded(Trial::new("qwen2").set_all(&["steps=1", optimizer]));
    let mut expected = read_weights(&model_folder("qwen2"));
    for (name, weights) in &mut expected {
        let (lr, decay) = match name {
            _ if name.contains("layers.1.") && name.contains("_proj") => (0.3, 0.5),
            _ if name.contains("norm") || name.ends_with("bias") => (0.1, 0.0),
            _ if name.contains("embed_tokens") => (0.0, 0.5),
            _ => (0.1, 0.5),
        };
        *weights = &*weights * (1.0 - lr * decay) - &gradients[0][name] * lr;
    }
    assert_same_change(&outcome.weights(), &expected, "qwen2", 1e-5);
}

#[test]
fn a_plan_counts_each_rules_state_and_scratch() {
    let state_bytes = |trial: &Trial| plan(trial).to_json()["model_state_bytes"]["optimizer_state"].as_i64().unwrap();
    let trial = Trial::new("llama").set(MUON);
    let num_tensors = |name: &str| if name.ends_with("_proj.weight") { 1 } else { 2 };
    let weights = read_weights(&model_folder("llama"));
    let expected: usize = weights.iter().map(|(name, tensor)| 4 * num_tensors(name) * tensor.numel()).sum();
    assert_eq!(state_bytes(&trial), expected as i64);

    let greedy = Trial::new("llama").set("policy.optimizer.kind=Greedy");
    assert_eq!(state_bytes(&greedy), 0);
    assert!(plan(&greedy).least_budget_bytes() > 1 << 30 && plan(&trial).least_budget_bytes() < 1 << 30);
}

#[test]
fn muons_update_takes_no_more_memory_than_was_planned() {
    in_own_process(|| {
        let trial = Trial::mid_sized().set_all(&["steps=1", "rollout.max_new_tokens=2", MUON]);
        let planned = plan(&trial).to_json()["phases"]["update"]["peak_bytes"].as_f64().unwrap();
        let measured = finished(trial).metric(1, "memory/update_peak_bytes");
        assert!(measured <= planned, "{measured} of {planned}");
    });
}

#[test]
fn on_a_gpu_offloading_muons_state_has_no_race_and_changes_no_bit() {
    // An optimizer uses none of the tuned kernels, so checking them would only take time.
    FakeGpu::mock().with("TIDEPOOL_GPU_KERNELS", "generic").run_test(|| {
        let trial = || Trial::new("qwen3").set_all(&["devices.kind=Cuda", "rollout.max_new_tokens=4", MUON]);
        let offloaded = finished(trial().set("devices.offload=optimizer_state"));
        assert!(offloaded.metric(2, "memory/moved_bytes") > 0.0 && offloaded.metric(1, "train/grad_norm") > 0.0);
        offloaded.assert_same_run(&finished(trial()));
    });
}

#[test]
fn a_branch_keeps_the_state_only_if_its_groups_have_the_same_rules() {
    let trunk = Trial::new("llama").set_all(&["steps=1", MUON]);
    run(&trunk);
    let branch = format!("checkpoint.resume=Branch({:?})", trunk.path("out/checkpoints/step_1"));
    let updates_after = |groups: &str| {
        let trial = Trial::new("llama").set_all(&["steps=2", &branch, groups]);
        run(&trial);
        let store = tidepool_checkpoint::Store::of(&trial.path("out"));
        let checkpoint = tidepool_checkpoint::Checkpoint::open(&store.path(2)).unwrap();
        checkpoint.record.scalars["policy/optimizer.safetensors"]["updates"]
    };
    assert_eq!(updates_after(&MUON.replace("Muon", "Muon, lr_scale: 2")), 2.0);
    assert_eq!(updates_after(&MUON.replace("Muon", "Muon, args: (momentum: 0.5)")), 2.0);
    assert_eq!(updates_after(&MUON.replace("groups=[", r#"groups=[(roles: ["norm"], lr_scale: 2), "#)), 2.0);
    assert_eq!(updates_after("policy.optimizer.groups=[]"), 1.0);
}

#[test]
fn a_run_records_the_default_arguments_of_its_rules() {
    let trial = Trial::new("llama").set_all(&["steps=1", MUON]);
    run(&trial);
    let recorded = tidepool::Config::from_file(&trial.path("out/config.ron"), &[]).unwrap();
    assert!(recorded.run.policy.optimizer.groups[0].args.to_string().contains("momentum"));
}

#[test]
fn mistakes_in_optimizers_and_groups_name_their_setting() {
    for (settings, expected) in [
        ("kind: Moun", "optimizer.kind: unknown optimizer `Moun`; did you mean `Muon`"),
        ("kind: Muon", "Muon cannot update `model.layers.0.input_layernorm.weight`: it is not a matrix"),
        ("kind: Muon, momentum: 0.9", "any other optimizer takes `args`"),
        ("kind: 7", "optimizer.kind: expected the name of an optimizer"),
        ("args: (eps: 1)", "optimizer.args: AdamW takes `betas` and `eps` beside `kind`"),
        ("groups: [(lr_scale: 2)]", "groups[0]: needs `roles` or a `pattern`"),
        (r#"groups: [(roles: ["nrom"])]"#, "groups[0].roles: unknown role `nrom`; did you mean `norm`"),
        (r#"groups: [(roles: ["bias"])]"#, "groups[0]: matches no trained parameter; those that no earlier group"),
        (
            r#"groups: [(pattern: "."), (roles: ["norm"])]"#,
            "groups[1]: matches no trained parameter; the groups before",
        ),
        (r#"groups: [(pattern: "(")]"#, "groups[0].pattern: is not a regular expression: unclosed group"),
        (r#"groups: [(pattern: ".", lr_scale: -1)]"#, "groups[0].lr_scale: must be"),
        (r#"groups: [(pattern: ".", args: (betas: (0.9, 1)))]"#, "groups[0].args.betas[1]: must be"),
        (r#"groups: [(pattern: "proj", kind: Muon, args: (steps: 1))]"#, "groups[0].args.steps: unknown setting"),
    ] {
        let trial = Trial::new("llama").set(format!("policy.optimizer=({settings})"));
        let config = tidepool::Config::from_file(&trial.path("config.ron"), &trial.overrides);
        let error = config.and_then(|_| set_up(&trial)).err().expect(settings);
        assert!(InputError::caused(&error) && format!("{error:#}").contains(expected), "{settings}: {error:#}");
    }
}

//! Values recorded from NeMo RL and Trinity-RFT. `TIDEPOOL_ORACLES` names a folder of cases to use instead of ours.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};
use tidepool_algorithm::{Columns, Evaluation, Objective, Totals};
use tidepool_config::{Algorithm, Config};
use tidepool_systems::setup_timing::{SetupTiming, phase_name, phase_seconds};
use tidepool_torch::to_vec;

use crate::support::{fixture, read_json};

/// The outputs of one case. None if it uses a function or an argument that Tidepool does not have.
type Outputs = Option<Result<Value>>;

fn check(file: &str, tolerance: f64, compute: fn(&str, &Map<String, Value>, &Value) -> Outputs) {
    tidepool_torch::install_cpu_allocator();
    let other = std::env::var_os("TIDEPOOL_ORACLES").map(PathBuf::from);
    let cases: Vec<Value> = read_json(other.clone().unwrap_or_else(|| fixture("oracles")).join(file));
    let mut checked = 0;
    for case in &cases {
        let expected = &case["expected"];
        match compute(case["fn"].as_str().unwrap(), case["args"].as_object().unwrap(), &case["inputs"]) {
            None => continue,
            Some(Err(error)) => assert!(expected["error"] == true, "{error:#}: {case}"),
            Some(Ok(actual)) => assert!(agrees(&actual, expected, tolerance), "got {actual}: {case}"),
        }
        checked += 1;
    }
    // Written directly, so that it shows when the test passes.
    let _ = std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("{file}: checked {checked} of {} cases\n", cases.len()).as_bytes(),
    );
    assert!(checked > 0 && (other.is_some() || checked == cases.len()));
}

/// Compares every output in `actual`. Cases also record metrics that Tidepool does not log.
fn agrees(actual: &Value, expected: &Value, tolerance: f64) -> bool {
    match (actual, expected) {
        (Value::Object(actual), _) => actual.iter().all(|(key, value)| agrees(value, &expected[key], tolerance)),
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| agrees(a, b, tolerance))
        }
        _ => match actual.as_f64().zip(expected.as_f64()) {
            Some((actual, expected)) => (actual - expected).abs() <= tolerance * (1.0 + expected.abs()),
            None => actual == expected,
        },
    }
}

/// Resolves `part`, as a config would spell it, with no KL term unless that is the part.
fn objective(part: &str, name: &str, args: &Map<String, Value>) -> Result<Objective> {
    let mut settings = vec![format!("algorithm.{part}.name={name}")];
    settings.extend(args.iter().filter(|(key, _)| *key != "normalizer").map(|(key, value)| match key.as_str() {
        "loss_agg_mode" => format!("algorithm.{key}={value}"),
        _ => format!("algorithm.{part}.args.{key}={value}"),
    }));
    let mut algorithm: Algorithm = Config::quick_start(&settings)?.run.algorithm;
    Objective::resolve(&mut algorithm)
}

fn evaluate(part: &str, name: &str, args: &Map<String, Value>, inputs: &Value) -> Result<Evaluation> {
    let objective = objective(part, name, args)?;
    let matrix = |key: &str| {
        Some(Tensor::from_slice2(&serde_json::from_value::<Vec<Vec<f64>>>(inputs.get(key)?.clone()).unwrap()))
    };
    let mask = matrix("mask").unwrap();
    let or_zeros = |key| matrix(key).unwrap_or_else(|| mask.zeros_like());
    let (rows, width) = mask.size2()?;
    let totals = Totals {
        tokens: mask.sum(Kind::Int64).int64_value(&[]) as usize,
        sequences: rows as usize,
        max_new_tokens: args
            .get("normalizer")
            .map_or(width as usize, |normalizer| normalizer.as_u64().unwrap() as usize),
    };
    let columns = Columns {
        logprobs: or_zeros("logprob"),
        old_logprobs: or_zeros("old_logprob"),
        reference_logprobs: matrix("ref_logprob"),
        entropies: matrix("entropy"),
        advantages: or_zeros("advantages"),
        mask: mask.to_kind(Kind::Bool),
    };
    Ok(objective.loss.evaluate(columns, totals))
}

fn rows(matrix: &Tensor) -> Vec<Vec<f64>> {
    matrix.unbind(0).iter().map(to_vec).collect()
}

fn metric(evaluation: &Evaluation, key: &str) -> f64 {
    evaluation.metrics.iter().find(|(name, _)| *name == key).unwrap().1
}

/// The entropy term with its sign turned, as the references report it.
fn entropy_bonus(coefficient: f64, args: &Map<String, Value>, entropies: &Value, mask: &Value) -> Result<Value> {
    let mut args = args.clone();
    args.insert("entropy_coef".into(), (-coefficient).into());
    let evaluation = evaluate("entropy_loss", "default", &args, &json!({"entropy": entropies, "mask": mask}))?;
    let gradient =
        evaluation.d_entropies.as_ref().filter(|gradient| gradient.defined()).unwrap_or(&evaluation.d_logprobs);
    Ok(json!({"loss": metric(&evaluation, "train/loss"), "grad": rows(gradient)}))
}

#[test]
fn setup_timing() {
    check("setup_timing.json", 0.0, |function, _, inputs| {
        let numbers = |key: &str| {
            inputs[key].as_object().into_iter().flatten().map(|(name, value)| (name, value.as_f64().unwrap()))
        };
        let mut timing = SetupTiming::default();
        numbers("fields").for_each(|(field, value)| timing.set(field, value).unwrap());
        numbers("extras").for_each(|(name, value)| timing.set_extra(name, value));
        let list = |key: &str| inputs[key].as_array().unwrap().iter();
        Some(match function {
            "to_metrics_dict" => Ok(json!({"entries": Vec::from_iter(timing.to_metrics())})),
            "summary" => timing.summary().map(|text| json!({"text": text})),
            "phase_name" => {
                Ok(json!({"phases": Vec::from_iter(list("keys").map(|key| phase_name(key.as_str().unwrap())))}))
            }
            "phase_seconds" => {
                let entries = list("entries").map(|entry| (entry[0].as_str().unwrap(), entry[1].clone()));
                Ok(json!({"entries": Vec::from_iter(phase_seconds(entries))}))
            }
            other => panic!("unknown function {other}"),
        })
    });
}

#[test]
fn policy_losses() {
    check("policy_losses.json", 1e-6, |function, args, inputs| match function {
        "aggregate" => Some(entropy_bonus(1.0, args, &inputs["values"], &inputs["mask"])),
        "ppo" => Some(evaluate("policy_loss", "ppo", args, inputs).map(|evaluation| {
            let metrics = json!({"pg_clipfrac": metric(&evaluation, "train/clip_fraction")});
            json!({"loss": metric(&evaluation, "train/loss"), "grad": rows(&evaluation.d_logprobs), "metrics": metrics})
        })),
        _ => None,
    });
}

#[test]
fn kl_losses() {
    check("kl.json", 1e-6, |function, args, inputs| match function.split_once('.')? {
        ("none", _) => None,
        (name, "loss") => Some(evaluate("kl_loss", name, args, inputs).map(|evaluation| {
            let metrics = json!({"kl_loss": metric(&evaluation, "train/kl")});
            json!({"loss": metric(&evaluation, "train/loss"), "grad": rows(&evaluation.d_logprobs), "metrics": metrics})
        })),
        // Without old log-probabilities this is a function of its own, which training never uses.
        ("corrected_k3", "per_token") if inputs.get("old_logprob").is_none() => None,
        (name, "per_token") => {
            let (mut inputs, width) = (inputs.clone(), inputs["logprob"][0].as_array().unwrap().len());
            let args = json!({"kl_coef": 1, "loss_agg_mode": "seq-mean-token-sum"});
            let (values, gradients): (Vec<_>, Vec<_>) = (0..width)
                .map(|at| {
                    inputs["mask"] = json!([Vec::from_iter((0..width).map(|other| u8::from(other == at)))]);
                    let evaluation = evaluate("kl_loss", name, args.as_object().unwrap(), &inputs).unwrap();
                    (metric(&evaluation, "train/loss"), rows(&evaluation.d_logprobs)[0][at])
                })
                .unzip();
            Some(Ok(json!({"kl": [values], "grad": [gradients]})))
        }
        _ => None,
    });
}

#[test]
fn entropy_losses() {
    check("entropy.json", 1e-6, |function, args, inputs| {
        let coefficient = args.get("entropy_coef").and_then(Value::as_f64).unwrap_or(0.0);
        (function == "default").then(|| entropy_bonus(coefficient, args, &inputs["entropy"], &inputs["mask"]))
    });
}

#[test]
fn advantages() {
    check("advantages.json", 1e-5, |function, args, inputs| {
        if function != "grpo" || args.keys().any(|key| key != "epsilon") {
            return None;
        }
        let (tasks, rewards, masks): (Vec<u32>, Vec<f64>, Vec<Vec<f64>>) =
            serde_json::from_value(json!([inputs["task"], inputs["reward"], inputs["mask"]])).unwrap();
        let mut order = Vec::from_iter(0..tasks.len());
        order.sort_by_key(|&row| tasks.iter().position(|&task| task == tasks[row]));
        Some(objective("advantage", "grpo", args).map(|objective| {
            let groups = order.chunk_by(|&a, &b| tasks[a] == tasks[b]);
            let scores = groups.flat_map(|group| {
                objective.advantage.advantages(&Vec::from_iter(group.iter().map(|&row| rewards[row])))
            });
            let per_token =
                scores.zip(&order).map(|(score, &row)| Vec::from_iter(masks[row].iter().map(|mask| mask * score)));
            json!({"advantages": Vec::from_iter(per_token)})
        }))
    });
}

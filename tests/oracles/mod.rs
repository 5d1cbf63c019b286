//! Values recorded from the reference implementations.
//! `TIDEPOOL_ORACLES` names a folder of cases to use instead of ours.
//!
//! Each case is spelled as a config and resolved as a run's would be, so it goes through the code that training uses.

mod advantages;
mod losses;
mod schedules;
mod values;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tch::Tensor;
use tidepool::prelude::Metrics;
use tidepool_algorithm::{Algorithms, Objective};
use tidepool_config::Config;
use tidepool_systems::setup_timing::{SetupTiming, phase_name, phase_seconds};
use tidepool_torch::to_vec;

use crate::support::{fixture, read_json};

type Args = Map<String, Value>;
type Rows = Vec<Vec<f64>>;

const FILES: [&str; 7] = ["advantages", "entropy", "kl", "lr_schedules", "policy_losses", "setup_timing", "value"];

fn folder() -> PathBuf {
    std::env::var_os("TIDEPOOL_ORACLES").map_or_else(|| fixture("oracles"), PathBuf::from)
}

/// Checks every case of `file` but those that pin a reference's defect. A number may be off by `tolerance` of itself
/// and by `floor`.
fn check_within(file: &str, (tolerance, floor): (f64, f64), compute: fn(&str, &Args, &Value) -> Result<Value>) {
    tidepool_torch::install_cpu_allocator();
    let path = folder().join(file);
    let cases: Vec<Value> = if path.exists() { read_json(path) } else { Vec::new() };
    let (pinned, checked): (Vec<_>, Vec<_>) =
        cases.iter().partition(|case| case["source"].as_str().is_some_and(|source| source.contains("[Q")));
    for case in &checked {
        let expected = &case["expected"];
        match compute(case["fn"].as_str().unwrap(), case["args"].as_object().unwrap(), &case["inputs"]) {
            Err(error) => {
                assert!(expected["error"] == true, "{error:#}: {case}")
            }
            Ok(actual) => assert_eq!(disagreement(&actual, expected, (tolerance, floor)), None, "{case}"),
        }
    }
    // Written directly, so that it shows when the test passes.
    let line = format!("{file}: checked {} cases, and skipped {} that pin a defect\n", checked.len(), pinned.len());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn check(file: &str, tolerance: f64, compute: fn(&str, &Args, &Value) -> Result<Value>) {
    check_within(file, (tolerance, tolerance), compute);
}

fn unknown(function: &str) -> ! {
    panic!("unknown fn `{function}`")
}

/// Stands for a number at a masked position, which has no effect on training.
const MASKED: &str = "masked";

/// The first expected output that is missing or wrong.
fn disagreement(actual: &Value, expected: &Value, (tolerance, floor): (f64, f64)) -> Option<String> {
    let within =
        |step: String, actual, expected| Some(format!("{step}{}", disagreement(actual, expected, (tolerance, floor))?));
    let agrees = match (actual, expected) {
        (Value::Object(_), Value::Object(expected)) => {
            return expected.iter().find_map(|(key, value)| within(format!(".{key}"), &actual[key], value));
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            return actual.iter().zip(expected).zip(0..).find_map(|((a, b), index)| within(format!("[{index}]"), a, b));
        }
        _ => match actual.as_f64().zip(expected.as_f64()) {
            Some((actual, expected)) => (actual - expected).abs() <= floor + tolerance * expected.abs(),
            None => actual == expected || (actual == MASKED && expected.is_number()),
        },
    };
    (!agrees).then(|| format!(" is {actual}, not {expected}"))
}

/// The `--set` arguments that put `args` under `path`. JSON spells them as RON does, but for null.
fn settings(path: &str, args: &Args) -> Vec<String> {
    args.iter()
        .map(|(key, value)| format!("{path}.{key}={}", if value.is_null() { "None".into() } else { value.to_string() }))
        .collect()
}

fn part(field: &str, name: &str, args: &Args) -> Vec<String> {
    [format!("algorithm.{field}=(name: {name:?})")]
        .into_iter()
        .chain(settings(&format!("algorithm.{field}.args"), args))
        .collect()
}

/// The quick start's objective, which has no KL or entropy term, with `settings` changed.
fn objective(settings: &[String]) -> Result<Objective> {
    Objective::resolve(&mut Config::quick_start(settings)?.run, &Algorithms::default())
}

/// `args` under our names for them. A pair whose second name is empty is left out.
fn renamed(args: &Args, names: &[(&str, &str)]) -> Args {
    let rename =
        |key: &String| names.iter().find(|(theirs, _)| theirs == key).map_or(key.clone(), |(_, ours)| (*ours).into());
    args.iter().map(|(key, value)| (rename(key), value.clone())).filter(|(key, _)| !key.is_empty()).collect()
}

fn with_defaults(args: &Args, defaults: Value) -> Args {
    defaults.as_object().unwrap().clone().into_iter().chain(args.clone()).collect()
}

fn input<T: DeserializeOwned>(inputs: &Value, key: &str) -> Option<T> {
    Some(serde_json::from_value(inputs.get(key)?.clone()).unwrap())
}

fn flags(inputs: &Value, key: &str) -> Option<Vec<bool>> {
    Some(inputs.get(key)?.as_array()?.iter().map(|flag| *flag == true || flag.as_f64() == Some(1.0)).collect())
}

fn matrix(inputs: &Value, key: &str) -> Option<Tensor> {
    input::<Rows>(inputs, key).map(|rows| Tensor::from_slice2(&rows))
}

fn rows(matrix: &Tensor) -> Rows {
    matrix.unbind(0).iter().map(to_vec).collect()
}

fn to_json(metrics: &Metrics) -> Value {
    metrics.iter().collect()
}

#[test]
fn the_folder_has_cases_and_no_file_is_passed_over() {
    let names = std::fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let stems = Vec::from_iter(names.filter_map(|name| name.strip_suffix(".json").map(String::from)));
    assert!(!stems.is_empty() && stems.iter().all(|stem| FILES.contains(&&**stem)), "{stems:?}");
}

#[test]
fn a_wrong_or_missing_value_is_noticed() {
    let expected = json!({"loss": 1.0, "grad": [[0.5, 2.0]]});
    let of = |actual| disagreement(&actual, &expected, (1e-6, 1e-6));
    assert_eq!(of(json!({"loss": 1.0000001, "grad": [[0.5, 2.0]], "more": 3})), None);
    assert_eq!(of(json!({"loss": 1.0, "grad": [[0.5, 2.0001]]})).unwrap(), ".grad[0][1] is 2.0001, not 2.0");
    assert!(of(json!({"loss": 1.0})).is_some() && of(json!({"loss": f64::NAN, "grad": [[0.5, 2.0]]})).is_some());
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
        match function {
            "to_metrics_dict" => Ok(json!({"entries": Vec::from_iter(timing.to_metrics())})),
            "summary" => timing.summary().map(|text| json!({"text": text})),
            "phase_name" => {
                Ok(json!({"phases": Vec::from_iter(list("keys").map(|key| phase_name(key.as_str().unwrap())))}))
            }
            "phase_seconds" => {
                let entries = list("entries").map(|entry| (entry[0].as_str().unwrap(), entry[1].clone()));
                Ok(json!({"entries": Vec::from_iter(phase_seconds(entries))}))
            }
            other => unknown(other),
        }
    });
}

//! Reads back the metrics of a run that the doctor has made.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;
use tidepool_launch::Setup;

/// A line for each step, from step 0.
pub fn read_metrics(setup: &Setup) -> Result<Vec<Value>> {
    let text = fs::read_to_string(setup.folder().join("metrics.jsonl"))?;
    Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

pub fn number(line: &Value, key: &str) -> Result<f64> {
    line[key].as_f64().with_context(|| format!("{key} is missing or not finite"))
}

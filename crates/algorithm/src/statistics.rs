//! Means and deviations in two passes over f64, so that rounding never becomes a signal.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::Result;
use tidepool_config::input_error;

/// Whether no two values differ.
pub fn is_uniform(values: &[f64]) -> bool {
    values.iter().all(|&value| value == values[0])
}

/// 0 for no values. Summing differences makes the mean of equal values exact.
pub(crate) fn mean(values: &[f64]) -> f64 {
    values
        .first()
        .map_or(0.0, |first| first + values.iter().map(|value| value - first).sum::<f64>() / values.len() as f64)
}

/// With the divisor `n - 1`, and 0 for fewer than two values.
pub(crate) fn deviation(values: &[f64]) -> f64 {
    (squares(values) / (values.len().max(2) - 1) as f64).sqrt()
}

/// With the divisor `n`.
pub(crate) fn population_deviation(values: &[f64]) -> f64 {
    (squares(values) / values.len().max(1) as f64).sqrt()
}

/// The mean and the deviation. With nothing to compare it with, a value is its own signal: they are then 0 and 1.
pub(crate) fn moments(values: &[f64]) -> (f64, f64) {
    if values.len() < 2 { (0.0, 1.0) } else { (mean(values), deviation(values)) }
}

fn squares(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}

/// The map that gives `values` a variance of 1, and a mean of 0 if `shift_mean`.
pub fn whiten(values: &[f64], shift_mean: bool) -> Result<impl Fn(f64) -> f64 + use<>> {
    if values.len() < 2 {
        return Err(input_error!(
            "whitening advantages takes at least two trained tokens in a step; raise `rollout.prompts_per_step`"
        ));
    }
    let mean = mean(values);
    let spread = (deviation(values).powi(2) + 1e-8).sqrt();
    Ok(move |value| (value - mean) / spread + if shift_mean { 0.0 } else { mean })
}

/// The items that share a key, with both the lists and their members in order of first appearance.
pub(crate) fn group_by<T, K: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut places = HashMap::new();
    let mut groups = Vec::<Vec<T>>::new();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Vec::new());
        }
        groups[place].push(item);
    }
    groups
}

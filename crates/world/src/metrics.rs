//! The numbers of one step.

use bevy_ecs::prelude::*;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// A step's line of `metrics.jsonl`, gathered from systems and kernels.
#[derive(Component, Debug, Clone, Default, Serialize, Deserialize)]
pub struct Metrics(IndexMap<String, Value>);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Value {
    Sum(f64),
    Mean {
        total: f64,
        weight: f64,
    },
    Max(f64),
    Min(f64),
    /// A value that was set. A later contribution decides whether it continues as a sum or as a maximum.
    Given(f64),
}

impl Metrics {
    /// Adds `amount` to a sum.
    pub fn add(&mut self, key: impl Into<String>, amount: f64) {
        self.combine(key.into(), Value::Sum(amount));
    }

    /// Adds samples to a mean: `total` is their sum and `weight` their count. A mean of no samples is left out.
    pub fn average(&mut self, key: impl Into<String>, total: f64, weight: f64) {
        self.combine(key.into(), Value::Mean { total, weight });
    }

    /// Raises a maximum to at least `value`.
    pub fn raise(&mut self, key: impl Into<String>, value: f64) {
        self.combine(key.into(), Value::Max(value));
    }

    /// Lowers a minimum to at most `value`.
    pub fn lower(&mut self, key: impl Into<String>, value: f64) {
        self.combine(key.into(), Value::Min(value));
    }

    /// Adds one sample to `<key>/mean`, `<key>/max` and `<key>/min`.
    pub fn summarise(&mut self, key: &str, value: f64) {
        self.average(format!("{key}/mean"), value, 1.0);
        self.raise(format!("{key}/max"), value);
        self.lower(format!("{key}/min"), value);
    }

    /// These metrics under the keys that `rename` gives, with each sum multiplied by `share`.
    #[must_use]
    pub fn restated(self, share: f64, rename: impl Fn(&str) -> String) -> Self {
        let scaled = |value| if let Value::Sum(sum) = value { Value::Sum(sum * share) } else { value };
        Self(self.0.into_iter().map(|(key, value)| (rename(&key), scaled(value))).collect())
    }

    /// Sets a value, whatever it was.
    pub fn set(&mut self, key: impl Into<String>, value: f64) {
        self.combine(key.into(), Value::Given(value));
    }

    /// Takes in the contributions of `other`.
    pub fn merge(&mut self, other: Self) {
        for (key, value) in other.0 {
            self.combine(key, value);
        }
    }

    /// Takes out the times and the sizes, which are measured and so differ between ranks.
    pub fn take_measured(&mut self) -> Self {
        Self(self.0.extract_if(.., |key, _| key.starts_with("timing/") || key.starts_with("memory/")).collect())
    }

    /// Takes out the contributions whose keys start with `prefix`, under the rest of their keys.
    pub fn take_prefixed(&mut self, prefix: &str) -> Self {
        let taken = self.0.extract_if(.., |key, _| key.starts_with(prefix));
        Self(taken.map(|(key, value)| (key[prefix.len()..].into(), value)).collect())
    }

    /// The value of `key` so far.
    pub fn get(&self, key: &str) -> Option<f64> {
        self.0.get(key)?.resolve()
    }

    /// Every value so far, in the order of first mention.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().filter_map(|(key, value)| Some((key.as_str(), value.resolve()?)))
    }

    fn combine(&mut self, key: String, new: Value) {
        let combined = match (self.0.get(&key), new) {
            (Some(Value::Sum(sum) | Value::Given(sum)), Value::Sum(amount)) => Value::Sum(sum + amount),
            (Some(Value::Max(max) | Value::Given(max)), Value::Max(value)) => Value::Max(max.max(value)),
            (Some(Value::Min(min)), Value::Min(value)) => Value::Min(min.min(value)),
            (Some(Value::Mean { total, weight }), Value::Mean { total: more, weight: added }) => {
                Value::Mean { total: total + more, weight: weight + added }
            }
            _ => new,
        };
        self.0.insert(key, combined);
    }
}

impl Value {
    fn resolve(&self) -> Option<f64> {
        match *self {
            Self::Sum(value) | Self::Max(value) | Self::Min(value) | Self::Given(value) => Some(value),
            Self::Mean { total, weight } => (weight > 0.0).then(|| total / weight),
        }
    }
}

//! The weighted sum of what the rewards say of one completion, and what a failure costs it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What one attempt earned.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The weighted sum of the parts that it has, or `None` if the attempt is unscored.
    pub total: Option<f64>,
    /// Each reward's unweighted score, in the order of the config. One that failed on the attempt has its worst.
    pub parts: Vec<Option<f64>>,
    /// What the rewards said beside their scores, as `<reward>/<key>`.
    pub extras: Map<String, Value>,
    /// The index of each reward that failed on it, and why.
    pub failures: Vec<(usize, String)>,
    /// The index of each reward that an outage kept from looking at it, and why.
    pub outages: Vec<(usize, String)>,
    weights: Vec<f64>,
    /// The indices of the parts that stand in for a failure.
    failed_parts: Vec<usize>,
    /// Whether a part is unknown through no fault of the attempt's, so that no sum would be fair.
    is_incomplete: bool,
}

impl Score {
    /// A score with no parts.
    pub fn of(total: Option<f64>) -> Self {
        Self { total, ..Self::default() }
    }

    /// Adds a part. `None` means that the reward does not apply, and leaves the sum to the other parts.
    pub fn add_part(&mut self, part: Option<f64>, weight: f64) {
        self.parts.push(part.filter(|part| part.is_finite()));
        self.weights.push(weight);
        self.is_incomplete |= part.is_some_and(|part| !part.is_finite());
        self.sum_parts();
    }

    /// Adds a part that is unknown through no fault of the attempt's, which leaves the attempt unscored.
    pub fn add_unknown_part(&mut self) {
        self.is_incomplete = true;
        self.add_part(None, 0.0);
    }

    /// Adds the part of a reward that failed on the attempt, after the attempt had `earned` anything.
    ///
    /// It is the bad end of the range from 0 to 1, or `earned` if that is worse, until
    /// [`rank_failures_last`](Self::rank_failures_last) finds a worse one.
    pub fn add_failed_part(&mut self, earned: Option<f64>, weight: f64) {
        let bad_end = if weight < 0.0 { 1.0 } else { 0.0 };
        self.failed_parts.push(self.parts.len());
        self.add_part(Some(earned.map_or(bad_end, |earned| worse(earned, bad_end, weight))), weight);
    }

    /// Gives each failed part the worst value that its reward has in any of `scores`.
    ///
    /// A reward's range is not known, so only this keeps a failure from beating a wrong answer.
    pub fn rank_failures_last<'a>(scores: impl IntoIterator<Item = &'a mut Self>) {
        let scores = Vec::from_iter(scores);
        let part_count = scores.iter().map(|score| score.parts.len()).max().unwrap_or(0);
        let mut worst: Vec<Option<f64>> = vec![None; part_count];
        for score in &scores {
            for ((worst, part), &weight) in worst.iter_mut().zip(&score.parts).zip(&score.weights) {
                *worst = worst.iter().chain(part).copied().reduce(|a, b| worse(a, b, weight));
            }
        }
        for score in scores.into_iter().filter(|score| !score.failed_parts.is_empty()) {
            for &index in &score.failed_parts {
                score.parts[index] = worst[index];
            }
            score.sum_parts();
        }
    }

    fn sum_parts(&mut self) {
        let terms = self.parts.iter().zip(&self.weights).filter_map(|(part, weight)| Some(weight * (*part)?));
        let sum = terms.fold(None, |sum, term| Some(sum.unwrap_or(0.0) + term));
        self.total = sum.filter(|sum: &f64| sum.is_finite() && !self.is_incomplete);
    }
}

/// The one of two scores that adds less to a sum under `weight`.
fn worse(a: f64, b: f64, weight: f64) -> f64 {
    if weight < 0.0 { a.max(b) } else { a.min(b) }
}

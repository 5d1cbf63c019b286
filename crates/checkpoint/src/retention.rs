//! Which checkpoints are kept.

use std::collections::{BTreeMap, BTreeSet};

use tidepool_config::Checkpoints;

/// The settings, and the scores by which the best are chosen.
#[derive(Debug, Clone, Copy)]
pub struct Retention<'a> {
    /// The config's `checkpoint` section.
    pub settings: &'a Checkpoints,
    /// The value of `best_metric` by step.
    pub scores: &'a BTreeMap<u64, f64>,
}

impl Retention<'_> {
    /// The best of `steps`. Of equals, the earliest wins.
    pub fn best(&self, steps: &BTreeSet<u64>) -> Vec<u64> {
        let sign = if self.settings.best_is_lowest { 1.0 } else { -1.0 };
        let mut ranked: Vec<_> =
            steps.iter().filter_map(|&step| Some((step, sign * self.scores.get(&step)?))).collect();
        ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
        ranked.into_iter().take(self.settings.keep_best).map(|(step, _)| step).collect()
    }

    /// The checkpoints among `steps` that no rule keeps.
    pub fn surplus(&self, steps: &BTreeSet<u64>) -> Vec<u64> {
        let &Checkpoints { keep, keep_every_steps, .. } = self.settings;
        let best = self.best(steps);
        let older = steps.iter().copied().rev().skip(if keep == 0 { usize::MAX } else { keep });
        older.filter(|step| !step.is_multiple_of(keep_every_steps) && !best.contains(step)).collect()
    }
}

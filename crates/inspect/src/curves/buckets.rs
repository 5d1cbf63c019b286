//! Thins long curves. All runs share the buckets of steps, so their curves can be read against each other.

use std::ops::RangeInclusive;

use serde::Serialize;

use super::Point;

/// About as many as a chart has pixels for.
const MOST_BUCKETS: u64 = 400;

/// A range of steps, cut at the multiples of `width`. The cuts therefore stay where they are while a run grows.
#[derive(Debug)]
pub(crate) struct Buckets {
    first: u64,
    last: u64,
    pub width: u64,
}

/// One curve, with an item for each bucket. A bucket with no value has `None`.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Summary {
    pub mean: Vec<Option<f64>>,
    /// The extremes keep a spike visible. They are empty if a bucket is one step.
    pub least: Vec<Option<f64>>,
    pub most: Vec<Option<f64>>,
    /// The buckets in which a value was not finite. Such values are left out of the lists above.
    pub not_finite: Vec<usize>,
}

impl Buckets {
    /// The narrowest buckets of a round width that cover `steps`, and are `least_width` wide or more.
    pub fn covering(steps: RangeInclusive<u64>, least_width: u64) -> Self {
        let (first, last) = steps.into_inner();
        let last = last.max(first);
        let needed = least_width.max((last - first).div_ceil(MOST_BUCKETS));
        let mut round_widths = (0..=18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
        let width = round_widths.find(|&width| width >= needed).unwrap_or(needed);
        Self { first, last, width }
    }

    /// The first and the last step of each bucket.
    pub fn ranges(&self) -> impl Iterator<Item = (u64, u64)> {
        (self.first / self.width..=self.last / self.width).map(|index| {
            let start = index * self.width;
            (start.max(self.first), start.saturating_add(self.width - 1).min(self.last))
        })
    }

    pub fn summarise(&self, points: &[Point]) -> Summary {
        let mut summary = Summary::default();
        let mut rest = &points[points.partition_point(|&(step, _)| step < self.first)..];
        for (index, (_, last)) in self.ranges().enumerate() {
            let (inside, later) = rest.split_at(rest.iter().take_while(|&&(step, _)| step <= last).count());
            let mut count = 0;
            let mut sum = 0.0;
            let mut least = f64::INFINITY;
            let mut most = f64::NEG_INFINITY;
            for &(_, value) in inside.iter().filter(|(_, value)| value.is_finite()) {
                count += 1;
                sum += value;
                least = least.min(value);
                most = most.max(value);
            }
            summary.mean.push((count > 0).then(|| sum / count as f64));
            if self.width > 1 {
                summary.least.push((count > 0).then_some(least));
                summary.most.push((count > 0).then_some(most));
            }
            if count < inside.len() {
                summary.not_finite.push(index);
            }
            rest = later;
        }
        summary
    }
}

//! The part of a stored tensor that one rank reads or writes.

use std::ops::Range;

/// Some elements of a flattened tensor.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Portion {
    /// The elements that tensor parallelism gives the rank, in order.
    pub runs: Vec<Runs>,
    /// Which of those it holds, where ranks also shard them.
    pub held: Range<u64>,
    /// Whether a lower rank holds the same, and writes it.
    pub is_replica: bool,
}

/// Evenly spaced runs of neighbouring elements, such as some columns of a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Runs {
    /// Where the first run starts.
    pub start: u64,
    /// The length of a run.
    pub length: u64,
    /// The distance from the start of one run to that of the next.
    pub stride: u64,
    /// How many runs there are.
    pub count: u64,
}

impl Portion {
    /// All of a tensor of `elements`.
    pub fn whole(elements: u64) -> Self {
        Self::of_runs(vec![Runs { start: 0, length: elements, stride: elements, count: 1 }])
    }

    /// All the elements of `runs`.
    pub fn of_runs(runs: Vec<Runs>) -> Self {
        let elements = runs.iter().map(Runs::elements).sum();
        Self { runs, held: 0..elements, is_replica: false }
    }

    /// How many elements it has.
    pub fn elements(&self) -> u64 {
        self.held.end - self.held.start
    }

    /// Where they are in the flattened tensor, in order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let held = self.held.clone();
        let mut earlier_elements = 0;
        self.runs.clone().into_iter().flat_map(move |runs| {
            let within = |element: u64| element.saturating_sub(earlier_elements).min(runs.elements());
            let wanted = within(held.start)..within(held.end);
            earlier_elements += runs.elements();
            runs.ranges(wanted)
        })
    }
}

impl Runs {
    fn elements(&self) -> u64 {
        self.length * self.count
    }

    /// Where its elements `wanted`, counted from its first, are in the tensor.
    fn ranges(self, wanted: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let length = self.length.max(1);
        let indices = wanted.start / length..wanted.end.div_ceil(length);
        let of_run = move |index: u64| {
            let run_start = self.start + index * self.stride;
            let skipped = index * length;
            run_start + wanted.start.saturating_sub(skipped)..run_start + (wanted.end - skipped).min(length)
        };
        indices.map(of_run).filter(|range| !range.is_empty())
    }
}

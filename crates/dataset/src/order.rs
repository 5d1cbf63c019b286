//! Which row comes at each position of a run. Nothing but the position decides it.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use tidepool_config::{Purpose, RandomKey, input_error};

use crate::Dataset;
use crate::sync::lock;

/// Weighted sources take turns in a pattern of this length.
const PATTERN_LENGTH: usize = 10_000;

/// The order of the rows within an epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowOrder {
    /// The order that the files have.
    File,
    /// A new permutation in each epoch.
    Shuffled {
        /// The run's seed.
        seed: u64,
    },
}

/// The endless sequence of a data set's row indices.
#[derive(Debug)]
pub(crate) struct RowSequence {
    /// One for each source if any has a weight, and otherwise one for the whole data set.
    cycles: Vec<EpochCycle>,
    /// The order in which they give rows. It repeats.
    pattern: Vec<Turn>,
}

/// One place in the pattern.
#[derive(Debug, Clone, Copy)]
struct Turn {
    /// The index of the [`EpochCycle`] that gives the row.
    cycle: usize,
    /// How many turns that one has had earlier in the pattern.
    earlier_turns: u64,
}

/// Rows that go through their own epochs.
#[derive(Debug)]
struct EpochCycle {
    rows: Range<usize>,
    /// The key of its shuffles, or `None` if it is read in file order.
    key: Option<RandomKey>,
    turns_per_pattern: u64,
    /// The last epoch that was shuffled, and its order.
    permutation: Mutex<Option<(u64, Vec<usize>)>>,
}

impl RowSequence {
    pub fn new(dataset: &Dataset, order: RowOrder) -> Result<Self> {
        let key = match order {
            RowOrder::Shuffled { seed } => Some(RandomKey::new(seed, Purpose::Shuffle)),
            RowOrder::File => None,
        };
        if dataset.parts.iter().all(|part| part.weight.is_none()) {
            let cycle = EpochCycle { turns_per_pattern: 1, ..EpochCycle::new(0..dataset.len(), key) };
            return Ok(Self { cycles: vec![cycle], pattern: vec![Turn { cycle: 0, earlier_turns: 0 }] });
        }
        let mut cycles = Vec::new();
        for (part, index) in dataset.parts.iter().zip(0..) {
            cycles.push(EpochCycle::new(part.rows.clone(), key.map(|key| key.with(index))));
        }
        let weights = Vec::from_iter(dataset.parts.iter().map(|part| part.weight.unwrap_or(1.0)));
        let mut pattern = Vec::with_capacity(PATTERN_LENGTH);
        for _ in 0..PATTERN_LENGTH {
            // The turn goes to the source that is furthest behind its share, so even one batch has about the right mix.
            let due = |index: usize| (cycles[index].turns_per_pattern as f64 + 0.5) / weights[index];
            let next = (0..cycles.len()).min_by(|&a, &b| due(a).total_cmp(&due(b))).expect("there is a source");
            pattern.push(Turn { cycle: next, earlier_turns: cycles[next].turns_per_pattern });
            cycles[next].turns_per_pattern += 1;
        }
        if let Some(idle) = cycles.iter().find(|cycle| cycle.turns_per_pattern == 0) {
            let origin = dataset.get(idle.rows.start)?.origin;
            return Err(input_error!(
                "the source that starts at {origin} would give under 1 in {PATTERN_LENGTH} prompts; raise its `weight`"
            ));
        }
        Ok(Self { cycles, pattern })
    }

    /// The index in the data set of the row that comes at `position`.
    pub fn row_at(&self, position: u64) -> usize {
        let pattern_length = self.pattern.len() as u64;
        let turn = self.pattern[(position % pattern_length) as usize];
        let cycle = &self.cycles[turn.cycle];
        cycle.row_at(position / pattern_length * cycle.turns_per_pattern + turn.earlier_turns)
    }
}

impl EpochCycle {
    fn new(rows: Range<usize>, key: Option<RandomKey>) -> Self {
        Self { rows, key, turns_per_pattern: 0, permutation: Mutex::default() }
    }

    /// The row that it gives once it has given `position` rows.
    fn row_at(&self, position: u64) -> usize {
        let num_rows = self.rows.len();
        let epoch = position / num_rows as u64;
        let offset = (position % num_rows as u64) as usize;
        let Some(key) = self.key else { return self.rows.start + offset };
        let mut permutation = lock(&self.permutation);
        permutation.take_if(|(shuffled_epoch, _)| *shuffled_epoch != epoch);
        let (_, order) = permutation.get_or_insert_with(|| (epoch, key.with(epoch).permutation(num_rows)));
        self.rows.start + order[offset]
    }
}

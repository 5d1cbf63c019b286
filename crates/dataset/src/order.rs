//! Which row comes at each position of a run. Nothing but the position decides it.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use tidepool_config::{Purpose, RandomKey, input_error};

use crate::Dataset;
use crate::sync::lock;

/// Weighted sources take turns in a pattern of this length.
const CYCLE: usize = 10_000;

/// The order of the rows within an epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// As in the files.
    File,
    /// A new permutation in each epoch.
    Shuffled {
        /// The run's seed.
        seed: u64,
    },
}

#[derive(Debug)]
pub(crate) struct Sequence {
    lanes: Vec<Lane>,
    /// For each place in the pattern, its lane and how many turns that has had before.
    turns: Vec<(usize, u64)>,
}

/// Rows that go through their own epochs.
#[derive(Debug)]
struct Lane {
    rows: Range<usize>,
    key: Option<RandomKey>,
    turns_per_cycle: u64,
    /// The last epoch that was shuffled, and its order.
    permutation: Mutex<Option<(u64, Vec<usize>)>>,
}

impl Sequence {
    pub fn new(dataset: &Dataset, order: Order) -> Result<Self> {
        let key =
            if let Order::Shuffled { seed } = order { Some(RandomKey::new(seed, Purpose::Shuffle)) } else { None };
        let lane = |rows, key, turns_per_cycle| Lane { rows, key, turns_per_cycle, permutation: Mutex::default() };
        if dataset.parts.iter().all(|part| part.weight.is_none()) {
            return Ok(Self { lanes: vec![lane(0..dataset.len(), key, 1)], turns: vec![(0, 0)] });
        }
        let lanes = dataset
            .parts
            .iter()
            .zip(0..)
            .map(|(part, index)| lane(part.rows.clone(), key.map(|key| key.with(index)), 0));
        let (mut lanes, weights) =
            (Vec::from_iter(lanes), Vec::from_iter(dataset.parts.iter().map(|part| part.weight.unwrap_or(1.0))));
        // Each turn goes to the source that is furthest behind its share, so that even one batch has about the right mix.
        let turns = Vec::from_iter((0..CYCLE).map(|_| {
            let due = |index: usize| (lanes[index].turns_per_cycle as f64 + 0.5) / weights[index];
            let next = (0..lanes.len()).min_by(|&a, &b| due(a).total_cmp(&due(b))).expect("there is a source");
            lanes[next].turns_per_cycle += 1;
            (next, lanes[next].turns_per_cycle - 1)
        }));
        if let Some(idle) = lanes.iter().find(|lane| lane.turns_per_cycle == 0) {
            let origin = dataset.get(idle.rows.start)?.origin;
            return Err(input_error!(
                "the source that starts at {origin} would give under 1 in {CYCLE} prompts; raise its `weight`"
            ));
        }
        Ok(Self { lanes, turns })
    }

    pub fn row_at(&self, position: u64) -> usize {
        let cycle = self.turns.len() as u64;
        let (lane, earlier_turns) = self.turns[(position % cycle) as usize];
        let Lane { rows, key, turns_per_cycle, permutation } = &self.lanes[lane];
        let own = position / cycle * turns_per_cycle + earlier_turns;
        let (epoch, offset) = (own / rows.len() as u64, (own % rows.len() as u64) as usize);
        let Some(key) = key else { return rows.start + offset };
        let mut permutation = lock(permutation);
        permutation.take_if(|(shuffled_epoch, _)| *shuffled_epoch != epoch);
        rows.start + permutation.get_or_insert_with(|| (epoch, key.with(epoch).permutation(rows.len()))).1[offset]
    }
}

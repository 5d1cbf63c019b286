//! A replica's passes in a simulation. A few stand for them all, so that planning a large step takes no longer than
//! planning a small one.

use std::cmp::Reverse;
use std::sync::Arc;

use bevy_ecs::prelude::Component;
use tidepool_algorithm::Sample;

use crate::micro_batch::MicroBatch;
use crate::packing::{MicroBatchLimits, Packed, SampleBounds, group_tokens};

/// The most passes that are simulated. Three differ from the rest: the first finds the last phase's resources on the
/// device, the second finds what the first left, and the last may sum the gradients. A fourth stands for all between.
const MOST_PASSES: usize = 4;

/// How much larger a real batch is than the one that a simulation holds. In a real run both factors are 1.
#[derive(Component, Debug, Clone, Copy)]
pub struct SimulationScale {
    /// How many real groups each simulated group stands for.
    pub groups: f64,
    /// How many real samples of a group each simulated sample stands for.
    pub members: f64,
}

impl Default for SimulationScale {
    fn default() -> Self {
        Self { groups: 1.0, members: 1.0 }
    }
}

impl SimulationScale {
    /// How many real groups `count` stand for.
    pub fn real_groups(self, count: usize) -> usize {
        scaled(count, self.groups)
    }

    /// The real size of what grows with the samples, such as their tokens or their bytes.
    pub fn real_size(self, size: usize) -> usize {
        scaled(size, self.groups * self.members)
    }

    /// The scale for one of `count` equal parts of the real batch.
    #[must_use]
    pub fn divided(self, count: usize) -> Self {
        Self { groups: self.groups / count as f64, ..self }
    }
}

/// `count * factor`, rounded up. Rounding error in `factor` does not push a whole number up to the next.
fn scaled(count: usize, factor: f64) -> usize {
    (count as f64 * factor * (1.0 - 1e-12)).ceil() as usize
}

#[derive(Debug, Clone)]
pub(crate) struct SimulatedPass {
    pub batch: Arc<MicroBatch>,
    /// How many real passes it stands for.
    pub repeats: u64,
}

/// One replica's simulated passes, with the real counts that they stand for.
pub(crate) struct SimulatedShare {
    pub passes: Vec<SimulatedPass>,
    pub num_micro_batches: usize,
    pub num_tokens: usize,
}

impl MicroBatchLimits {
    /// The share that the busiest of `num_replicas` has of the real batch that `groups` stand for.
    ///
    /// `groups` must not be empty.
    pub(crate) fn simulated_share(
        &self,
        batch: &Arc<[Sample]>,
        mut groups: Vec<&[usize]>,
        num_replicas: usize,
        scale: SimulationScale,
        shared_tokens: usize,
    ) -> SimulatedShare {
        groups.sort_by_key(|rows| Reverse(group_tokens(batch, rows)));
        let num_real_groups = scale.real_groups(groups.len()).div_ceil(num_replicas);
        // The largest group is there to bound memory, and would be a poor likeness of the others.
        let usual = if num_real_groups == groups.len() || groups.len() == 1 { &groups[..] } else { &groups[1..] };
        // An even pick keeps the mix of rollouts and demonstrations.
        let num_picked = num_real_groups.min(usual.len());
        let picked = (0..num_picked).flat_map(|index| usual[index * usual.len() / num_picked]);
        let rows = Vec::from_iter(picked.copied());
        let picked_scale = SimulationScale { groups: num_real_groups as f64 / num_picked as f64, ..scale };

        let packed = self.pack(batch, &rows);
        let num_micro_batches = picked_scale.real_size(packed.len());
        let num_tokens = picked_scale.real_size(packed.iter().map(|packed| packed.tokens).sum());

        let own_bounds = SampleBounds::of(rows.iter().map(|&row| &batch[row]));
        let bounds = SampleBounds {
            num_samples: picked_scale.real_size(own_bounds.num_samples),
            num_prompts: picked_scale.real_groups(own_bounds.num_prompts),
            ..SampleBounds::of(groups.iter().copied().flatten().map(|&row| &batch[row]))
        };
        let mut first = MicroBatch::new(batch, &packed[0].rows);
        first.size = self.largest_size(bounds, shared_tokens);

        let first = Arc::new(first);
        let mut passes = vec![SimulatedPass { batch: first.clone(), repeats: 1 }];
        if num_micro_batches == packed.len() && num_micro_batches <= MOST_PASSES {
            let batches = packed[1..].iter().map(|packed| Arc::new(MicroBatch::new(batch, &packed.rows)));
            passes.extend(batches.map(|batch| SimulatedPass { batch, repeats: 1 }));
        } else {
            passes.extend(typical_passes(batch, &packed, first, num_tokens - packed[0].tokens));
        }
        SimulatedShare { passes, num_micro_batches, num_tokens }
    }
}

/// Passes over the most typical of `packed`, which stand for `num_tokens` together. `first` is the first of `packed`.
fn typical_passes(
    batch: &Arc<[Sample]>,
    packed: &[Packed],
    first: Arc<MicroBatch>,
    num_tokens: usize,
) -> Vec<SimulatedPass> {
    let mean_tokens = packed.iter().map(|packed| packed.tokens).sum::<usize>() / packed.len();
    let typical = packed.iter().min_by_key(|packed| packed.tokens.abs_diff(mean_tokens)).expect("there is a group");
    let repeats = match num_tokens.div_ceil(typical.tokens) {
        count @ ..MOST_PASSES => vec![1; count],
        count => vec![1, count as u64 - 2, 1],
    };
    // One long sequence is a micro-batch of the largest size by itself, and its tree takes a while to build.
    let is_like_first = typical.rows == packed[0].rows && typical.tokens as u64 >= first.size.tokens / 50 * 49;
    let batch = if is_like_first { first } else { Arc::new(MicroBatch::new(batch, &typical.rows)) };
    repeats.into_iter().map(|repeats| SimulatedPass { batch: batch.clone(), repeats }).collect()
}

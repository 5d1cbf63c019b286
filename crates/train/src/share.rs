//! Divides a batch's groups among data-parallel replicas. Every rank computes the whole division for itself.

use std::cmp::Reverse;
use std::sync::Arc;

use bevy_ecs::prelude::Commands;
use tidepool_algorithm::Sample;
use tidepool_collective::ProcessGroup;
use tidepool_world::{Deferred, Stage};

use crate::micro_batch::MicroBatch;
use crate::packing::{MicroBatchLimits, Packed, group_tokens};
use crate::simulated_share::{SimulatedPass, SimulatedShare, SimulationScale};

/// One replica's passes over some samples. A micro-batch's tree is built only when its pass is made.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Share {
    pub(crate) passes: Passes,
    /// How many micro-batches this replica has.
    pub num_micro_batches: usize,
    /// The nodes of all their trees.
    pub num_tokens: usize,
}

#[derive(Debug, Clone)]
pub(crate) enum Passes {
    Real {
        batch: Arc<[Sample]>,
        own: Arc<[Packed]>,
        /// The most micro-batches that any replica has. One that has fewer stands by for the rest.
        count: usize,
    },
    Simulated(Vec<SimulatedPass>),
}

impl Share {
    /// How many passes every replica makes.
    pub fn num_passes(&self) -> usize {
        match &self.passes {
            Passes::Real { count, .. } => *count,
            Passes::Simulated(passes) => passes.len(),
        }
    }

    /// The micro-batch of the pass `index`. None if only other replicas have one.
    pub fn micro_batch(&self, index: usize) -> Option<Arc<MicroBatch>> {
        match &self.passes {
            Passes::Real { batch, own, .. } => Some(Arc::new(MicroBatch::new(batch, &own.get(index)?.rows))),
            Passes::Simulated(passes) => Some(passes.get(index)?.batch.clone()),
        }
    }

    /// All of this replica's micro-batches.
    pub fn micro_batches(&self) -> impl Iterator<Item = Arc<MicroBatch>> {
        (0..).map_while(|index| self.micro_batch(index))
    }

    /// The stages of every pass. `make_pass` gets each one's index and micro-batch, shortly before it runs.
    pub fn stages(
        &self,
        commands: &mut Commands,
        make_pass: impl Fn(&mut Commands, usize, Option<&Arc<MicroBatch>>) -> Vec<Stage> + Send + Sync + 'static,
    ) -> Vec<Stage> {
        if let Passes::Simulated(passes) = &self.passes {
            let stages = passes.iter().enumerate().flat_map(|(index, pass)| {
                make_pass(commands, index, Some(&pass.batch)).into_iter().map(|stage| stage.repeated(pass.repeats))
            });
            return stages.collect();
        }
        let share = self.clone();
        Deferred::series(commands, self.num_passes(), move |commands, index| {
            make_pass(commands, index, share.micro_batch(index).as_ref())
        })
    }
}

/// For each of `sizes`, which of `count` ranks takes it. The largest go first, each to the rank that has least.
pub fn balance(sizes: &[usize], count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..sizes.len());
    let mut loads = vec![0; count];
    let mut owners = vec![0; sizes.len()];
    order.sort_by_key(|&index| Reverse(sizes[index]));
    for index in order {
        owners[index] = (0..count).min_by_key(|&rank| loads[rank]).expect("there is a rank");
        loads[owners[index]] += sizes[index];
    }
    owners
}

impl MicroBatchLimits {
    /// This replica's share of the samples `rows` of `batch`. A group is never divided between replicas.
    pub fn share(
        &self,
        batch: &Arc<[Sample]>,
        rows: &[usize],
        replicas: &ProcessGroup,
        scale: SimulationScale,
    ) -> Share {
        let groups = Vec::from_iter(rows.chunk_by(|&a, &b| batch[a].group == batch[b].group));
        if let Some(shared_tokens) = self.simulated_shared_tokens.filter(|_| !groups.is_empty()) {
            let SimulatedShare { passes, num_micro_batches, num_tokens } =
                self.simulated_share(batch, groups, replicas.size(), scale, shared_tokens);
            return Share { passes: Passes::Simulated(passes), num_micro_batches, num_tokens };
        }
        let sizes = Vec::from_iter(groups.iter().map(|rows| group_tokens(batch, rows)));
        let owners = balance(&sizes, replicas.size());
        let pack = |replica| {
            let own = groups.iter().zip(&owners).filter(|&(_, &owner)| owner == replica);
            self.pack(batch, &Vec::from_iter(own.flat_map(|(group, _)| *group).copied()))
        };
        let mut by_replica = Vec::from_iter((0..replicas.size()).map(pack));
        let count = by_replica.iter().map(Vec::len).max().unwrap_or(0);
        let own = by_replica.swap_remove(replicas.index());
        Share {
            num_micro_batches: own.len(),
            num_tokens: own.iter().map(|packed| packed.tokens).sum(),
            passes: Passes::Real { batch: batch.clone(), own: own.into(), count },
        }
    }
}

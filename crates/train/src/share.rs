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
        /// For each pass, the most nodes that any replica has in it. One with fewer micro-batches stands by for the rest.
        most_tokens: Arc<[usize]>,
    },
    Simulated(Vec<SimulatedPass>),
}

/// What one replica has in one pass.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Turn {
    /// Its micro-batch. None if only other replicas have one.
    pub batch: Option<Arc<MicroBatch>>,
    /// The most nodes that any replica's micro-batch has.
    pub(crate) most_tokens: usize,
}

impl Share {
    /// How many passes every replica makes.
    pub fn num_passes(&self) -> usize {
        match &self.passes {
            Passes::Real { most_tokens, .. } => most_tokens.len(),
            Passes::Simulated(passes) => passes.len(),
        }
    }

    /// The micro-batch of the pass `index`. None if only other replicas have one.
    pub fn micro_batch(&self, index: usize) -> Option<Arc<MicroBatch>> {
        match &self.passes {
            Passes::Real { batch, own, most_tokens } => {
                Some(Arc::new(MicroBatch::new(batch, &own.get(index)?.rows).beside(most_tokens[index])))
            }
            Passes::Simulated(passes) => Some(passes.get(index)?.batch.clone()),
        }
    }

    /// All of this replica's micro-batches.
    pub fn micro_batches(&self) -> impl Iterator<Item = Arc<MicroBatch>> {
        (0..).map_while(|index| self.micro_batch(index))
    }

    /// The stages of every pass. `make_pass` gets each one's index and turn, shortly before it runs.
    pub fn stages(
        &self,
        commands: &mut Commands,
        make_pass: impl Fn(&mut Commands, usize, &Turn) -> Vec<Stage> + Send + Sync + 'static,
    ) -> Vec<Stage> {
        match &self.passes {
            Passes::Simulated(passes) => {
                let stages = passes.iter().enumerate().flat_map(|(index, pass)| {
                    let turn = Turn { batch: Some(pass.batch.clone()), most_tokens: pass.batch.most_tokens() };
                    make_pass(commands, index, &turn).into_iter().map(|stage| stage.repeated(pass.repeats))
                });
                stages.collect()
            }
            Passes::Real { most_tokens, .. } => {
                let share = self.clone();
                let most_tokens = most_tokens.clone();
                Deferred::series(commands, self.num_passes(), move |commands, index| {
                    make_pass(
                        commands,
                        index,
                        &Turn { batch: share.micro_batch(index), most_tokens: most_tokens[index] },
                    )
                })
            }
        }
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
        let most_in_pass = |index: usize| by_replica.iter().filter_map(|all| Some(all.get(index)?.tokens)).max();
        let most_tokens = (0..count).filter_map(most_in_pass).collect();
        let own = by_replica.swap_remove(replicas.index());
        Share {
            num_micro_batches: own.len(),
            num_tokens: own.iter().map(|packed| packed.tokens).sum(),
            passes: Passes::Real { batch: batch.clone(), own: own.into(), most_tokens },
        }
    }
}

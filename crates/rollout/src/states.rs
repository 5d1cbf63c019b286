//! The tensors that hold the recurrent layers' states, with a slot for each sequence.

use tch::{Device, Kind, Tensor};
use tidepool_kernels::TokenRuns;
use tidepool_model::LayerStates;

use crate::cache::{StateCopy, StatePool};
use crate::scheduler::Chunk;

/// Both tensors have the layers on their first axis, and the slots on their second.
pub(crate) struct StateCache {
    pub pool: StatePool,
    histories: Tensor,
    states: Tensor,
}

/// One layer's part of a [`StateCache`].
pub(crate) struct CachedStates {
    histories: Tensor,
    states: Tensor,
}

/// Which rows of a pass continue which slots.
pub(crate) struct StateRows {
    /// The slot of each of the first rows, which are each the one new token of a sequence.
    pub step_slots: Tensor,
    /// The other rows.
    pub runs: Option<TokenRuns>,
}

impl StatePool {
    /// The histories in `kind`, and the states.
    pub fn allocate(&self, kind: Kind, device: Device) -> [Tensor; 2] {
        let of_layers = |shape: &[i64], kind| Tensor::empty([&[self.layers as i64], shape].concat(), (kind, device));
        let slots = self.slots as i64;
        [of_layers(&self.shape.histories(slots), kind), of_layers(&self.shape.states(slots), Kind::Float)]
    }
}

impl StateCache {
    /// Views the `tensors` that `pool` has [allocated](StatePool::allocate).
    pub fn view(pool: StatePool, tensors: &[Tensor]) -> Self {
        Self { pool, histories: tensors[0].shallow_clone(), states: tensors[1].shallow_clone() }
    }

    /// The part of the recurrent layer `index`, counted among those.
    pub fn of_layer(&self, index: usize) -> CachedStates {
        CachedStates { histories: self.histories.get(index as i64), states: self.states.get(index as i64) }
    }

    /// Makes `copies` in all the layers.
    pub fn copy(&self, copies: &[StateCopy]) {
        for &StateCopy { from, to } in copies {
            for all in [&self.histories, &self.states] {
                let mut target = all.select(1, to.into());
                match from {
                    Some(from) => target.copy_(&all.select(1, from.into())),
                    None => drop(target.zero_()),
                }
            }
        }
    }

    /// The rows of `chunks`, which have these `slots`. The chunks of one token must come first.
    pub fn rows(&self, chunks: &[&Chunk<'_>], slots: &Tensor) -> StateRows {
        let (steps, runs) = chunks.split_at(chunks.partition_point(|chunk| chunk.tokens.len() == 1));
        let run = |chunk: &&Chunk<'_>| Some((chunk.state_slot? as usize, chunk.tokens.len()));
        let runs = Vec::from_iter(runs.iter().filter_map(run));
        let width = self.pool.shape.convolution_width;
        StateRows {
            step_slots: slots.narrow(0, 0, steps.len() as i64),
            runs: (!runs.is_empty()).then(|| TokenRuns::new(&runs, width, slots.device())),
        }
    }
}

impl CachedStates {
    /// What its layer gets in a pass of `rows`.
    pub fn for_pass<'a>(&'a self, rows: &'a StateRows) -> LayerStates<'a> {
        LayerStates {
            histories: &self.histories,
            states: &self.states,
            step_slots: &rows.step_slots,
            runs: rows.runs.as_ref(),
        }
    }
}

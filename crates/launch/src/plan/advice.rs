//! Looks for a better way to divide a run among its ranks, by planning the others.

use std::sync::Arc;

use tidepool_collective::{Grid, Mesh};

use super::Plan;
use crate::ranks::training_layouts;
use crate::workload::Workload;

/// Another layout has to save this share of what moves, since its collectives cost time too.
const LEAST_SAVING: f64 = 0.5;

/// A layout, and what it would bring.
#[derive(Debug, Clone, Copy)]
pub(super) struct Advice {
    pub grid: Grid,
    pub moved_bytes: u64,
}

/// A layout that fits if that of `plan` does not, or else one under which far less is offloaded.
pub(super) fn better_layout(mut workload: Workload, plan: &Plan) -> Option<Advice> {
    let (own, mut best) = (workload.hardware.mesh.grid, None);
    let mut to_beat = plan.fits().then(|| plan.moved_bytes());
    for grid in training_layouts(own, &workload.run, &workload.models).into_iter().filter(|&grid| grid != own) {
        // Slicing sequences saves only activations, so it is for a run that fits in no other way.
        if to_beat.is_some_and(|bytes| bytes == 0 || grid.context_parallel > own.context_parallel) {
            break;
        }
        workload.hardware.mesh = Arc::new(Mesh::new(grid, 0));
        let Some(moved_bytes) = Plan::of(&workload).ok().filter(Plan::fits).map(|plan| plan.moved_bytes()) else {
            continue;
        };
        if to_beat.is_none_or(|bytes| moved_bytes as f64 <= (1.0 - LEAST_SAVING) * bytes as f64) {
            (best, to_beat) = (Some(Advice { grid, moved_bytes }), Some(moved_bytes));
        }
    }
    best
}

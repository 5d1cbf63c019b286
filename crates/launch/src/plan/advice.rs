//! Looks for a better way to divide a run among its ranks, by planning the others.

use super::outcome::{Advice, Plan};
use crate::inputs::Inputs;
use crate::models::training_layouts;

/// Another layout has to save this share of what moves, since its collectives cost time too.
const LEAST_SAVING: f64 = 0.5;

/// A layout that fits if that of `plan` does not, or else one under which far less is offloaded.
pub(super) fn better_layout(inputs: &Inputs, plan: &Plan) -> Option<Advice> {
    let own = inputs.hardware.mesh.grid;
    let mut best = None;
    let mut to_beat = plan.fits().then(|| plan.traffic_bytes());
    for grid in training_layouts(own, &inputs.run, &inputs.models).into_iter().filter(|&grid| grid != own) {
        // Slicing sequences saves only activations, so it is for a run that fits in no other way.
        if to_beat.is_some_and(|bytes| bytes == 0 || grid.context_parallel > own.context_parallel) {
            break;
        }
        let candidate = Inputs { hardware: inputs.hardware.with_grid(grid), ..inputs.clone() };
        let Some(moved_bytes) = Plan::of(&candidate).ok().filter(Plan::fits).map(|plan| plan.traffic_bytes()) else {
            continue;
        };
        if to_beat.is_none_or(|bytes| moved_bytes as f64 <= (1.0 - LEAST_SAVING) * bytes as f64) {
            best = Some(Advice { grid, moved_bytes });
            to_beat = Some(moved_bytes);
        }
    }
    best
}

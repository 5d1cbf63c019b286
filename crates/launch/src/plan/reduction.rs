//! Settles `train.reduce_once`: whether there is room to keep whole gradients for the length of an update.

use super::simulation::{Phase, Simulation, simulate};
use crate::inputs::Inputs;
use crate::shapes::Shapes;

/// `shapes` and their `simulation`, changed to reduce once an update if the config leaves that open and it moves
/// nothing more.
///
/// A collective costs less than the transfers that would take its place, and less than smaller micro-batches would.
pub(super) fn reduce_once_if_room(inputs: &Inputs, shapes: Shapes, simulation: Simulation) -> (Shapes, Simulation) {
    let budget = inputs.hardware.budget;
    let is_open = inputs.run.train.reduce_once.is_none() && inputs.hardware.mesh.grid.gradient_slices() > 1;
    let gradient_bytes = inputs.network_of(0).trained_count() * size_of::<f32>() as u64;
    if !is_open || gradient_bytes > budget.device_bytes {
        return (shapes, simulation);
    }
    let once = Shapes { reduce_once: true, ..shapes };
    match simulate(inputs, &once, budget) {
        Ok(changed) if moved_bytes(&changed) <= moved_bytes(&simulation) => (once, changed),
        _ => (shapes, simulation),
    }
}

fn moved_bytes(simulation: &Simulation) -> u64 {
    simulation.phases.values().map(Phase::moved_bytes).sum()
}

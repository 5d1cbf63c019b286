//! Chooses a run's shapes, by simulating the fastest first until some fit.

use anyhow::Result;
use tidepool_config::InputError;
use tidepool_world::Budget;

use super::describe::{describe_batch, describe_model};
use super::outcome::Plan;
use super::reduction::reduce_once_if_room;
use super::simulation::{Simulation, simulate, simulate_stretched};
use crate::inputs::{Inputs, check_kinds};
use crate::shapes::{PROMPT_HEADROOMS, Shapes};

impl Plan {
    /// Plans the memory of `inputs`. If the run does not fit, the plan is for the smallest budget that would do.
    pub(crate) fn of(inputs: &Inputs) -> Result<Self> {
        // With no limit on memory, the smallest shapes show the least that any would need.
        let unlimited = simulate(inputs, &Shapes::smallest(inputs).streaming_beyond(inputs, 0), Budget::default())?;
        check_kinds(&inputs.run, &Vec::from_iter(unlimited.kinds))?;
        let (shapes, simulation) = choose_shapes(inputs, unlimited.least_budget_bytes)?;
        let (shapes, simulation) = reduce_once_if_room(inputs, shapes, simulation);
        Ok(Self {
            shapes,
            run: inputs.run.clone(),
            hardware: inputs.hardware.clone(),
            models: inputs.models.all().map(describe_model).collect(),
            batch: describe_batch(inputs),
            has_tokenizer: inputs.models.tokenizer.is_some(),
            longest_sequence: inputs.longest_sequence(),
            least_tensor_bytes: unlimited.least_budget_bytes,
            simulation,
            advice: None,
            uneven_step: None,
            speedup: None,
            waiting_seconds: None,
            alternatives: Vec::new(),
            longest_context: None,
        })
    }

    /// How many times longer than the sample's longest a prompt may be, and still fit. Some text has far more tokens
    /// for its bytes than other text, so the sample can miss the longest.
    pub(crate) fn prompt_headroom(&self, inputs: &Inputs) -> usize {
        let fits = |&factor: &usize| simulate_stretched(inputs, &self.shapes, self.hardware.budget, factor).is_ok();
        PROMPT_HEADROOMS.into_iter().find(fits).unwrap_or(1)
    }
}

/// The first that fit of the roomy shapes, those that suit the budget, and the smallest, with their simulation.
fn choose_shapes(inputs: &Inputs, least_tensor_bytes: u64) -> Result<(Shapes, Simulation)> {
    let budget = inputs.hardware.budget;
    let suited = Shapes::for_budget(inputs);
    if let Some(roomier) = suited.roomier(inputs)
        && let Ok(simulation) = simulate(inputs, &roomier, budget)
    {
        // What roomier shapes save is not worth one transfer. A GPU makes room for its KV cache in any shapes.
        let moves_nothing = simulation.peak_host_bytes + simulation.peak_disk_bytes == 0;
        if moves_nothing || inputs.hardware.device.is_cuda() {
            return Ok((roomier, simulation));
        }
    }
    let device_bytes = budget.device_bytes.max(least_tensor_bytes);
    let least_budget = Budget { device_bytes, ..budget };
    let smallest = Shapes::smallest(inputs);
    let mut attempts = vec![(suited, budget)];
    if let Some(memory_bytes) = suited.engine.memory_bytes {
        // What is pinned leaves generation less than the budget, so it may have to stream more.
        attempts.push((suited.streaming_beyond(inputs, memory_bytes / 4 * 3), budget));
    }
    attempts.push((smallest.streaming_beyond(inputs, device_bytes), least_budget));
    for (shapes, budget) in attempts {
        match simulate(inputs, &shapes, budget) {
            Err(error) if InputError::caused(&error) => {}
            outcome => return Ok((shapes, outcome?)),
        }
    }
    let streaming_all = smallest.streaming_beyond(inputs, 0);
    Ok((streaming_all, simulate(inputs, &streaming_all, least_budget)?))
}

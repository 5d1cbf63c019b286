//! Whether a run fits and how long its steps take, found out without loading a weight.

mod advice;
mod alternatives;
mod describe;
mod longest_context;
mod miniature;
mod outcome;
mod reduction;
mod report;
mod search;
mod simulation;
mod time;
mod time_report;
mod uneven;

use std::path::Path;

use anyhow::Result;
use tidepool_collective::Rank;
use tidepool_config::Config;
use tidepool_world::Budget;

use self::advice::better_layout;
use self::alternatives::alternatives;
use self::longest_context::longest_context;
pub use self::outcome::Plan;
use self::simulation::publish;
use self::time::{best_speedup, speed_test, waiting_seconds};
use self::uneven::uneven_step;
use crate::hardware::Target;
use crate::idle_settings;
use crate::inputs::{Inputs, Task};
use crate::library::Library;

/// What `tidepool plan` is asked for.
#[derive(Debug, Clone, Copy, Default)]
pub struct PlanRequest<'a> {
    /// The kind of GPU to plan for. `None` is this machine's device.
    pub card: Option<&'a str>,
    /// The folder to write the simulation's snapshot and events to.
    pub out: Option<&'a Path>,
    /// Whether to search for the longest sequence that fits.
    pub finds_longest_context: bool,
    /// The median length of completions, for the estimate of what partial rollouts gain. `None` is a guess.
    pub median_length: Option<usize>,
}

impl Plan {
    /// Plans `config` for this machine, or for the kind of GPU that `card` names, such as `H100`, `8xH100` or `16GiB`.
    pub fn new(config: &Config, card: Option<&str>) -> Result<Self> {
        Self::with_library(config, card, &Library::default())
    }

    /// Like [`Plan::new`], where the config may name anything in `library`.
    pub fn with_library(config: &Config, card: Option<&str>, library: &Library) -> Result<Self> {
        plan_and_publish(config, library, PlanRequest { card, ..PlanRequest::default() })
    }
}

/// Like [`Plan::with_library`], with all that the command can ask for.
pub fn plan_and_publish(config: &Config, library: &Library, request: PlanRequest<'_>) -> Result<Plan> {
    let PlanRequest { card, out, finds_longest_context, median_length } = request;
    let own_rank = Rank { local_ranks: config.run.devices.ranks.unwrap_or(1).max(1), ..Rank::default() };
    let target = card.map_or(Target::Here(own_rank), Target::Card);
    let mut inputs =
        Inputs::gather(config.run.clone(), Task::Train, library, target).map_err(|error| config.locate(error))?;
    idle_settings::warn(&inputs, library);
    inputs.hardware.measure_speed(speed_test(&inputs));
    let mut plan = Plan::timed(&inputs).map_err(|error| config.locate(error))?;
    if let Some(out) = out {
        let device_bytes = plan.hardware.budget.device_bytes.max(plan.least_tensor_bytes);
        publish(&inputs, &plan.shapes, Budget { device_bytes, ..plan.hardware.budget }, out)?;
    }
    // A named card's disk is not this machine's.
    if card.is_none() {
        plan.check_spill_folder(".".as_ref())?;
    }
    plan.waiting_seconds = waiting_seconds(&inputs, &plan)?;
    plan.uneven_step = uneven_step(&inputs, &plan, median_length)?;
    plan.speedup = best_speedup(&inputs, &plan, library);
    plan.advice = better_layout(&inputs, &plan);
    plan.alternatives = alternatives(&inputs, &plan, library);
    plan.longest_context = finds_longest_context.then(|| longest_context(&inputs)).transpose()?;
    Ok(plan)
}

/// Plans the memory of the run that [`set_up_self_test`](crate::set_up_self_test) would set up.
pub fn plan_self_test(config: &Config, library: &Library) -> Result<Plan> {
    Plan::of(&Inputs::gather(config.run.clone(), Task::SelfTest, library, Target::Here(Rank::default()))?)
}

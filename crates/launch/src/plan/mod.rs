//! Whether a run fits and how long its steps take, found out without loading a weight.

mod advice;
mod describe;
mod miniature;
mod outcome;
mod reduction;
mod report;
mod search;
mod simulation;
mod time;
mod time_report;

use std::path::Path;

use anyhow::Result;
use tidepool_collective::Rank;
use tidepool_config::Config;
use tidepool_world::Budget;

use self::advice::better_layout;
pub use self::outcome::Plan;
use self::simulation::publish;
use self::time::{best_speedup, speed_test};
use crate::hardware::Target;
use crate::idle_settings;
use crate::inputs::{Inputs, Task};
use crate::library::Library;

impl Plan {
    /// Plans `config` for this machine, or for the kind of GPU that `card` names, such as `H100` or `8xH100`.
    pub fn new(config: &Config, card: Option<&str>) -> Result<Self> {
        Self::with_library(config, card, &Library::default())
    }

    /// Like [`Plan::new`], where the config may name anything in `library`.
    pub fn with_library(config: &Config, card: Option<&str>, library: &Library) -> Result<Self> {
        plan_and_publish(config, card, library, None)
    }
}

/// Like [`Plan::with_library`], and writes the simulation's snapshot and events to `out`, if that is given.
pub fn plan_and_publish(config: &Config, card: Option<&str>, library: &Library, out: Option<&Path>) -> Result<Plan> {
    let own_rank = Rank { local_ranks: config.run.devices.ranks.unwrap_or(1).max(1), ..Rank::default() };
    let target = card.map_or(Target::Here(own_rank), Target::Card);
    let mut inputs =
        Inputs::gather(config.run.clone(), Task::Train, library, target).map_err(|error| config.locate(error))?;
    idle_settings::warn(&inputs, library);
    inputs.hardware.measure_speed(speed_test(&inputs));
    let plan = Plan::timed(&inputs).map_err(|error| config.locate(error))?;
    if let Some(out) = out {
        let device_bytes = plan.hardware.budget.device_bytes.max(plan.least_tensor_bytes);
        publish(&inputs, &plan.shapes, Budget { device_bytes, ..plan.hardware.budget }, out)?;
    }
    // A named card's disk is not this machine's.
    if card.is_none() {
        plan.check_spill_folder(".".as_ref())?;
    }
    let speedup = best_speedup(&inputs, &plan, library);
    let advice = better_layout(&inputs, &plan);
    Ok(Plan { advice, speedup, ..plan })
}

/// Plans the memory of the run that [`set_up_self_test`](crate::set_up_self_test) would set up.
pub fn plan_self_test(config: &Config, library: &Library) -> Result<Plan> {
    Plan::of(&Inputs::gather(config.run.clone(), Task::SelfTest, library, Target::Here(Rank::default()))?)
}

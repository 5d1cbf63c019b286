//! Several processes as one run.

mod briefing;
mod supervisor;

use std::time::Duration;

use anyhow::Result;
use tidepool_collective::{Cluster, Grid, Launch};
use tidepool_config::{Run, input_error, setting_error};

pub use self::briefing::{Briefing, Echo, agree};
pub use self::supervisor::{end_with_supervisor, supervise};

/// How `run` divides its ranks, whose number is written back.
pub fn grid_of(run: &mut Run) -> Result<Grid> {
    let (ranks, generators) = (*run.devices.ranks.get_or_insert(1), run.devices.generation_ranks);
    if generators >= ranks {
        return Err(setting_error!(
            "devices.generation_ranks",
            "{generators} of {ranks} rank(s) leaves none to train; raise `devices.ranks`"
        ));
    }
    Ok(Grid { trainers: ranks - generators, generators, ..Grid::default() })
}

/// Meets the other ranks, if a launcher has started some.
pub fn join(run: &mut Run) -> Result<Option<Cluster>> {
    let launch = Launch::from_environment()?;
    let started = launch.as_ref().map_or(1, |launch| launch.ranks);
    match *run.devices.ranks.get_or_insert(started) {
        wanted if wanted == started => {}
        wanted if started == 1 => {
            return Err(input_error!(
                "`devices.ranks` is {wanted}, and this is one process; `tidepool::main`, torchrun or srun starts the rest"
            ));
        }
        wanted => {
            return Err(setting_error!(
                "devices.ranks",
                "is {wanted}, but {started} were launched; give `--set devices.ranks={started}`"
            ));
        }
    }
    launch.map(|launch| Cluster::join(launch, Duration::from_secs_f64(run.devices.timeout_s))).transpose()
}

/// Has `run` take one process, whatever it was trained on.
pub fn make_single(run: &mut Run) {
    if run.devices.ranks.take().is_some_and(|ranks| ranks > 1) {
        run.devices.threads = None;
    }
    (run.devices.generation_ranks, run.sync) = (0, Default::default());
}

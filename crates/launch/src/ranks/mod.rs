//! Joins several processes into one run, and keeps them in agreement while it is set up.

mod broadcast;

use std::time::Duration;

use anyhow::Result;
use tidepool_collective::{Cluster, Launch};
use tidepool_config::{ByteSize, Run, input_error, setting_error};
use tidepool_torch::Gpu;

pub use self::broadcast::{CheckpointChoice, ReportedByRankZero, RunBroadcast, share_outcome};

/// Meets the other ranks, if a launcher has started some.
pub fn join(run: &mut Run) -> Result<Option<Cluster>> {
    let launch = Launch::from_environment()?;
    let started = launch.as_ref().map_or(1, |launch| launch.ranks);
    match *run.devices.ranks.get_or_insert(started) {
        wanted if wanted == started => {}
        wanted if started == 1 => {
            return Err(input_error!(
                "`devices.ranks` is {wanted}, and this is one process; `tidepool::main`, \
                 torchrun or srun starts the rest"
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

/// Lowers the free memory of this rank's `gpu` to the least that any rank has, since all must work in the same shapes.
pub fn level_free_memory(cluster: &Cluster, gpu: &mut Option<Gpu>) -> Result<()> {
    let own_bytes = gpu.as_ref().map(|gpu| gpu.free_bytes);
    let by_rank = cluster.everyone.exchange("compare free memory", &own_bytes)?;
    let least = by_rank.into_iter().enumerate().filter_map(|(rank, bytes)| Some((bytes?, rank))).min();
    let Some((gpu, (least_bytes, rank))) = gpu.as_mut().zip(least) else { return Ok(()) };
    if least_bytes < gpu.free_bytes / 10 * 9 {
        tracing::warn!("the GPU of rank {rank} has only {} free, so every rank plans for that", ByteSize(least_bytes));
    }
    gpu.free_bytes = least_bytes;
    Ok(())
}

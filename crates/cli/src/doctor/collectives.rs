//! Runs each collective with a thread for each device, and checks its result.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};
use tidepool_collective::{Cluster, ProcessGroup, StoreServer};

const TIMEOUT: Duration = Duration::from_secs(60);
/// A prime, so that the ranks' shares of it are unequal.
const UNEVEN_LENGTH: i64 = 1009;

pub fn examine(devices: &[Device]) -> Result<()> {
    let store = StoreServer::start()?;
    let as_rank = |rank: usize| {
        tidepool_torch::use_device(devices[rank])?;
        let cluster = Cluster::join(store.launch(rank, devices.len()), TIMEOUT)?;
        let process_group = ProcessGroup::new("doctor", 0..devices.len(), rank);
        cluster.connect(&process_group, devices[rank])?;
        // NCCL takes equal shares in one call, and unequal ones in several.
        for length in [UNEVEN_LENGTH, UNEVEN_LENGTH * devices.len() as i64] {
            for kind in [Kind::Float, Kind::BFloat16] {
                let outcome = tidepool_torch::catch(|| check(&process_group, length, kind, devices[rank]));
                // A collective that has failed leaves wrong numbers, which say less than its own error does.
                cluster.check().and(outcome)?;
            }
        }
        cluster.everyone.exchange("end the test", &()).map(drop)
    };
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..devices.len()).map(|rank| scope.spawn(move || tidepool_torch::catch(|| as_rank(rank)))));
        threads.into_iter().try_for_each(|thread| thread.join().ok().context("a rank panicked")?)
    })
}

fn check(process_group: &ProcessGroup, length: i64, kind: Kind, device: Device) -> Result<()> {
    // Small whole numbers, whose sums are exact in bf16.
    let of_rank =
        |rank: usize| (Tensor::arange(length, (Kind::Int64, device)) + rank as i64).remainder(7).to_kind(kind);
    let sum = (1..process_group.size()).fold(of_rank(0), |sum, rank| sum + of_rank(rank));
    let last = process_group.size() - 1;
    let [reduced, scattered, gathered, copied] = [(); 4].map(|()| of_rank(process_group.index()));

    process_group.all_reduce("test it", &reduced)?;
    ensure!(reduced.equal(&sum), "all-reduce gave a wrong sum");
    process_group.reduce_scatter("test it", &scattered)?.wait()?;
    ensure!(process_group.part(&scattered).equal(&process_group.part(&sum)), "reduce-scatter gave a wrong sum");
    process_group.all_gather("test it", &gathered)?.wait()?;
    let is_own = |rank: usize| process_group.parts(&gathered)[rank].equal(&process_group.parts(&of_rank(rank))[rank]);
    ensure!((0..process_group.size()).all(is_own), "all-gather gave a wrong part");
    process_group.broadcast("test it", last, &copied)?;
    ensure!(copied.equal(&of_rank(last)), "broadcast gave a wrong copy");
    let from_each =
        |rank: &dyn Fn(usize) -> usize| Tensor::stack(&Vec::from_iter((0..=last).map(rank).map(of_rank)), 0);
    let received = process_group.all_to_all("test it", &from_each(&|to| 2 * process_group.index() + to))?;
    ensure!(received.equal(&from_each(&|from| 2 * from + process_group.index())), "all-to-all gave a wrong part");
    Ok(())
}

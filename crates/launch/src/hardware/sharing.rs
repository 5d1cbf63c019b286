//! Divides a machine's memory among the runs on it. Those that start together get equal parts of what others have left.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin};
use tidepool_collective::{Launch, Rank};
use tidepool_config::{ByteSize, DeviceKind, Run};
use tidepool_torch::{available_memory_bytes, gpu_id, host_memory_id};

use super::budget::RankMemory;
use super::claims::{Claims, ClaimsFile, PoolClaim};
use super::device::{Hardware, Target};

/// A run's place among those of its machine. As a plugin, it keeps the run's claims for as long as the app exists.
#[derive(Debug, Clone)]
pub struct MemoryClaimant {
    /// The name that the ranks of this run share.
    run: String,
    own_rank: Rank,
    host_pool: String,
    gpu_pool: Option<String>,
    /// This process's claims. `None` where there is no folder to share, and the run counts on being alone.
    file: Option<Arc<ClaimsFile>>,
}

impl Plugin for MemoryClaimant {
    fn build(&self, _: &mut App) {}
}

/// What is there for this run in one pool.
#[derive(Clone, Copy)]
struct Room {
    bytes: u64,
    /// The size of the pool, for all runs together.
    pool_bytes: u64,
}

/// The most memory that a planned run takes on one rank.
pub struct MemoryDemand {
    /// The most that tensors take on the device.
    pub tensor_bytes: u64,
    /// The main memory beside the device: its host tier, and a step's samples.
    pub host_bytes: u64,
    /// The part of `host_bytes` that the samples take.
    pub sample_bytes: u64,
    pub fits: bool,
}

/// The memory that other runs leave to this one. No other run takes its share until this is claimed or dropped.
pub struct MemoryShare<'a> {
    /// The device, with a budget that fits the share.
    pub hardware: Hardware,
    claimant: &'a MemoryClaimant,
    file: &'a ClaimsFile,
    host: Room,
    gpu: Option<Room>,
    available: RankMemory,
    /// The budget that the run would have had with no other run beside it.
    alone_bytes: u64,
    _turn: Option<File>,
}

impl MemoryClaimant {
    /// Tells other runs that this one is starting, so that they leave it a part.
    pub fn announce(run: &Run, target: Target<'_>) -> Self {
        let own_rank = match target {
            Target::Here(own_rank) | Target::Measured(own_rank, _) => own_rank,
            Target::Card(_) => Rank::default(),
        };
        // The ranks of a run meet at one address.
        let launch = Launch::from_environment().ok().flatten();
        let name = launch.map_or_else(|| std::process::id().to_string(), |launch| launch.store_address());
        let gpu_pool = (run.devices.kind != DeviceKind::Cpu).then(|| gpu_id(own_rank.local_rank)).flatten();
        let host_pool = host_memory_id();
        let pools = gpu_pool.iter().chain([&host_pool]).map(|pool| (pool.clone(), None)).collect();
        let file = ClaimsFile::create(&Claims { run: name.clone(), pools, available: None }).inspect_err(report).ok();
        Self { run: name, own_rank, host_pool, gpu_pool, file: file.map(Arc::new) }
    }

    /// Waits for this run's turn, and finds its share of `hardware`. `None` if it cannot see other runs.
    pub fn find_share(&self, hardware: &Hardware, run: &Run) -> Result<Option<MemoryShare<'_>>> {
        let Some(file) = &self.file else { return Ok(None) };
        let turn = file.wait_for_turn().inspect_err(report).ok();
        let all = file.read_all().inspect_err(report).unwrap_or_default();
        let (own_ranks, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|claims| claims.run == self.run);

        let is_on_gpu = hardware.device.is_cuda();
        let host = room(&others, &self.host_pool, available_memory_bytes()?);
        let gpu_pool = self.gpu_pool.as_ref().filter(|_| is_on_gpu);
        let gpu = gpu_pool.map(|pool| room(&others, pool, hardware.free.device_bytes));
        let available = own_ranks.iter().find_map(|claims| claims.available).unwrap_or_else(|| {
            let host_bytes = host.bytes / self.own_rank.local_ranks as u64;
            let whole_device = if is_on_gpu { hardware.free.device_bytes } else { host_bytes };
            RankMemory { device_bytes: gpu.map_or(whole_device, |room| room.bytes), host_bytes }
        });
        let alone_bytes = hardware.memory_bytes;
        let mut hardware = hardware.clone();
        if !others.is_empty() {
            hardware.divide(run, available);
        }
        Ok(Some(MemoryShare { hardware, claimant: self, file, host, gpu, available, alone_bytes, _turn: turn }))
    }
}

impl MemoryShare<'_> {
    /// Tells other runs that this one will take `demand`, if it fits, and ends its turn.
    pub fn claim(self, demand: &MemoryDemand) {
        let Self { hardware, claimant, .. } = &self;
        self.warn_if_squeezed(demand);
        let device_bytes = hardware.memory_for(demand.tensor_bytes);
        let own_host_bytes = demand.host_bytes + if hardware.device.is_cuda() { 0 } else { device_bytes };
        let host_bytes = own_host_bytes * claimant.own_rank.local_ranks as u64;
        warn_if_short(demand, host_bytes, self.host.bytes);
        if !demand.fits {
            return;
        }
        let host_claim = PoolClaim { bytes: host_bytes, pool_bytes: self.host.pool_bytes };
        let mut pools = BTreeMap::from([(claimant.host_pool.clone(), Some(host_claim))]);
        if let (Some(pool), Some(room)) = (&claimant.gpu_pool, self.gpu) {
            pools.insert(pool.clone(), Some(PoolClaim { bytes: device_bytes, pool_bytes: room.pool_bytes }));
        }
        let claims = Claims { run: claimant.run.clone(), pools, available: Some(self.available) };
        let _ = self.file.update(&claims).inspect_err(report);
    }

    /// Warns if other runs have taken much of the memory that this one would have had, and it could use that memory.
    fn warn_if_squeezed(&self, demand: &MemoryDemand) {
        let hardware = &self.hardware;
        let is_lowered = hardware.memory_bytes < self.alone_bytes / 4 * 3;
        if is_lowered && demand.tensor_bytes > hardware.budget.device_bytes / 2 {
            tracing::warn!(
                "other runs share the {}, so this one's budget is {} and not {}; `devices.memory` overrides that",
                hardware.name,
                ByteSize(hardware.memory_bytes),
                ByteSize(self.alone_bytes)
            );
        }
    }
}

/// This run's part of `pool`, of which `free_bytes` are free now.
fn room(others: &[Claims], pool: &str, free_bytes: u64) -> Room {
    // Every rank of a run claims for all the run's ranks that use the pool, so each run counts once.
    let mut by_run = BTreeMap::<&str, Option<u64>>::new();
    let mut pool_bytes = free_bytes;
    for claims in others {
        let Some(claim) = claims.pools.get(pool) else { continue };
        let claimed = by_run.entry(&claims.run).or_default();
        *claimed = claim.map(|claim| claim.bytes).max(*claimed);
        pool_bytes = pool_bytes.max(claim.map_or(0, |claim| claim.pool_bytes));
    }
    let unclaimed_bytes = pool_bytes.saturating_sub(by_run.values().flatten().sum());
    let num_starting = 1 + by_run.values().filter(|claimed| claimed.is_none()).count() as u64;
    Room { bytes: free_bytes.min(unclaimed_bytes) / num_starting, pool_bytes }
}

/// Samples are not tensors, so no budget holds them back. Most runs stay well short of their full length.
fn warn_if_short(demand: &MemoryDemand, needed_bytes: u64, room_bytes: u64) {
    if needed_bytes > room_bytes && demand.sample_bytes > room_bytes / 100 {
        tracing::warn!(
            "at full length, a step's samples take {} on each rank, and the run then needs {} of main memory where {} \
             is free; lower `rollout.prompts_per_step`, or the `devices` settings for memory",
            ByteSize(demand.sample_bytes),
            ByteSize(needed_bytes),
            ByteSize(room_bytes)
        );
    }
}

fn report(error: &io::Error) {
    tracing::warn!("cannot see what memory other runs have claimed, so this one counts on all that is free: {error}");
}

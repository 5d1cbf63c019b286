//! Divides a machine's memory among the runs on it. Those that start together get equal parts of what others have left.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin};
use tidepool_collective::{Launch, Rank};
use tidepool_config::{ByteSize, DeviceKind, Run};
use tidepool_torch::{available_memory_bytes, gpu_id, host_memory_id};

use super::budget::RankMemory;
use super::claims::{Claims, ClaimsFile, PoolClaim};
use super::{Hardware, Target};
use crate::Plan;
use crate::workload::Workload;

/// A run's place among those of its machine. As a plugin, it keeps the run's claims for as long as the app exists.
#[derive(Debug, Clone)]
pub struct MemoryClaimant {
    run: String,
    own_rank: Rank,
    host_pool: String,
    gpu_pool: Option<String>,
    /// None where there is no folder to share, and the run counts on being alone.
    file: Option<Arc<ClaimsFile>>,
}

impl Plugin for MemoryClaimant {
    fn build(&self, _: &mut App) {}
}

/// What is there for this run in one pool.
#[derive(Clone, Copy)]
struct Room {
    bytes: u64,
    /// For all runs together.
    pool_bytes: u64,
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

    /// Plans `workload` in the memory that other runs leave, and claims what that plan takes.
    pub fn plan(self, workload: &mut Workload) -> Result<Plan> {
        workload.hardware.claimant = Some(self.clone());
        let Some(file) = &self.file else { return Plan::of(workload) };
        let _turn = file.wait_for_turn().inspect_err(report);
        let all = file.read_all().inspect_err(report).unwrap_or_default();
        let (own_ranks, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|claims| claims.run == self.run);

        let hardware = &mut workload.hardware;
        let is_on_gpu = hardware.device.is_cuda();
        let local_ranks = self.own_rank.local_ranks as u64;
        let host = room(&others, &self.host_pool, available_memory_bytes()?);
        let gpu_pool = self.gpu_pool.as_ref().filter(|_| is_on_gpu);
        let gpu = gpu_pool.map(|pool| (pool, room(&others, pool, hardware.free.device_bytes)));
        let available = own_ranks.iter().find_map(|claims| claims.available).unwrap_or_else(|| {
            let host_bytes = host.bytes / local_ranks;
            let whole_device = if is_on_gpu { hardware.free.device_bytes } else { host_bytes };
            RankMemory { device_bytes: gpu.map_or(whole_device, |(_, room)| room.bytes), host_bytes }
        });
        let alone_bytes = hardware.memory_bytes;
        if !others.is_empty() {
            hardware.divide(&workload.run, available);
        }

        let plan = Plan::of(workload)?;
        warn_if_squeezed(&plan, &workload.hardware, alone_bytes);
        let device_bytes = workload.hardware.memory_for(plan.peak_bytes());
        let own_host_bytes = plan.peak_host_bytes() + if is_on_gpu { 0 } else { device_bytes };
        let host_claim = PoolClaim { bytes: own_host_bytes * local_ranks, pool_bytes: host.pool_bytes };
        warn_if_short(&plan, host_claim.bytes, host.bytes);
        let mut pools = BTreeMap::from([(self.host_pool.clone(), Some(host_claim))]);
        pools.extend(
            gpu.map(|(pool, room)| {
                (pool.clone(), Some(PoolClaim { bytes: device_bytes, pool_bytes: room.pool_bytes }))
            }),
        );
        if plan.fits() {
            let claims = Claims { run: self.run.clone(), pools, available: Some(available) };
            let _ = file.update(&claims).inspect_err(report);
        }
        Ok(plan)
    }
}

/// Says so if other runs have taken much of the `alone_bytes` that this one would have had, and it could use them.
fn warn_if_squeezed(plan: &Plan, hardware: &Hardware, alone_bytes: u64) {
    let is_lowered = hardware.memory_bytes < alone_bytes / 4 * 3;
    if is_lowered && plan.peak_bytes() > hardware.budget.device_bytes / 2 {
        tracing::warn!(
            "other runs share the {}, so this one's budget is {} and not {}; `devices.memory` overrides that",
            hardware.name,
            ByteSize(hardware.memory_bytes),
            ByteSize(alone_bytes)
        );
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
fn warn_if_short(plan: &Plan, needed_bytes: u64, room_bytes: u64) {
    if needed_bytes > room_bytes && plan.sample_bytes() > room_bytes / 100 {
        tracing::warn!(
            "at full length, a step's samples take {} on each rank, and the run then needs {} of main memory where {} \
             is free; lower `rollout.prompts_per_step`, or the `devices` settings for memory",
            ByteSize(plan.sample_bytes()),
            ByteSize(needed_bytes),
            ByteSize(room_bytes)
        );
    }
}

fn report(error: &io::Error) {
    tracing::warn!("cannot see what memory other runs have claimed, so this one counts on all that is free: {error}");
}

//! A device that runs no kernel. It counts bytes, and fails on any order that could go wrong on a real one.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result, ensure};
use bevy_ecs::prelude::Entity;
use tidepool_world::{Access, Budget, Movement, Span, Tier, Transfer, Waker};

use crate::{Executor, Kernels, Order, Report, StageOrder, StageOutcome};

/// Round figures for a solid-state disk, and for a copy in memory or over PCIe 4.
pub const DISK_BYTES_PER_S: f64 = 1e9;
/// See [`DISK_BYTES_PER_S`].
pub const HOST_BYTES_PER_S: f64 = 1e10;
/// Arithmetic takes about as long as memory, for this many operations on each byte.
const FLOPS_PER_BYTE: f64 = 10.0;

/// Takes every stage's estimate as true, and assumes the worst of a transfer that nothing has waited for: that it may
/// have ended, and that it may not have.
pub struct SimulatedDevice {
    budget: Budget,
    waker: Waker,
    /// Contents are modelled as a count of writes, which is enough to catch a stale copy.
    writes: HashMap<Entity, u64>,
    on_device: HashMap<Entity, u64>,
    copies: HashMap<Entity, (Tier, u64)>,
    device_bytes: i128,
    host_bytes: u64,
    peak_bytes: u64,
    unfinished: VecDeque<Transfer>,
    /// When each of those runs.
    spans: VecDeque<Span>,
    flops_per_s: f64,
    /// When the last stage ends, and the last transfer.
    now: f64,
    lane_free_at: f64,
    /// What each stream that has not ended should see.
    streams: VecDeque<(Entity, Option<u64>)>,
    ended: u64,
    reports: Vec<Report>,
}

impl SimulatedDevice {
    /// An empty device that must stay within `budget`. `flops_per_s` only sets its clock.
    pub fn new(budget: Budget, flops_per_s: f64, waker: Waker) -> Self {
        Self {
            budget,
            waker,
            writes: HashMap::new(),
            on_device: HashMap::new(),
            copies: HashMap::new(),
            device_bytes: 0,
            host_bytes: 0,
            peak_bytes: 0,
            unfinished: VecDeque::new(),
            spans: VecDeque::new(),
            flops_per_s,
            now: 0.0,
            lane_free_at: 0.0,
            streams: VecDeque::new(),
            ended: 0,
            reports: Vec::new(),
        }
    }

    fn run(&mut self, order: &StageOrder) -> Result<StageOutcome> {
        self.measure(0)?;
        while self.ended < order.awaited {
            let transfer = self.unfinished.pop_front().context("a stage waits for a transfer that has not begun")?;
            self.finish(transfer)?;
        }
        let needs = order.stage.needs.iter().zip(&order.need_bytes);
        for (need, &bytes) in needs.clone() {
            if need.access == Access::Stream {
                self.streams.push_back((need.resource, self.writes.get(&need.resource).copied()));
                continue;
            }
            if need.access == Access::Create {
                ensure!(self.writes.insert(need.resource, 0).is_none(), "{} is created twice", need.resource);
                self.on_device.insert(need.resource, 0);
                self.device_bytes += i128::from(bytes);
            }
            let held = self.on_device.get(&need.resource);
            let is_moving = self.unfinished.iter().any(|transfer| transfer.holds_up(need));
            ensure!(
                held.is_some() && held == self.writes.get(&need.resource) && !is_moving,
                "a stage lacks {}",
                need.resource
            );
        }
        self.measure(order.stage.cost.scratch_bytes)?;
        for (need, &bytes) in needs {
            if need.access == Access::Write {
                [&mut self.writes, &mut self.on_device]
                    .into_iter()
                    .flat_map(|map| map.get_mut(&need.resource))
                    .for_each(|count| *count += 1);
            } else if need.access == Access::Consume && self.on_device.remove(&need.resource).is_some() {
                self.writes.remove(&need.resource);
                self.device_bytes -= i128::from(bytes);
            }
        }
        let (start, touched_bytes) = (self.now, order.need_bytes.iter().map(|&bytes| bytes as f64).sum::<f64>());
        self.now += (order.stage.cost.flops as f64).max(FLOPS_PER_BYTE * touched_bytes) / self.flops_per_s;
        Ok(StageOutcome {
            span: start..self.now,
            peak_bytes: order.ends_job.then(|| std::mem::take(&mut self.peak_bytes)),
            ..StageOutcome::default()
        })
    }

    fn measure(&mut self, scratch_bytes: u64) -> Result<()> {
        let growths = self.unfinished.iter().scan(0, |growth, transfer| {
            *growth += transfer.growth();
            Some(*growth)
        });
        let bytes = u64::try_from(self.device_bytes + growths.fold(0, i128::max) + i128::from(scratch_bytes))?;
        ensure!(bytes <= self.budget.device_bytes, "the device may hold {bytes} bytes, which is over its budget");
        self.peak_bytes = self.peak_bytes.max(bytes);
        Ok(())
    }

    fn finish(&mut self, transfer: Transfer) -> Result<()> {
        let Transfer { resource, bytes, movement, .. } = transfer;
        let mut leave = || self.on_device.remove(&resource).with_context(|| format!("{resource} is not on the device"));
        match movement {
            Movement::Drop => drop(leave()?),
            Movement::Store(tier) => {
                ensure!(self.copies.insert(resource, (tier, leave()?)).is_none(), "{resource} has two copies");
                self.host_bytes += if tier == Tier::Host { bytes } else { 0 };
                ensure!(self.host_bytes <= self.budget.host_bytes, "host memory is over its budget");
            }
            Movement::Load(tier) => {
                let copy = self.copies.get(&resource).filter(|(place, _)| *place == tier);
                let (_, writes) = copy.with_context(|| format!("{resource} has no copy in that tier"))?;
                ensure!(self.on_device.insert(resource, *writes).is_none(), "{resource} is loaded twice");
            }
            Movement::Stream => {
                let seen = self.on_device.get(&resource).or(self.copies.get(&resource).map(|(_, writes)| writes));
                ensure!(
                    self.streams.pop_front() == Some((resource, seen.copied())),
                    "{resource} is streamed out of date"
                );
            }
            Movement::Forget => {
                let (tier, _) = self.copies.remove(&resource).with_context(|| format!("{resource} has no copy"))?;
                self.host_bytes -= if tier == Tier::Host { bytes } else { 0 };
            }
        }
        self.device_bytes += transfer.growth();
        self.ended += 1;
        let span = self.spans.pop_front().expect("each transfer has one");
        self.now = self.now.max(span.end);
        self.reports.push(Report::Moved(Ok((transfer, span))));
        Ok(())
    }
}

impl Executor for SimulatedDevice {
    fn send(&mut self, order: Order, _: &Kernels) -> Result<()> {
        match order {
            Order::Move(transfer) => {
                let rate = |tier| if tier == Tier::Host { HOST_BYTES_PER_S } else { DISK_BYTES_PER_S };
                let start = self.lane_free_at.max(self.now);
                self.lane_free_at = start + transfer.tier().map_or(0.0, |tier| transfer.bytes as f64 / rate(tier));
                self.spans.push_back(start..self.lane_free_at);
                self.unfinished.push_back(transfer);
            }
            Order::Run(order) => {
                let outcome = self.run(&order).context("the scheduler made a mistake, which is a bug")?;
                self.reports.push(Report::Stage(order.job, Ok(outcome)));
                self.waker.wake();
            }
            Order::Resume => anyhow::bail!("a simulated device has no failed stage to resume after"),
        }
        Ok(())
    }

    fn reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }
}

//! A device that runs no kernel. It counts bytes, and fails on any command that could go wrong on a real one.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bevy_ecs::prelude::Entity;
use tidepool_world::{Access, Budget, Movement, ResourceUse, Span, Stage, Tier, Transfer, Waker};

use crate::{DeviceCommand, Executor, Kernels, Report, StageCommand, StageOutcome};

/// A round figure for a solid-state disk.
pub const DISK_BYTES_PER_S: f64 = 1e9;

/// How fast a device computes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Speed {
    /// The floating-point operations of a large matrix product, in a second.
    pub product_rate: f64,
    /// The bytes of its memory that it reads or writes in a second.
    pub bandwidth: f64,
    /// The bytes that it copies to or from the host tier in a second.
    pub host_bandwidth: f64,
}

impl Speed {
    /// Round figures, for a simulation whose times nobody reads.
    pub const NOMINAL: Self = Self { product_rate: 1e11, bandwidth: 1e10, host_bandwidth: 1e10 };

    /// How long a stage takes. Kernels are bound either by arithmetic or by memory and run in turn, so the two add up.
    fn seconds(&self, command: &StageCommand) -> f64 {
        let Stage { needs, cost, .. } = &command.stage;
        let touched = |(need, &bytes): (&ResourceUse, &u64)| match need.access {
            Access::Stream | Access::Fetch => 0.0,
            Access::Write => 2.0 * bytes as f64,
            _ => bytes as f64,
        };
        let need_bytes: f64 = needs.iter().zip(&command.need_bytes).map(touched).sum();
        let bytes = need_bytes + cost.scratch_bytes as f64 + cost.reread_bytes as f64;
        cost.flops as f64 / self.product_rate + bytes / self.bandwidth
    }

    /// The bytes that are copied to or from `tier` in a second.
    fn rate(&self, tier: Tier) -> f64 {
        if tier == Tier::Host { self.host_bandwidth } else { DISK_BYTES_PER_S }
    }
}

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
    /// When each unfinished transfer runs.
    spans: VecDeque<Span>,
    speed: Speed,
    /// When the last stage ends, and the last transfer.
    now: f64,
    transfers_end_at: f64,
    /// The time of the repeats that stages have stood for. Reports count it, and the two clocks above do not.
    skipped_seconds: f64,
    /// What each stream that has not ended should see.
    streams: VecDeque<(Entity, Option<u64>)>,
    ended: u64,
    reports: Vec<Report>,
}

impl SimulatedDevice {
    /// An empty device that must stay within `budget`. `speed` only sets its clock.
    pub fn new(budget: Budget, speed: Speed, waker: Waker) -> Self {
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
            speed,
            now: 0.0,
            transfers_end_at: 0.0,
            skipped_seconds: 0.0,
            streams: VecDeque::new(),
            ended: 0,
            reports: Vec::new(),
        }
    }

    fn run(&mut self, command: &StageCommand) -> Result<StageOutcome> {
        let idle_from = self.now;
        self.measure(0)?;
        while self.ended < command.awaited {
            let transfer = self.unfinished.pop_front().context("a stage waits for a transfer that has not begun")?;
            self.finish(transfer)?;
        }
        let needs = command.stage.needs.iter().zip(&command.need_bytes);
        for (need, &bytes) in needs.clone().filter(|(need, _)| need.access != Access::Fetch) {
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
        self.measure(command.stage.cost.scratch_bytes)?;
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
        let start = self.now + self.skipped_seconds;
        self.now += self.speed.seconds(command) + self.fetch_seconds(command)?;
        let seconds_with_wait = self.now - idle_from;
        let repeats = command.stage.repeats as f64;
        self.skipped_seconds += (repeats - 1.0) * seconds_with_wait;
        Ok(StageOutcome {
            elapsed: Duration::try_from_secs_f64(repeats * seconds_with_wait).unwrap_or(Duration::MAX),
            span: start..self.now + self.skipped_seconds,
            peak_bytes: command.ends_job.then(|| std::mem::take(&mut self.peak_bytes)),
            ..StageOutcome::default()
        })
    }

    /// How long the copies of what a stage fetches take, if it reads alike from all of that.
    ///
    /// They are far slower than the kernels that they overlap, so the overlap is left out.
    fn fetch_seconds(&self, command: &StageCommand) -> Result<f64> {
        let mut all_bytes = 0.0;
        let mut seconds_for_all = 0.0;
        let needs = command.stage.needs.iter().zip(&command.need_bytes);
        for (need, &bytes) in needs.filter(|(need, _)| need.access == Access::Fetch) {
            let is_current = |(_, writes): &&(Tier, u64)| self.writes.get(&need.resource) == Some(writes);
            let copy = self.copies.get(&need.resource).filter(is_current);
            let is_moving =
                |transfer: &Transfer| transfer.resource == need.resource && transfer.movement != Movement::Stream;
            let &(tier, _) = copy
                .filter(|_| !self.unfinished.iter().any(is_moving))
                .with_context(|| format!("{} cannot be fetched", need.resource))?;
            all_bytes += bytes as f64;
            seconds_for_all += bytes as f64 / self.speed.rate(tier);
        }
        Ok(seconds_for_all * command.stage.cost.fetched_bytes as f64 / all_bytes.max(1.0))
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
        let reported_span = span.start + self.skipped_seconds..span.end + self.skipped_seconds;
        self.reports.push(Report::Moved(Ok((transfer, reported_span))));
        Ok(())
    }
}

impl Executor for SimulatedDevice {
    fn send(&mut self, command: DeviceCommand, _: &Kernels) -> Result<()> {
        match command {
            DeviceCommand::Move(transfer) => {
                let rate = |tier| self.speed.rate(tier);
                let start = self.transfers_end_at.max(self.now);
                self.transfers_end_at = start + transfer.tier().map_or(0.0, |tier| transfer.bytes as f64 / rate(tier));
                self.spans.push_back(start..self.transfers_end_at);
                self.unfinished.push_back(transfer);
            }
            DeviceCommand::Run(command) => {
                let outcome = self.run(&command).context("the scheduler made a mistake, which is a bug")?;
                self.reports.push(Report::Stage(command.job, Ok(outcome)));
                self.waker.wake();
            }
            DeviceCommand::Resume => anyhow::bail!("a simulated device has no failed stage to resume after"),
        }
        Ok(())
    }

    fn reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }
}

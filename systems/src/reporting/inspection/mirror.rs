//! A copy of what the world holds, kept from its notes, which turns them into events and snapshots.

use std::collections::{BTreeMap, HashMap};

use bevy_ecs::prelude::Entity;
use indexmap::IndexMap;
use tidepool_api::config::redact;
use tidepool_api::inspect::{
    Device, Episode, Event, EventKind, FORMAT, Job, Location, Measurement, MemoryByKind, Model, Move, Process,
    Resource, Snapshot, Status, Tier, merge_moves,
};
use tidepool_api::world::{Budget, Cause, Movement, ReservedLimit, RunEnded, StageEnded, TransferEnded};

const RECENT_MOVES: usize = 64;
/// Within a job, memory is sampled at most this often.
const SAMPLE_SECONDS: f64 = 0.02;

/// One change in the world.
pub(super) enum Note {
    Step(u64),
    Device(Entity, String, Budget, Option<ReservedLimit>),
    /// A resource has a new place. The second field is its device, if it is on one.
    Placed(Entity, Option<Entity>, Resource),
    CopyLost(Entity),
    Gone(Entity),
    /// An entity has a new weight version. The second field is its name, if it is a model.
    Version(Entity, Option<String>, u64),
    Stage(StageEnded),
    Transfer(TransferEnded),
    Activity(Activity),
    /// All that the health plugin has found.
    Findings(Vec<String>),
    /// How many episodes are open, and the oldest of them.
    Episodes(usize, Vec<Episode>),
    Ended(RunEnded),
}

#[derive(Default)]
pub(super) struct Activity {
    /// The queued jobs, each with its device, and with its scratch bytes if it is running.
    pub jobs: Vec<(Entity, u64, Job)>,
    pub waiting_for: Option<String>,
}

#[derive(Default)]
struct DeviceState {
    name: String,
    budget: Budget,
    held: MemoryByKind,
    measured: Option<Measurement>,
    reserved_bytes: Option<u64>,
    reserved_limit_bytes: Option<u64>,
    sampled: Option<(f64, MemoryByKind)>,
}

#[derive(Default)]
pub(super) struct Mirror {
    /// The events that have not been taken for writing.
    pub events: Vec<Event>,
    /// The fields of the snapshot that are not worked out from the other fields here.
    pub base: Snapshot,
    devices: IndexMap<Entity, DeviceState>,
    resources: HashMap<Entity, Resource>,
    models: BTreeMap<String, u64>,
    activity: Activity,
    /// By device, when its job began.
    job_starts: HashMap<Entity, f64>,
    /// The clock at the launch.
    origin: f64,
    /// The latest time that a device has reported.
    now: f64,
    has_launched: bool,
}

impl Mirror {
    pub fn new(status: Status, last_step: u64, origin: f64) -> Self {
        Self {
            base: Snapshot { format: FORMAT, status, last_step, process: Process::current(), ..Snapshot::default() },
            origin,
            now: origin,
            ..Self::default()
        }
    }

    pub fn apply(&mut self, note: Note) {
        match note {
            Note::Step(step) => {
                self.base.step = step;
                if !std::mem::replace(&mut self.has_launched, true) {
                    self.log(self.origin, self.origin, EventKind::Launch);
                }
                // A reader of this step alone has to know what it starts with.
                self.devices.values_mut().for_each(|device| device.sampled = None);
                self.sample(true);
            }
            Note::Device(entity, name, budget, limit) => {
                let index = self.devices.get_index_of(&entity).unwrap_or(self.devices.len());
                let device = self.devices.entry(entity).or_default();
                device.name = name;
                device.budget = budget;
                device.held.device = index;
                device.reserved_limit_bytes = limit.map(|limit| limit.0);
            }
            Note::Placed(entity, device, mut resource) => {
                let earlier = self.remove(entity).map(|earlier| earlier.device);
                let Some(index) = device.map_or(earlier, |device| self.devices.get_index_of(&device)) else { return };
                resource.device = index;
                *self.totals(&resource).entry(resource.kind.clone()).or_default() += resource.bytes;
                self.resources.insert(entity, resource);
            }
            Note::CopyLost(entity) => {
                self.resources.get_mut(&entity).into_iter().for_each(|resource| resource.copy = None)
            }
            Note::Gone(entity) => drop(self.remove(entity)),
            Note::Version(_, Some(model), version) => _ = self.models.insert(model, version),
            Note::Version(entity, None, version) => {
                self.resources.get_mut(&entity).into_iter().for_each(|resource| resource.weight_version = Some(version))
            }
            Note::Stage(ended) => self.end_stage(&ended),
            Note::Transfer(ended) => self.end_transfer(&ended),
            Note::Activity(activity) => {
                self.activity = activity;
                // A job's last stage may be a long one, such as generation.
                self.sample(self.activity.jobs.iter().all(|(.., job)| job.stages - job.finished_stages <= 1));
            }
            Note::Findings(findings) => self.base.health = findings,
            Note::Episodes(count, oldest) => {
                self.base.open_episodes = count;
                self.base.episodes = oldest;
            }
            Note::Ended(RunEnded { message, is_stopped, .. }) => {
                self.sample(true);
                let failure = message.as_ref().map(|_| if is_stopped { Status::Stopped } else { Status::Failed });
                self.base.status = failure.unwrap_or(if self.base.status == Status::Running {
                    Status::Finished
                } else {
                    self.base.status
                });
                self.base.message = message.as_deref().map(redact).or(self.base.message.take());
                self.activity = Activity::default();
            }
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        let devices = self.devices.iter().map(|(entity, watched)| Device {
            name: watched.name.clone(),
            capacity_bytes: watched.budget.device_bytes,
            used_bytes: watched.held.resident.values().sum(),
            bytes_by_kind: watched.held.resident.clone(),
            scratch_bytes: self
                .activity
                .jobs
                .iter()
                .filter(|(device, ..)| device == entity)
                .map(|(_, bytes, _)| bytes)
                .sum(),
            measured: watched.measured,
            reserved_bytes: watched.reserved_bytes,
            reserved_limit_bytes: watched.reserved_limit_bytes,
        });
        let host_bytes = self.devices.values().map(|device| device.budget.host_bytes).sum();
        let tiers = [(Location::Host, Some(host_bytes)), (Location::Disk, None)].map(|(location, capacity_bytes)| {
            let mut tier = Tier { location, capacity_bytes, ..Tier::default() };
            for resource in self
                .resources
                .values()
                .filter(|one| one.bytes > 0 && (one.location == location || one.copy == Some(location)))
            {
                *tier.bytes_by_kind.entry(resource.kind.clone()).or_default() += resource.bytes;
                tier.used_bytes += resource.bytes;
            }
            tier
        });
        let mut resources = Vec::from_iter(self.resources.values().cloned());
        resources.sort_by(|a, b| {
            (&a.model, &a.kind, a.name.len(), &a.name).cmp(&(&b.model, &b.kind, b.name.len(), &b.name))
        });
        Snapshot {
            waiting_for: self.activity.waiting_for.clone(),
            devices: devices.collect(),
            tiers: tiers.into(),
            models: self
                .models
                .iter()
                .map(|(name, &weight_version)| Model { name: name.clone(), weight_version })
                .collect(),
            resources,
            jobs: self
                .activity
                .jobs
                .iter()
                .map(|(device, _, job)| Job { device: self.devices.get_index_of(device), ..job.clone() })
                .collect(),
            ..self.base.clone()
        }
    }

    fn totals(&mut self, resource: &Resource) -> &mut BTreeMap<String, u64> {
        let held = &mut self.devices[resource.device].held;
        if resource.location == Location::Device { &mut held.resident } else { &mut held.offloaded }
    }

    fn remove(&mut self, entity: Entity) -> Option<Resource> {
        let resource = self.resources.remove(&entity)?;
        let totals = self.totals(&resource);
        totals.get_mut(&resource.kind).into_iter().for_each(|bytes| *bytes -= resource.bytes);
        totals.retain(|_, bytes| *bytes > 0);
        Some(resource)
    }

    fn end_stage(
        &mut self,
        &StageEnded { device: entity, phase, is_first, is_last, ref span, allocated_bytes, reserved_bytes }: &StageEnded,
    ) {
        let device = self.devices.get_index_of(&entity);
        if is_first {
            self.job_starts.insert(entity, span.start);
        }
        // A simulated host has no clock of its own.
        if is_last && (device.is_some() || self.base.status == Status::Running) {
            self.log(
                self.job_starts.get(&entity).copied().unwrap_or(span.start),
                span.end,
                EventKind::Job { phase: phase.into(), device },
            );
        }
        let Some(watched) = self.devices.get_mut(&entity) else { return };
        let listed_bytes = watched.held.resident.values().sum();
        watched.measured =
            allocated_bytes.map(|allocated_bytes| Measurement { allocated_bytes, listed_bytes }).or(watched.measured);
        watched.reserved_bytes = reserved_bytes;
        self.now = self.now.max(span.end);
        self.sample(is_first || is_last);
    }

    fn end_transfer(&mut self, TransferEnded { transfer, span, .. }: &TransferEnded) {
        // The transfer before has had its effect by now, and this one has not.
        self.sample(false);
        self.now = self.now.max(span.end);
        let Some(resource) = self.resources.get(&transfer.resource).filter(|resource| resource.bytes > 0) else {
            return;
        };
        let (from, to) = match (transfer.movement, resource.copy) {
            (Movement::Store(tier), _) => (Location::Device, location(tier)),
            (Movement::Drop, Some(copy)) => (Location::Device, copy),
            (Movement::Load(tier), _) => (location(tier), Location::Device),
            (Movement::Stream, _) => (resource.location, Location::Checkpoint),
            _ => return,
        };
        let (reason, wanted_bytes) = match transfer.cause {
            Cause::Room(phase, bytes) => (format!("{phase} needs"), Some(bytes)),
            Cause::Use(_) if to == Location::Checkpoint => ("the run is being saved".into(), None),
            Cause::Use(phase) => (format!("{phase} uses it"), None),
            Cause::Fetch(phase) => (format!("{phase} streams it from there"), None),
            Cause::Claim => ("the next job will use it".into(), None),
            Cause::RoomForClaim(bytes) => ("the next job needs".into(), Some(bytes)),
            Cause::Pinning => ("it is kept offloaded".into(), None),
            _ => return,
        };
        let Resource { kind, model, name, bytes, device, .. } = resource.clone();
        let moved = Move {
            kind,
            model,
            names: vec![name],
            bytes,
            device,
            from,
            to,
            is_copied: transfer.movement != Movement::Drop,
            reason,
            wanted_bytes,
            step: None,
        };
        merge_moves(&mut self.base.moves, Move { step: Some(self.base.step), ..moved.clone() });
        self.base.moves.drain(..self.base.moves.len().saturating_sub(RECENT_MOVES));
        self.log(span.start, span.end, EventKind::Move(moved));
    }

    /// Logs what each device holds, if that has changed.
    fn sample(&mut self, is_urgent: bool) {
        for index in 0..self.devices.len() {
            let DeviceState { held, sampled, .. } = &mut self.devices[index];
            let now = self.now;
            if sampled
                .as_ref()
                .is_none_or(|(time, earlier)| (is_urgent || now - time >= SAMPLE_SECONDS) && earlier != held)
            {
                let held = sampled.insert((now, held.clone())).1.clone();
                self.log(now, now, EventKind::Memory(held));
            }
        }
    }

    fn log(&mut self, start: f64, end: f64, what: EventKind) {
        let [start, end] = [start, end].map(|time| ((time - self.origin) * 1e6).round() / 1e6);
        self.events.push(Event { step: self.base.step, start, end, what });
    }
}

pub(super) fn location(tier: tidepool_api::world::Tier) -> Location {
    if tier == tidepool_api::world::Tier::Host { Location::Host } else { Location::Disk }
}

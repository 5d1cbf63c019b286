//! The state of a run at one moment. Within a format, fields are only ever added.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use tidepool_config::ByteSize;

use crate::location::Location;
use crate::{Move, Process};

/// The version of the snapshot and of the events beside it.
pub const FORMAT: u32 = 1;

/// The state of a run at one moment, as `inspect/snapshot.json` holds it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    /// The [`FORMAT`] of the program that wrote the snapshot.
    pub format: u32,
    /// How the run stands.
    pub status: Status,
    /// Why the run stopped or failed.
    pub message: Option<String>,
    /// The ways in which the run is failing to learn, each with what to try.
    pub health: Vec<String>,
    /// The process that wrote the snapshot.
    pub process: Process,
    /// When the snapshot was written, in seconds since 1970.
    pub written_at: f64,
    /// The step in progress, or the last.
    pub step: u64,
    /// The step that the run is to end with.
    pub last_step: u64,
    /// What the step in progress is waiting for.
    pub waiting_for: Option<String>,
    /// How many ranks publish a snapshot. A reader merges them, and each rank is one device.
    pub ranks: usize,
    /// The devices that compute.
    pub devices: Vec<Device>,
    /// Host memory and the disk.
    pub tiers: Vec<Tier>,
    /// The policy, and any other models of the run.
    pub models: Vec<Model>,
    /// Everything that has contents.
    pub resources: Vec<Resource>,
    /// The queue, oldest first.
    pub jobs: Vec<Job>,
    /// How many episodes are being played.
    pub open_episodes: usize,
    /// Those of them that have been open longest, oldest first.
    pub episodes: Vec<Episode>,
    /// The latest moves, merged, oldest first.
    pub moves: Vec<Move>,
}

/// How a run stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Its process is alive.
    Running,
    /// The run reached its last step.
    Finished,
    /// The run was asked to stop, and can be resumed.
    Stopped,
    /// The run ended with an error.
    Failed,
    /// Its process is gone, and said nothing. Only a reader can tell.
    Crashed,
    /// The run is only a simulation, by `tidepool plan`.
    Simulated,
    /// The run has published no snapshot.
    #[default]
    #[serde(other)]
    Unknown,
}

/// A device, and how full it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    /// The device's name, such as `CPU`.
    pub name: String,
    /// What its tensors may take.
    pub capacity_bytes: u64,
    /// The sum of its resources.
    pub used_bytes: u64,
    /// The used bytes, by kind of resource.
    pub bytes_by_kind: BTreeMap<String, u64>,
    /// What the running stage expects to take beside the resources.
    pub scratch_bytes: u64,
    /// The latest check against the allocator.
    pub measured: Option<Measurement>,
    /// On a GPU, what the allocator had taken from the driver after the latest stage, with its gaps and its cache.
    pub reserved_bytes: Option<u64>,
    /// The most that a GPU's allocator may reserve.
    pub reserved_limit_bytes: Option<u64>,
}

impl Device {
    /// The reserved memory, such as `70 GiB of 75 GiB`. A CPU, a plan and an older snapshot have none.
    pub(crate) fn describe_reserved(&self) -> Option<String> {
        let reserved = ByteSize(self.reserved_bytes?);
        Some(match self.reserved_limit_bytes {
            Some(limit) => format!("{reserved} of {}", ByteSize(limit)),
            None => reserved.to_string(),
        })
    }
}

/// Two counts of one moment, between stages and with no transfer under way.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// What the allocator had given out.
    pub allocated_bytes: u64,
    /// The sum of the resources.
    pub listed_bytes: u64,
}

/// A place below the devices. It counts the copies of what is also on a device.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tier {
    /// Which place this is.
    pub location: Location,
    /// Its budget. The disk has none.
    pub capacity_bytes: Option<u64>,
    /// The bytes that it holds.
    pub used_bytes: u64,
    /// The used bytes, by kind of resource.
    pub bytes_by_kind: BTreeMap<String, u64>,
}

/// A model of the run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Model {
    /// The model's role, such as `policy`.
    pub name: String,
    /// How many updates it has had.
    pub weight_version: u64,
}

/// Something that takes memory.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Resource {
    /// The resource's kind, such as `optimizer_state`.
    pub kind: String,
    /// The model that it belongs to, if any.
    pub model: Option<String>,
    /// The resource's name, such as `layer 12`.
    pub name: String,
    /// The resource's size.
    pub bytes: u64,
    /// Where the resource is.
    pub location: Location,
    /// The index of its device, even while it is offloaded.
    pub device: usize,
    /// Where it also is, while it is on the device.
    pub copy: Option<Location>,
    /// The version of the weights that it holds, or that it was computed with.
    pub weight_version: Option<u64>,
}

/// A job that has not ended.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// The job's phase, such as `generate`.
    pub phase: String,
    /// The index of the job's device, or `None` for the host.
    pub device: Option<usize>,
    /// The name of the job's next stage.
    pub stage: String,
    /// How many stages have ended.
    pub finished_stages: usize,
    /// How many stages the job has.
    pub stages: usize,
    /// What keeps the job from running, or `None` if it is running.
    pub waiting_for: Option<String>,
}

/// An episode that is being played.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Episode {
    /// Its prompt's index in the round.
    pub group: usize,
    /// Its index in that group.
    pub member: usize,
    /// When it began, in seconds since 1970.
    pub opened_at: f64,
    /// How many completions it has had.
    pub calls: usize,
    /// The tokens of those.
    pub tokens: usize,
    /// Whether it waits for the policy, and not for the agent or the environment.
    pub is_generating: bool,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Snapshot {
    /// One line on how the run stands.
    pub fn headline(&self) -> String {
        let Self { status, step, last_step, .. } = self;
        match (status, &self.waiting_for, &self.message) {
            (Status::Unknown, ..) => format!("unknown at step {step}: the run has published no snapshot"),
            (Status::Running, ..) if self.devices.is_empty() => {
                format!("running at step {step}, with nothing published: it is setting up, or `log.inspect` is off")
            }
            (Status::Running, Some(cause), _) => format!("running step {step} of {last_step}, waiting for {cause}"),
            (Status::Crashed, cause, _) => {
                let during = cause.as_ref().map(|cause| format!(", last seen waiting for {cause}")).unwrap_or_default();
                format!("crashed in step {step} of {last_step}{during}")
            }
            (_, _, Some(message)) => {
                format!("{status} at step {step} of {last_step}: {}", message.lines().next().unwrap_or_default())
            }
            _ => format!("{status}, step {step} of {last_step}"),
        }
    }

    /// What `job` is doing, or was doing when the run was last seen.
    pub(crate) fn job_state(&self, job: &Job) -> String {
        let tense = if self.status == Status::Running { "" } else { "was " };
        match &job.waiting_for {
            Some(cause) => format!("{tense}waiting for {cause}"),
            None => format!("{tense}running {}", job.stage),
        }
    }

    /// What a job's or a resource's device index stands for.
    pub(crate) fn device_name(&self, device: Option<usize>) -> String {
        match device.map(|index| (index, self.devices.get(index))) {
            None => "host".into(),
            Some((_, Some(device))) if self.devices.len() == 1 => device.name.clone(),
            Some((index, device)) => format!("{} {index}", device.map_or("device", |device| &device.name)),
        }
    }

    /// Each device and tier: its name, its capacity if it has one, and its bytes by kind.
    pub(crate) fn places(&self) -> Vec<(String, Option<u64>, &BTreeMap<String, u64>)> {
        let devices = self
            .devices
            .iter()
            .enumerate()
            .map(|(index, one)| (self.device_name(Some(index)), Some(one.capacity_bytes), &one.bytes_by_kind));
        let tiers = self.tiers.iter().filter(|tier| tier.capacity_bytes != Some(0));
        devices.chain(tiers.map(|tier| (tier.location.to_string(), tier.capacity_bytes, &tier.bytes_by_kind))).collect()
    }
}

//! The lines of `inspect/events.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Location;

/// Something that happened in a step. Times are seconds since the launch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    /// The step. It comes first, so that a reader can skip a line without parsing it.
    pub step: u64,
    /// When the event began.
    pub start: f64,
    /// When the event ended.
    pub end: f64,
    /// What happened.
    #[serde(flatten)]
    pub what: EventKind,
}

/// The kinds of event.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum EventKind {
    /// A process started, with this step. Whatever an earlier one logged of later steps is void.
    Launch,
    /// A job ran.
    Job {
        /// The job's phase, such as `generate`.
        phase: String,
        /// The index of the job's device, or `None` for the host.
        device: Option<usize>,
    },
    /// A resource moved.
    Move(Move),
    /// What a device and the tiers below it held from then on.
    Memory(MemoryByKind),
}

/// The bytes of one device's resources, by their kind.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryByKind {
    /// The device's index.
    pub device: usize,
    /// The bytes that are on the device.
    pub resident: BTreeMap<String, u64>,
    /// The bytes that are only in host memory or on disk.
    pub offloaded: BTreeMap<String, u64>,
}

/// One resource, or several alike, going from one place to another.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Move {
    /// The resources' kind.
    pub kind: String,
    /// The model that the resources belong to, if any.
    pub model: Option<String>,
    /// The name of each resource.
    pub names: Vec<String>,
    /// The size of all the resources together.
    pub bytes: u64,
    /// The index of the resources' device.
    pub device: usize,
    /// Where the resources were.
    pub from: Location,
    /// Where the resources went.
    pub to: Location,
    /// Whether bytes were written. None are if the destination had a copy already.
    pub is_copied: bool,
    /// Why placement moved them.
    pub reason: String,
    /// The bytes that the reason calls for, if it is a lack of room.
    pub wanted_bytes: Option<u64>,
    /// In a snapshot, the step of the move. An event has its own.
    #[serde(rename = "in_step", skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
}

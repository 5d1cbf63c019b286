//! The lines of `inspect/events.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Location;

/// Something that happened in a step. Times are seconds since the launch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    /// The step. It comes first, so that a reader can skip a line without parsing it.
    pub step: u64,
    /// When it began.
    pub start: f64,
    /// When it ended.
    pub end: f64,
    /// What it was.
    #[serde(flatten)]
    pub what: Happening,
}

/// The kinds of event.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Happening {
    /// A process started, with this step. Whatever an earlier one logged of later steps is void.
    Launch,
    /// A job ran.
    Job {
        /// Such as `generate`.
        phase: String,
        /// The index of its device. None is the host.
        device: Option<usize>,
    },
    /// A resource moved.
    Move(Move),
    /// What a device and the tiers below it held from then on.
    Memory(Holdings),
}

/// Bytes by kind.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holdings {
    /// The device's index.
    pub device: usize,
    /// On it.
    pub resident: BTreeMap<String, u64>,
    /// Only in host memory or on disk.
    pub offloaded: BTreeMap<String, u64>,
}

/// One resource, or several alike, going from one place to another.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Move {
    /// The resources' kind.
    pub kind: String,
    /// Their model.
    pub model: Option<String>,
    /// Their names.
    pub names: Vec<String>,
    /// Their size together.
    pub bytes: u64,
    /// The index of their device.
    pub device: usize,
    /// Where they were.
    pub from: Location,
    /// Where they went.
    pub to: Location,
    /// False if a copy was there already, so that nothing was written.
    pub is_copied: bool,
    /// Why.
    pub reason: String,
    /// The bytes that the reason calls for, if it is a lack of room.
    pub wanted_bytes: Option<u64>,
    /// In a snapshot, the step of the move. An event has its own.
    #[serde(rename = "in_step", skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
}

//! How resources move between a device and the tiers below it.

use std::fmt;

use bevy_ecs::prelude::*;

use crate::{Access, ResourceUse};

/// Where a device puts what it has no room for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// Main memory.
    Host,
    /// A spill file.
    Disk,
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Host { "host" } else { "disk" })
    }
}

/// One move of one resource. A device makes its transfers one at a time, in order, beside its stages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer {
    /// The resource that moves.
    pub resource: Entity,
    /// The size of the resource.
    pub bytes: u64,
    /// What is done with the resource.
    pub movement: Movement,
    /// Why the resource moves.
    pub cause: Cause,
}

/// Why something moves. A phase is that of the job whose stage it is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A stage of this phase needs room for this many more bytes.
    Room(&'static str, u64),
    /// A stage of this phase uses it.
    Use(&'static str),
    /// A stage of this phase fetches it from a lower tier, a part at a time.
    Fetch(&'static str),
    /// It is claimed for the next job.
    Claim,
    /// A resource that is claimed for the next job needs this many bytes.
    RoomForClaim(u64),
    /// Its kind is kept offloaded.
    Pinning,
    /// Its copy is about to be out of date.
    Obsolete,
    /// Its entity has been despawned.
    Despawned,
}

/// The kinds of transfer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Movement {
    /// Writes it to the tier, and frees it on the device.
    Store(Tier),
    /// Frees it on the device. Either a clean copy is below, or it is no longer wanted.
    Drop,
    /// Reads it from the tier, which keeps its copy.
    Load(Tier),
    /// Discards its copy in a lower tier.
    Forget,
    /// Sends its bytes to the sink that the stage before gave for it, and leaves it where it is.
    Stream,
}

impl Transfer {
    /// What it adds to the bytes on the device.
    pub fn growth(&self) -> i128 {
        match self.movement {
            Movement::Store(_) | Movement::Drop => -i128::from(self.bytes),
            Movement::Load(_) => self.bytes.into(),
            Movement::Forget | Movement::Stream => 0,
        }
    }

    /// Whether a stage with `need` must wait until it has ended.
    pub fn holds_up(&self, need: &ResourceUse) -> bool {
        let is_in_the_way = match self.movement {
            Movement::Forget => need.access == Access::Fetch,
            Movement::Stream => need.access.changes(),
            _ => need.access != Access::Stream,
        };
        is_in_the_way && need.resource == self.resource
    }

    /// The tier that it reads or writes, if it copies anything.
    pub fn tier(&self) -> Option<Tier> {
        match self.movement {
            Movement::Store(tier) | Movement::Load(tier) => Some(tier),
            Movement::Drop | Movement::Forget | Movement::Stream => None,
        }
    }
}

/// The transfers around one stage, which meet its needs or those of later stages.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Placement {
    /// The transfers that start when the stage before has ended.
    pub before: Vec<Transfer>,
    /// How many of all the device's transfers must have ended before the stage starts. The rest overlap it.
    pub awaited: u64,
    /// The transfers that start when this stage has ended, if no stage follows it yet.
    pub after: Vec<Transfer>,
}

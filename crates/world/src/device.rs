//! The entities that run jobs.

use bevy_ecs::prelude::*;

/// Runs the stages sent to it, one at a time and in order.
#[derive(Component, Debug, Default)]
#[require(InFlight, Budget)]
#[non_exhaustive]
pub struct Device;

/// Marks the device that does work on plain data, such as tokenising and rewards, so that no tick has to.
#[derive(Component, Debug, Default)]
#[require(Device)]
pub struct Host;

/// How many stages a device has been sent and has not finished.
#[derive(Component, Debug, Default)]
pub struct InFlight(pub usize);

/// What a device's resources and scratch may take. The disk below has no limit but its own.
#[derive(Component, Debug, Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    /// The limit on the device itself.
    pub device_bytes: u64,
    /// The limit on what is offloaded to main memory.
    pub host_bytes: u64,
}

/// On a GPU: the most that its allocator may reserve. Its [`Budget`] is the part of this that tensors may take.
#[derive(Component, Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReservedLimit(pub u64);

/// The default budget has no limit on the device, and no host tier.
impl Default for Budget {
    fn default() -> Self {
        Self { device_bytes: u64::MAX, host_bytes: 0 }
    }
}

//! The entities that run jobs.

use bevy_ecs::prelude::*;

/// Runs the stages sent to it, one at a time and in order.
#[derive(Component, Debug, Default)]
#[require(InFlight)]
#[non_exhaustive]
pub struct Device;

/// Marks the device that does work on plain data, such as tokenising and rewards, so that no tick has to.
#[derive(Component, Debug, Default)]
#[require(Device)]
pub struct Host;

/// How many stages a device has been sent and has not finished.
#[derive(Component, Debug, Default)]
pub struct InFlight(pub usize);

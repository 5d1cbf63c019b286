//! The user's say in placement: kinds of resource that never leave the device, and kinds that always do.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::world::{Footprint, Pinning, TickSystems};

/// Gives a [`Pinning`] to each new resource of the named kinds.
#[derive(Resource, Debug, Clone, Default)]
pub struct OffloadPlugin {
    /// The kinds that stay on the device.
    pub pinned: Vec<String>,
    /// The kinds that go to the host, or to disk if that is full, whenever they are not in use.
    pub offloaded: Vec<String>,
}

impl Plugin for OffloadPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, pin_new_resources.in_set(TickSystems::Claim));
    }
}

fn pin_new_resources(
    mut commands: Commands,
    settings: Res<OffloadPlugin>,
    resources: Query<(Entity, &Footprint), Added<Footprint>>,
) {
    for (resource, footprint) in resources.iter().filter(|(_, footprint)| footprint.bytes > 0) {
        for (kinds, pinning) in [(&settings.pinned, Pinning::OnDevice), (&settings.offloaded, Pinning::Offloaded)] {
            if kinds.iter().any(|kind| kind == footprint.kind.0) {
                commands.entity(resource).insert(pinning);
            }
        }
    }
}

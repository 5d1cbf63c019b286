//! Generating and training in turn on one device.
//!
//! Both read the same weights, so there is nothing to copy between them. With those weights always claimed, what swaps
//! is the KV cache for training state: as much of that as the cache displaces, and no more.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::model::Model;
use tidepool_api::world::{Claim, TickSystems};

use crate::pipeline::roles::Policy;

/// Keeps the policy's weights claimed for whichever phase comes next.
#[derive(Debug, Default)]
pub struct ColocatePlugin;

impl Plugin for ColocatePlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, claim_shared_weights.in_set(TickSystems::Claim));
    }
}

fn claim_shared_weights(mut commands: Commands, policies: Query<&Model, (With<Policy>, Added<Model>)>) {
    for shard in policies.iter().flat_map(Model::all_resources) {
        commands.entity(shard).insert(Claim::Next);
    }
}

//! The frozen model that a KL loss compares with.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_model::{Model, Network, WeightFiles};
use tidepool_world::{AdvanceSystems, Device, Host, Job, PartOf, Step};

/// The phase in which the reference is created.
pub(crate) const LOAD_REFERENCE: &str = "load_reference";

/// Marks the frozen reference model.
#[derive(Component, Debug)]
pub struct Reference;

/// Loads the reference in step 0. A run whose loss does not use one leaves this plugin out.
#[derive(Resource, Debug, Clone)]
pub struct ReferencePlugin {
    /// What it computes.
    pub network: Arc<Network>,
    /// Its weights.
    pub files: Arc<WeightFiles>,
}

impl Plugin for ReferencePlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, load_reference.in_set(AdvanceSystems::Models));
    }
}

fn load_reference(
    mut commands: Commands,
    settings: Res<ReferencePlugin>,
    opened: Single<(Entity, &Step), Added<Step>>,
    device: Single<Entity, (With<Device>, Without<Host>)>,
) {
    let (step, Step { number: 0, .. }) = *opened else { return };
    let reference = commands.spawn((Name::new("reference"), Reference)).id();
    let (model, loads) = Model::spawn(&mut commands, reference, &settings.network, &settings.files, *device);
    commands.spawn((Job::new(LOAD_REFERENCE, *device, loads), PartOf(step)));
    commands.entity(reference).insert(model);
}

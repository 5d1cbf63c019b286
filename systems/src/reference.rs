//! The frozen model that a KL loss compares with.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_model::{Blueprint, Model};
use tidepool_world::{AdvanceSystems, Job, PartOf, Step};

use crate::Policy;
use crate::policy::load_policy;

/// The phase in which the reference is created.
pub(crate) const LOAD_REFERENCE: &str = "load_reference";

/// Marks the frozen reference model.
#[derive(Component, Debug)]
pub struct Reference;

/// Loads the reference in the first step. A run whose loss does not use one leaves this plugin out.
#[derive(Resource, Debug, Clone)]
pub struct ReferencePlugin {
    /// The policy as it was before step 1. Under LoRA it shares the policy's frozen weights.
    pub blueprint: Blueprint,
}

impl Plugin for ReferencePlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, load_reference.after(load_policy).in_set(AdvanceSystems::Models));
    }
}

fn load_reference(
    mut commands: Commands,
    settings: Res<ReferencePlugin>,
    opened: Single<(Entity, &Step), Added<Step>>,
    policy: Single<&Model, With<Policy>>,
) {
    let (step, Step { is_first: true, .. }) = *opened else { return };
    let reference = commands.spawn((Name::new("reference"), Reference)).id();
    let shared = policy.adapters.is_some().then(|| policy.weights.clone());
    let (model, loads) = Model::spawn(&mut commands, reference, &settings.blueprint, policy.device, shared);
    commands.spawn((Job::new(LOAD_REFERENCE, policy.device, loads), PartOf(step)));
    commands.entity(reference).insert(model);
}

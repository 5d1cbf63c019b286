//! The model being trained.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_config as config;
use tidepool_model::{Blueprint, Model};
use tidepool_train::Optimizer;
use tidepool_world::{AdvanceSystems, Device, Host, Job, PartOf, Step};

/// The phase in which the policy and its optimizer are created.
pub(crate) const LOAD_POLICY: &str = "load_policy";

/// Marks the model that generates and is trained.
#[derive(Component, Debug)]
pub struct Policy;

impl Policy {
    /// Its entity's name, and its folder in a checkpoint.
    pub const NAME: &str = "policy";
}

/// Loads the policy in the first step, and registers the kernels that run models.
#[derive(Resource, Debug, Clone)]
pub struct PolicyPlugin {
    /// What it is.
    pub blueprint: Blueprint,
    /// How it is updated.
    pub optimizer: config::Optimizer,
}

impl Plugin for PolicyPlugin {
    fn build(&self, app: &mut App) {
        tidepool_model::register_kernels(app);
        tidepool_train::register_kernels(app);
        app.insert_resource(self.clone()).add_systems(Update, load_policy.in_set(AdvanceSystems::Models));
    }
}

pub(crate) fn load_policy(
    mut commands: Commands,
    settings: Res<PolicyPlugin>,
    opened: Single<(Entity, &Step), Added<Step>>,
    device: Single<Entity, (With<Device>, Without<Host>)>,
) {
    let (step, Step { is_first: true, .. }) = *opened else { return };
    let policy = commands.spawn((Name::new(Policy::NAME), Policy)).id();
    let (model, loads) = Model::spawn(&mut commands, policy, &settings.blueprint, *device, None);
    let (optimizer, creations) =
        Optimizer::spawn(&mut commands, policy, &model, &settings.blueprint.origin, settings.optimizer.clone());
    optimizer.save_as(&mut commands, &model, Policy::NAME);
    commands.spawn((Job::new(LOAD_POLICY, *device, loads.into_iter().chain(creations)), PartOf(step)));
    commands.entity(policy).insert((model, optimizer));
}

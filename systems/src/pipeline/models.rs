//! Loads each model of a run. What a model then does follows from its components, not from its role.

use std::marker::PhantomData;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::model::{Blueprint, Model};
use tidepool_api::train::{Optimizer, ResolvedOptimizer};
use tidepool_api::world::{AdvanceSystems, Cadence, Device, Host, Job, PartOf, Step};

use super::mini_batches::TrainingSettings;
use super::roles::{Policy, Role};
use super::scoring::Scorer;

/// Loads the model of role `R` in the first step.
#[derive(Resource, Clone)]
pub struct ModelPlugin<R: Role> {
    /// The model's network, first weights and ranks.
    pub blueprint: Blueprint,
    /// Whether it computes with the policy's frozen weights.
    pub shares_weights: bool,
    /// Whether it has the policy's image encoder, which it then shares if that is frozen.
    pub shares_encoder: bool,
    /// The columns that its forward pass can fill.
    pub scorer: Scorer,
    /// The model's optimizer and loss, if it is trained.
    pub training: Option<(ResolvedOptimizer, TrainingSettings)>,
    /// The marker that the model's entity gets.
    pub role: PhantomData<R>,
}

impl<R: Role + Clone> Plugin for ModelPlugin<R> {
    fn build(&self, app: &mut App) {
        let load = load_model::<R>.in_set(AdvanceSystems::Models);
        if R::NAME == Policy::NAME {
            tidepool_api::model::register_kernels(app);
            tidepool_api::train::register_kernels(app);
            app.add_systems(Update, (load, forget_image_features.in_set(AdvanceSystems::Models)));
        } else {
            app.add_systems(Update, load.after(load_model::<Policy>));
        }
        app.insert_resource(self.clone());
    }
}

fn load_model<R: Role>(
    mut commands: Commands,
    settings: Res<ModelPlugin<R>>,
    opened: Single<(Entity, &Step), Added<Step>>,
    device: Single<Entity, (With<Device>, Without<Host>)>,
    policy: Option<Single<&Model, With<Policy>>>,
) {
    let (step, Step { is_first: true, .. }) = *opened else { return };
    let owner = commands.spawn((Name::new(R::NAME), R::default(), settings.scorer.clone())).id();
    let policy = policy.map(Single::into_inner);
    let weights_owner = policy.filter(|_| settings.shares_weights);
    let encoder = policy.filter(|_| settings.shares_encoder).and_then(|policy| policy.frozen_encoder.as_ref());
    let (model, mut stages) =
        Model::spawn_with_encoder(&mut commands, owner, &settings.blueprint, *device, weights_owner, encoder);
    if let Some((resolved, training)) = settings.training.clone() {
        let (optimizer, creations) =
            Optimizer::spawn(&mut commands, owner, &model, &settings.blueprint.weight_source, &resolved);
        optimizer.save_as(&mut commands, &model, R::NAME);
        stages.extend(creations);
        commands.entity(owner).insert((optimizer, training));
    }
    commands.spawn((Job::new(R::LOAD_PHASE, *device, stages).cadence(Cadence::Once), PartOf(step)));
    commands.entity(owner).insert(model);
}

/// A step keeps the features of its images for all its passes, and the next step has other images.
fn forget_image_features(_opened: Single<(), Added<Step>>, models: Query<&Model>) {
    for encoder in models.iter().filter_map(|model| model.frozen_encoder.as_ref()) {
        encoder.features.clear();
    }
}

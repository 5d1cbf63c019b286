//! The plugin that keeps a model generating. Its world has one job, which lasts until the weights are replaced.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use crossbeam_channel::Sender;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{Blueprint, Model};
use tidepool_rollout::{Demand, Engine, Generation, Sampling};
use tidepool_systems::{Policy, Role};
use tidepool_world::{AdvanceSystems, Device, Host, Job, PartOf, Stage, Step, WeightVersion};

use super::driver::Driver;
use super::limits::ServiceLimits;
use super::weight_update::{WeightUpdate, replace_weights};

/// Loads a model, and has `driver` generate with it until the service is dropped.
#[derive(Resource, Clone)]
pub(super) struct ServingPlugin {
    pub blueprint: Blueprint,
    pub limits: ServiceLimits,
    pub driver: Arc<Driver>,
    /// Is told when the engine is ready for completions.
    pub ready: Sender<()>,
}

/// Keeps the step open between jobs.
#[derive(Component)]
struct Serving;

/// Generation has ended: for these new weights, or for good if there are none.
#[derive(Component)]
struct Paused(Option<WeightUpdate>);

impl Plugin for ServingPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .register_kernel(replace_weights)
            .add_systems(Update, (load_and_generate, update_or_end).in_set(AdvanceSystems::Models));
    }
}

fn load_and_generate(
    mut commands: Commands,
    settings: Res<ServingPlugin>,
    step: Single<Entity, Added<Step>>,
    device: Single<Entity, (With<Device>, Without<Host>)>,
) {
    let owner = commands.spawn((Name::new(Policy::NAME), Policy)).id();
    let (model, loads) = Model::spawn(&mut commands, owner, &settings.blueprint, *device, None);
    let serving = commands.spawn((Serving, PartOf(*step))).id();
    settings.spawn_job(&mut commands, &model, loads, serving);
    commands.entity(owner).insert(model);
}

fn update_or_end(
    mut commands: Commands,
    settings: Res<ServingPlugin>,
    paused: Single<(Entity, &Paused)>,
    model: Single<&Model>,
) {
    match *paused {
        (serving, Paused(Some(update))) => {
            commands.entity(serving).remove::<Paused>();
            settings.spawn_job(&mut commands, &model, vec![update.stage(&model)], serving);
        }
        (serving, Paused(None)) => commands.entity(serving).despawn(),
    }
}

impl ServingPlugin {
    /// Spawns the job that runs `loads` and then generates. When it ends, `serving` gains [`Paused`].
    fn spawn_job(&self, commands: &mut Commands, model: &Model, loads: Vec<Stage>, serving: Entity) {
        let driver = self.driver.clone();
        let ready = self.ready.clone();
        let drive = Arc::new(move |engine: &mut Engine<'_>, context: &mut StageContext<'_>| {
            let _ = ready.try_send(());
            driver.drive(engine, context).map(|update| context.output(Paused(update)))
        });
        // Any number of requests may come, so only the limits bound the engine.
        let demand = Demand {
            tokens: usize::MAX >> 32,
            given_tokens: usize::MAX,
            longest: self.limits.context,
            completions: usize::MAX,
        };
        let generation = Generation {
            model: model.clone(),
            driver: drive,
            demand,
            awaited: demand,
            sampling: Sampling::costliest(1),
            limits: self.limits.engine,
            recorded_routes: None,
            keeps_image_features: false,
            image_flops: 0,
        };
        let stages = loads.into_iter().chain(generation.stages(commands, WeightVersion::default()));
        commands.spawn(Job::new("generate", model.device, stages).about(serving));
    }
}

//! Pushes the policy to an engine that has weights of its own: at the start, and before a step that is due becomes
//! whole.

pub(crate) mod ranks;
mod send;
pub(crate) mod server;
pub(crate) mod settings;

use bevy_app::{App, Plugin, Startup, Update};
use bevy_ecs::prelude::*;
use tidepool_api::model::Model;
use tidepool_api::world::{AdvanceSystems, Job, PartOf, Step, Stop, Trained, WeightVersion};

use self::server::ServerPlugin;
use self::settings::{PushPlugin, RemoteEngine};
use crate::pipeline::evaluate::EvaluatePlugin;
use crate::pipeline::roles::Policy;
use crate::pipeline::scoring::Scorer;

impl Plugin for PushPlugin {
    fn build(&self, app: &mut App) {
        send::register_kernels(app, self.clone());
        ranks::register_kernels(app);
        let spawn_engine = |mut commands: Commands| {
            commands.spawn((Name::new("engine"), RemoteEngine::default()));
        };
        app.insert_resource(self.clone())
            .add_systems(Startup, spawn_engine)
            // After any plugin that changes the weights of a trained step.
            .add_systems(Update, (push_weights, follow_engine).in_set(AdvanceSystems::Retire));
    }
}

fn push_weights(
    mut commands: Commands,
    settings: Res<PushPlugin>,
    evaluation: Option<Res<EvaluatePlugin>>,
    step: Single<(Entity, &Step, Option<Ref<Trained>>)>,
    server: Option<Res<ServerPlugin>>,
    stop: Res<Stop>,
    policy: Single<(Ref<Model>, &WeightVersion, &Scorer), With<Policy>>,
    mut engine: Single<(Entity, &mut RemoteEngine)>,
) {
    let (entity, step, trained) = step.into_inner();
    let (model, version, scorer) = policy.into_inner();
    let is_due = step.number.is_multiple_of(settings.settings.every_steps)
        || step.is_last
        || evaluation.is_some_and(|evaluation| evaluation.is_due(step));
    let version = match trained {
        _ if step.is_first && model.is_added() => settings.first_version,
        Some(trained) if !step.is_first && trained.is_added() && is_due => version.0,
        _ => return,
    };
    let probe = server.as_ref().map(|server| server.probe_stages(&mut commands, &model, scorer, entity));
    let stop = server.map(|_| stop.clone());
    let stages = match model.mesh.trains() {
        true => send::stages(&mut commands, &settings, &model, version, stop),
        false => ranks::receiving_stages(&mut commands, &model, settings.settings.bucket.0),
    };
    let stages = probe.into_iter().flatten().chain(stages);
    engine.1.step = step.number;
    commands.spawn((Job::new("push", model.device, stages).about(engine.0), PartOf(entity)));
}

/// On a rank that only generates, the policy is the engine.
fn follow_engine(
    mut commands: Commands,
    pushed: Single<&WeightVersion, (With<RemoteEngine>, Changed<WeightVersion>)>,
    policy: Single<(Entity, &Model), With<Policy>>,
) {
    let (entity, model) = *policy;
    for changed in model.trained().entities().chain([entity]).filter(|_| !model.mesh.trains()) {
        commands.entity(changed).insert(**pushed);
    }
}

//! An exponential moving average of the policy's weights: `plugins: {"ema": (decay: 0.99)}`.

use serde::{Deserialize, Serialize};
use tidepool::anyhow::ensure;
use tidepool::prelude::*;

#[derive(Resource, Clone, Serialize, Deserialize)]
struct Ema {
    decay: f64,
}

/// On one shard of the average: the weights that it follows.
#[derive(Component)]
struct Follows(Entity);

/// What a stage is to do. With no decay, it makes the first copy.
struct Blend {
    average: Entity,
    weights: Entity,
    decay: Option<f64>,
}

impl Plugin for Ema {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .register_kernel(blend)
            .add_systems(Update, (create_average, update_average).in_set(AdvanceSystems::Record));
    }
}

fn create_average(
    mut commands: Commands,
    policy: Single<(Entity, &Model, &Optimizer), Added<Policy>>,
    step: Single<Entity, With<Step>>,
    saved: Query<&Saved>,
) {
    let (owner, model, optimizer) = *policy;
    let mut stages = Vec::new();
    for (shard, weights) in optimizer.master_weights.iter() {
        let Ok(saved) = saved.get(weights).map(|saved| saved.in_file("ema.safetensors")) else { continue };
        let footprint = Footprint::new(ResourceKind("ema"), 4 * saved.elements());
        let name = Name::new(shard.to_string());
        let average = commands.spawn((name, footprint, saved, ShardOf(owner), Follows(weights))).id();
        let stage = Stage::new(Blend { average, weights, decay: None });
        stages.push(stage.needs(Access::Read, [weights]).needs(Access::Create, [average]));
    }
    commands.spawn((Job::new("ema", model.device, stages), PartOf(*step)));
}

fn update_average(
    mut commands: Commands,
    trained: Single<(Entity, &Step), Added<Trained>>,
    policy: Single<&Model, With<Policy>>,
    shards: Query<(Entity, &Follows)>,
    ema: Res<Ema>,
) {
    let (step, Step { is_first: false, .. }) = *trained else { return };
    let stages = shards.iter().map(|(average, &Follows(weights))| {
        let stage = Stage::new(Blend { average, weights, decay: Some(ema.decay) });
        stage.needs(Access::Read, [weights]).needs(Access::Write, [average])
    });
    commands.spawn((Job::new("ema", policy.device, stages), PartOf(step)));
}

fn blend(stage: &Blend, context: &mut StageContext<'_>) -> tidepool::anyhow::Result<()> {
    let weights = context.tensor(stage.weights)?;
    let Some(decay) = stage.decay else { return context.create(stage.average, weights.copy()) };
    let _ = context.tensor_mut(stage.average)?.lerp_(&weights, 1.0 - decay);
    Ok(())
}

/// Lets configs name it.
pub fn register(library: &mut Library) {
    library.register_plugin("ema", |ema: Ema| {
        ensure!((0.0..1.0).contains(&ema.decay), "`decay` must be at least 0 and below 1");
        Ok(ema)
    });
}

fn main() -> std::process::ExitCode {
    let mut library = Library::default();
    register(&mut library);
    tidepool::main(&library)
}

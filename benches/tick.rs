//! Times the ticks of a real run whose world also holds 10,000 shards. Its argument is a model folder.

#![allow(clippy::print_stdout, reason = "it prints its figures")]

use std::time::Instant;

use tidepool::anyhow::{Result, anyhow};
use tidepool::bevy_app::{First, Last};
use tidepool::prelude::*;
use tidepool::tch::{Kind, Tensor};

const SHARDS: usize = 10_000;

struct Create(Entity);

#[derive(Resource, Default)]
struct Ticks {
    started: Option<Instant>,
    seconds: Vec<f64>,
}

fn add_shards(
    mut commands: Commands,
    policy: Single<(Entity, &Model), Added<Policy>>,
    step: Single<Entity, With<Step>>,
) {
    let stages = Vec::from_iter((0..SHARDS).map(|layer| {
        let name = Name::new(format!("layer {layer}"));
        let footprint = Footprint::new(ResourceKind("extra"), 64);
        let shard = commands.spawn((name, footprint, ShardOf(policy.0), WeightVersion::default())).id();
        Stage::new(Create(shard)).needs(Access::Create, [shard])
    }));
    commands.spawn((Job::new("extra", policy.1.device, stages), PartOf(*step)));
}

fn end_tick(mut ticks: ResMut<Ticks>, step: Single<&Step>) {
    let seconds = ticks.started.filter(|_| !step.is_first).map(|started| started.elapsed().as_secs_f64());
    ticks.seconds.extend(seconds);
}

fn main() -> Result<()> {
    let model = std::env::args().nth(1).ok_or(anyhow!("name a model folder"))?;
    let folder = tempfile::tempdir()?;
    let settings = [
        &format!("policy.model={model}"),
        "steps=20",
        "data.eval=[]",
        "eval=()",
        "devices.threads=1",
        "checkpoint.at_end=false",
        r#"rewards=[(name: "regex", args: (pattern: "[0-9]"))]"#,
    ];
    let setup = Setup::new(&Config::quick_start(&settings.map(Into::into))?, Some(folder.path()))?;
    let mut app = App::new();
    app.add_plugins(setup.plugins())
        .register_kernel(|&Create(shard), context| {
            context.create(shard, Tensor::zeros(16, (Kind::Float, context.device())))
        })
        .init_resource::<Ticks>()
        .add_systems(First, |mut ticks: ResMut<Ticks>| ticks.started = Some(Instant::now()))
        .add_systems(Update, add_shards.in_set(AdvanceSystems::Record))
        .add_systems(Last, end_tick);
    tidepool::run(&mut app)?;
    println!("{}", serde_json::to_string(&app.world().resource::<Ticks>().seconds)?);
    Ok(())
}

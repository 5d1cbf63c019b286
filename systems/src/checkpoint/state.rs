//! The state that is plain data.
//! It is noted when a step is whole, because the next step changes it before a stop can save.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Added, Component, Name, QueryState, Resource, With, World};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidepool_api::checkpoint::Record;
use tidepool_api::train::Optimizer;
use tidepool_api::world::{Metrics, Step, WeightVersion, Whole, clock};

use crate::distributed::ranks::peers::AgreedClock;

/// A copy of a resource, which is serialised only if it is saved.
pub(super) type Serializer = Arc<dyn Fn() -> Result<String> + Send + Sync>;

#[derive(Clone, Copy)]
pub(super) struct Codec {
    copy: fn(&World) -> Option<Serializer>,
    pub restore: fn(&mut World, &[u8]) -> Result<()>,
}

/// The registered resources, by the name of their file.
#[derive(Resource, Default, Clone)]
pub(super) struct Codecs(pub BTreeMap<String, Codec>);

/// The last whole step.
#[derive(Resource, Clone)]
pub(super) struct Snapshot {
    pub record: Record,
    /// When it became whole, by a clock that all ranks share.
    pub clock: f64,
    pub resources: Vec<(String, Serializer)>,
}

/// Adds plain state to checkpoints.
pub trait SaveResource {
    /// Saves the resource `R` as `state/<name>.ron`. On resume it is put back as soon as the models have loaded.
    fn save_resource<R: Resource + Clone + Serialize + DeserializeOwned>(&mut self, name: &str) -> &mut Self;

    /// Saves every entity's `C` as `state/<name>.ron`. On resume each comes back as a new entity with just that.
    fn save_entities<C: Component + Clone + Serialize + DeserializeOwned>(&mut self, name: &str) -> &mut Self;
}

impl SaveResource for App {
    fn save_resource<R: Resource + Clone + Serialize + DeserializeOwned>(&mut self, name: &str) -> &mut Self {
        let codec = Codec {
            copy: |world| {
                let copy = world.get_resource::<R>()?.clone();
                Some(Arc::new(move || Ok(ron::to_string(&copy)?)))
            },
            restore: |world, text| {
                world.insert_resource(ron::de::from_bytes::<R>(text)?);
                Ok(())
            },
        };
        add_codec(self, name, codec)
    }

    fn save_entities<C: Component + Clone + Serialize + DeserializeOwned>(&mut self, name: &str) -> &mut Self {
        let codec = Codec {
            copy: |world| {
                let copies = Vec::from_iter(world.try_query::<&C>()?.iter(world).cloned());
                Some(Arc::new(move || Ok(ron::to_string(&copies)?)))
            },
            restore: |world, text| {
                for component in ron::de::from_bytes::<Vec<C>>(text)? {
                    world.spawn(component);
                }
                Ok(())
            },
        };
        add_codec(self, name, codec)
    }
}

fn add_codec<'a>(app: &'a mut App, name: &str, codec: Codec) -> &'a mut App {
    let taken = app.world_mut().get_resource_or_init::<Codecs>().0.insert(format!("state/{name}.ron"), codec);
    assert!(taken.is_none(), "two resources are saved as `{name}`");
    app
}

pub(super) fn take_snapshot(
    world: &mut World,
    steps: &mut QueryState<(&Step, &Metrics), Added<Whole>>,
    models: &mut QueryState<(&Name, &WeightVersion), With<Optimizer>>,
) {
    let Ok((step, metrics)) = steps.single(world) else { return };
    let record = Record {
        step: step.number,
        weight_versions: models.iter(world).map(|(name, version)| (name.into(), version.0)).collect(),
        metrics: metrics.iter().map(|(key, value)| (key.into(), Some(value))).collect(),
        ..Record::default()
    };
    let copies =
        world.resource::<Codecs>().0.iter().filter_map(|(file, codec)| Some((file.clone(), (codec.copy)(world)?)));
    let clock = world.get_resource::<AgreedClock>().map_or_else(clock, |agreed| agreed.0);
    world.insert_resource(Snapshot { record, clock, resources: copies.collect() });
}

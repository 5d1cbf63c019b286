//! A model as the world knows it: a definition, and the entities of its shards.

use std::sync::Arc;

use anyhow::Result;
use bevy_ecs::prelude::{Commands, Component, Entity, Name};
use tch::Kind;
use tidepool_device::StageContext;
use tidepool_world::{Footprint, ResourceKind, Stage, WeightVersion};

use crate::{Buffers, Embedding, Head, Layer, Network, Origin, ScalarHead, Shard};

/// All that it takes to spawn a model.
#[derive(Debug, Clone)]
pub struct Blueprint {
    /// What it computes.
    pub network: Arc<Network>,
    /// Its first weights.
    pub origin: Arc<Origin>,
}

/// A model on a device.
#[derive(Component, Debug, Clone)]
#[require(WeightVersion)]
#[non_exhaustive]
pub struct Model {
    /// What it computes.
    pub network: Arc<Network>,
    /// Where it computes.
    pub device: Entity,
    /// The weights that generation and training both read. If they are frozen, they may be another model's.
    pub weights: PerShard,
    /// Its adapters, in f32.
    pub adapters: Option<PerShard>,
}

impl Model {
    /// Spawns the shards of the model entity `owner`, with the stages that load them. `shared` weights are not loaded again.
    pub fn spawn(
        commands: &mut Commands,
        owner: Entity,
        Blueprint { network, origin }: &Blueprint,
        device: Entity,
        shared: Option<PerShard>,
    ) -> (Self, Vec<Stage>) {
        let mut loads = Vec::new();
        let weights = shared.unwrap_or_else(|| {
            let sizes = network
                .architecture
                .shards()
                .map(|shard| (shard, network.layout(shard).elements as u64 * network.element_bytes()));
            let weights = PerShard::spawn(commands, owner, ResourceKind::WEIGHTS, sizes);
            loads.extend(
                weights.iter().map(|(shard, buffer)| origin.load_stage(network.layout(shard), buffer, network.kind)),
            );
            weights
        });
        let adapters = network.lora.is_some().then(|| {
            let adapters = PerShard::spawn_trained(commands, owner, network, ResourceKind::ADAPTERS, 1);
            loads.extend(
                adapters
                    .iter()
                    .map(|(shard, buffer)| origin.load_stage(network.trained_layout(shard), buffer, Kind::Float)),
            );
            adapters
        });
        let model = Self { network: network.clone(), device, weights, adapters };
        for entity in model.trained().entities() {
            commands.entity(entity).insert_if_new(WeightVersion::default());
        }
        (model, loads)
    }

    /// The resources that an update changes: the adapters, or else the weights.
    pub fn trained(&self) -> &PerShard {
        self.adapters.as_ref().unwrap_or(&self.weights)
    }

    /// The resources that `shards` compute with.
    pub fn resources(&self, shards: impl IntoIterator<Item = Shard>) -> Vec<Entity> {
        let of_shard =
            |shard| self.adapters.iter().chain([&self.weights]).filter_map(move |buffers| buffers.find(shard));
        shards.into_iter().flat_map(of_shard).collect()
    }

    /// Those of all its shards.
    pub fn all_resources(&self) -> Vec<Entity> {
        self.resources(self.network.architecture.shards())
    }

    /// The same, less any weights that it shares with `other`.
    pub fn resources_apart_from(&self, other: &Self) -> impl Iterator<Item = Entity> + use<'_> {
        self.adapters
            .iter()
            .chain((self.weights != other.weights).then_some(&self.weights))
            .flat_map(PerShard::entities)
    }
}

/// Views, for kernels whose stages have declared the [resources](Model::resources).
impl Model {
    /// The embeddings.
    pub fn embedding(&self, context: &StageContext<'_>) -> Result<Embedding> {
        Ok(Embedding::view(&self.network.architecture, &self.buffers([Shard::Embedding], context)?))
    }

    /// One layer.
    pub fn layer(&self, index: usize, context: &StageContext<'_>) -> Result<Layer> {
        Ok(Layer::view(&self.network, &self.buffers([Shard::Layer(index)], context)?))
    }

    /// The head.
    pub fn head(&self, context: &StageContext<'_>) -> Result<Head> {
        Ok(Head::view(&self.network, &self.buffers(self.network.architecture.head_shards(), context)?))
    }

    /// The head of a model whose output is one number.
    pub fn scalar_head(&self, context: &StageContext<'_>) -> Result<ScalarHead> {
        Ok(ScalarHead::view(&self.network, &self.buffers([Shard::Head], context)?))
    }

    /// The part of `gradients` that belongs to `shards`.
    pub fn gradients(
        &self,
        gradients: &PerShard,
        shards: impl IntoIterator<Item = Shard>,
        context: &mut StageContext<'_>,
    ) -> Result<Buffers<'_>> {
        let present = shards.into_iter().filter_map(|shard| Some((shard, gradients.find(shard)?)));
        let views =
            present.map(|(shard, buffer)| Ok((self.network.trained_layout(shard), context.tensor_mut(buffer)?)));
        views.collect::<Result<_>>().map(Buffers)
    }

    fn buffers(&self, shards: impl IntoIterator<Item = Shard>, context: &StageContext<'_>) -> Result<Buffers<'_>> {
        let mut buffers = Buffers::default();
        for shard in shards {
            if let Some(adapters) = self.adapters.as_ref().and_then(|adapters| adapters.find(shard)) {
                buffers.0.push((self.network.trained_layout(shard), context.tensor(adapters)?));
            }
            buffers.0.push((self.network.layout(shard), context.tensor(self.weights.get(shard))?));
        }
        Ok(buffers)
    }
}

/// Says which model a resource belongs to.
#[derive(Component, Debug)]
#[relationship(relationship_target = Shards)]
pub struct ShardOf(pub Entity);

/// A model's weights, gradients and optimizer state.
#[derive(Component, Debug)]
#[relationship_target(relationship = ShardOf, linked_spawn)]
pub struct Shards(Vec<Entity>);

/// One resource for each shard of a model that has something of this kind.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PerShard(Arc<[(Shard, Entity)]>);

impl PerShard {
    /// Spawns resources of `kind` for the model entity `owner`, with `count` f32 numbers for each trained parameter.
    pub fn spawn_trained(
        commands: &mut Commands,
        owner: Entity,
        network: &Network,
        kind: ResourceKind,
        count: u64,
    ) -> Self {
        let bytes = |shard| network.trained_layout(shard).elements as u64 * count * size_of::<f32>() as u64;
        Self::spawn(commands, owner, kind, network.architecture.shards().map(|shard| (shard, bytes(shard))))
    }

    fn spawn(
        commands: &mut Commands,
        owner: Entity,
        kind: ResourceKind,
        sizes: impl Iterator<Item = (Shard, u64)>,
    ) -> Self {
        let spawn = |(shard, bytes)| {
            let name = Name::new(format!("{}, {shard}", kind.0));
            (shard, commands.spawn((name, Footprint::new(kind, bytes), ShardOf(owner))).id())
        };
        Self(sizes.filter(|&(_, bytes)| bytes > 0).map(spawn).collect())
    }

    /// The resource of `shard`, if it has one.
    pub fn find(&self, shard: Shard) -> Option<Entity> {
        self.0.binary_search_by_key(&shard, |&(one, _)| one).ok().map(|index| self.0[index].1)
    }

    /// The resource of `shard`.
    ///
    /// # Panics
    ///
    /// If it has none. Every shard has weights.
    pub fn get(&self, shard: Shard) -> Entity {
        self.find(shard).expect("the shard has a resource of this kind")
    }

    /// Each shard and its resource, in the order of a forward pass.
    pub fn iter(&self) -> impl Iterator<Item = (Shard, Entity)> {
        self.0.iter().copied()
    }

    /// The resources alone.
    pub fn entities(&self) -> impl Iterator<Item = Entity> {
        self.iter().map(|(_, entity)| entity)
    }
}

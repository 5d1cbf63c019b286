//! A model as the world knows it: a definition, and the entities of its shards.

use std::sync::Arc;

use bevy_ecs::prelude::*;
use tch::Kind;
use tidepool_world::{Footprint, ResourceKind, Stage, WeightVersion};

use crate::{Architecture, Shard, WeightFiles, load_stage};

/// An architecture, with all else that decides what it computes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Network {
    /// The shape of the model.
    pub architecture: Architecture,
    /// The type of its weights and matrix products.
    pub kind: Kind,
    /// How many output rows are tokens. The rest are padding, which no probability includes.
    pub vocabulary: i64,
    /// Whether it runs on a GPU, which changes the scratch that some kernels need.
    pub is_on_gpu: bool,
    threads: usize,
    layer_parameters: i64,
}

impl Network {
    /// A network that computes in `kind`, for a tokenizer with `tokenizer_size` ids.
    pub fn new(architecture: Architecture, kind: Kind, tokenizer_size: usize, is_on_gpu: bool, threads: usize) -> Self {
        let vocabulary = architecture.vocab_size.min(tokenizer_size as i64);
        let layer_parameters = architecture.layout(Shard::Layer(0)).elements;
        Self { architecture, kind, vocabulary, is_on_gpu, threads, layer_parameters }
    }

    /// The bytes of one weight.
    pub fn element_bytes(&self) -> u64 {
        self.kind.elt_size_in_bytes() as u64
    }

    /// What libtorch's kernels allocate for themselves: on a CPU, each thread's blocks of attention scores and of
    /// repacked weights. A GPU's libraries keep theirs outside the budget.
    pub fn workspace_bytes(&self) -> u64 {
        if self.is_on_gpu { 0 } else { self.threads as u64 * (1 << 20) }
    }

    /// What a weight gradient of `elements` takes before it is added to the f32 buffer, which in f32 is nothing.
    pub fn product_bytes(&self, elements: u64) -> u64 {
        if self.kind == Kind::Float { 0 } else { elements * (self.element_bytes() + size_of::<f32>() as u64) }
    }

    /// The arithmetic of a forward pass of `tokens` through `shard`, less attention.
    pub fn forward_flops(&self, shard: Shard, tokens: usize) -> u64 {
        let multiplied = match shard {
            Shard::Embedding => 0,
            Shard::Layer(_) => self.layer_parameters,
            Shard::Head => self.vocabulary * self.architecture.hidden_size,
        };
        (2 * multiplied as u64).saturating_mul(tokens as u64)
    }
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
    /// The weights that generation and training both read.
    pub weights: PerShard,
}

impl Model {
    /// Spawns the shards of the model entity `owner`, with the stages that load them from `files`.
    pub fn spawn(
        commands: &mut Commands,
        owner: Entity,
        network: &Arc<Network>,
        files: &Arc<WeightFiles>,
        device: Entity,
    ) -> (Self, Vec<Stage>) {
        let weights =
            PerShard::spawn(commands, owner, &network.architecture, ResourceKind::WEIGHTS, network.element_bytes());
        for entity in weights.entities() {
            commands.entity(entity).insert(WeightVersion::default());
        }
        let model = Self { network: network.clone(), device, weights };
        let loads = model
            .weights
            .iter()
            .map(|(shard, buffer)| load_stage(&model, files, shard, buffer, network.kind))
            .collect();
        (model, loads)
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

/// One resource for each shard of a model.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PerShard(Arc<[(Shard, Entity)]>);

impl PerShard {
    /// Spawns resources of `kind` for the model entity `owner`, with `parameter_bytes` for each parameter.
    pub fn spawn(
        commands: &mut Commands,
        owner: Entity,
        architecture: &Architecture,
        kind: ResourceKind,
        parameter_bytes: u64,
    ) -> Self {
        let spawn = |shard| {
            let footprint = Footprint::new(kind, architecture.layout(shard).elements as u64 * parameter_bytes);
            (shard, commands.spawn((Name::new(format!("{}, {shard}", kind.0)), footprint, ShardOf(owner))).id())
        };
        Self(architecture.shards().map(spawn).collect())
    }

    /// The resource of `shard`.
    pub fn get(&self, shard: Shard) -> Entity {
        let index = match shard {
            Shard::Embedding => 0,
            Shard::Layer(index) => index + 1,
            Shard::Head => self.0.len() - 1,
        };
        self.0[index].1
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

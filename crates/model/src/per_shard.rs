//! Resources of which a model has one for each shard, such as its weights or its gradients.

use std::sync::Arc;

use bevy_ecs::prelude::{Commands, Component, Entity, Name};
use tidepool_collective::ProcessGroup;
use tidepool_nn::{Layout, Network, Shard};
use tidepool_world::{Footprint, ResourceKind};

use crate::fsdp::WholeBuffer;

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
        Self::spawn_sliced(commands, owner, network, kind, count, &ProcessGroup::default())
    }

    /// Like [`spawn_trained`](Self::spawn_trained), for only this rank's slice of the trained parameters.
    pub fn spawn_sliced(
        commands: &mut Commands,
        owner: Entity,
        network: &Network,
        kind: ResourceKind,
        count: u64,
        process_group: &ProcessGroup,
    ) -> Self {
        let elements = |shard| network.trained_layout(shard).elements;
        let shards = network.architecture.shards().filter(|&shard| count > 0 && elements(shard) > 0);
        let bytes = |shard| process_group.share(elements(shard)).count() as u64 * count * size_of::<f32>() as u64;
        Self::spawn(commands, owner, kind, shards.map(|shard| (shard, bytes(shard))))
    }

    /// Spawns a whole buffer for each of these FSDP slices. `connect` is a constructor of [`WholeBuffer`], and decides
    /// which collective joins the two.
    ///
    /// `sliced` gives the length of a shard's whole buffer, and the ranks that have its slices. In a process group of
    /// one a slice is whole already, and nothing is spawned for it.
    pub fn whole_buffers(
        &self,
        commands: &mut Commands,
        kind: ResourceKind,
        element_bytes: impl Fn(Shard) -> u64,
        sliced: impl Fn(Shard) -> (i64, ProcessGroup),
        connect: fn(Entity, Entity, i64, &ProcessGroup) -> WholeBuffer,
    ) -> (Self, Vec<WholeBuffer>) {
        let mut whole_buffers = Vec::new();
        let whole_of = |(shard, slice)| {
            let (elements, process_group) = sliced(shard);
            if process_group.is_alone() {
                return (shard, slice);
            }
            let whole = spawn_whole(commands, kind, shard, elements as u64 * element_bytes(shard));
            whole_buffers.push(connect(whole, slice, elements, &process_group));
            (shard, whole)
        };
        (Self(self.iter().map(whole_of).collect()), whole_buffers)
    }

    /// Like [`whole_buffers`](Self::whole_buffers), for buffers whose tensors are split by tensor parallelism. `layout`
    /// describes this rank's part of each.
    pub fn joined<'a>(
        &self,
        commands: &mut Commands,
        kind: ResourceKind,
        element_bytes: u64,
        layout: impl Fn(Shard) -> &'a Layout,
        process_group: &ProcessGroup,
    ) -> (Self, Vec<WholeBuffer>) {
        if process_group.is_alone() {
            return (self.clone(), Vec::new());
        }
        let wholes =
            self.spawn_temporary(commands, kind, |shard| layout(shard).whole_elements() as u64 * element_bytes);
        let whole_buffers = wholes
            .iter()
            .map(|(shard, whole)| WholeBuffer::joined(whole, self.get(shard), layout(shard), process_group))
            .collect();
        (wholes, whole_buffers)
    }

    /// Spawns a resource of `bytes` for each of the same shards. No model owns them, so a stage must consume each.
    pub fn spawn_temporary(&self, commands: &mut Commands, kind: ResourceKind, bytes: impl Fn(Shard) -> u64) -> Self {
        Self(self.iter().map(|(shard, _)| (shard, spawn_whole(commands, kind, shard, bytes(shard)))).collect())
    }

    pub(crate) fn spawn(
        commands: &mut Commands,
        owner: Entity,
        kind: ResourceKind,
        sizes: impl Iterator<Item = (Shard, u64)>,
    ) -> Self {
        let spawn = |(shard, bytes)| {
            let name = Name::new(format!("{}, {shard}", kind.0));
            (shard, commands.spawn((name, Footprint::new(kind, bytes), ShardOf(owner))).id())
        };
        Self(sizes.map(spawn).collect())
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

    /// The resources, in the order of a forward pass.
    pub fn entities(&self) -> impl Iterator<Item = Entity> {
        self.iter().map(|(_, entity)| entity)
    }
}

fn spawn_whole(commands: &mut Commands, kind: ResourceKind, shard: Shard, bytes: u64) -> Entity {
    commands.spawn((Name::new(format!("{}, whole {shard}", kind.0)), Footprint::new(kind, bytes))).id()
}

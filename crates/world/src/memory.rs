//! Everything that occupies a device's memory is an entity, called a resource, with these components.

use bevy_ecs::prelude::*;

use crate::Tier;

/// What a resource is and how much memory it takes.
#[derive(Component, Debug, Clone, Copy)]
#[require(Residency)]
#[non_exhaustive]
pub struct Footprint {
    /// The class of the resource, such as weights or gradients.
    pub kind: ResourceKind,
    /// The size of its tensors.
    pub bytes: u64,
}

impl Footprint {
    /// A resource of `bytes` bytes.
    pub fn new(kind: ResourceKind, bytes: u64) -> Self {
        Self { kind, bytes }
    }
}

/// A class of resources. A plugin may name its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ResourceKind(pub &'static str);

impl ResourceKind {
    /// A model shard, in the precision that it computes in.
    pub const WEIGHTS: Self = Self("weights");
    /// A shard's low-rank adapters.
    pub const ADAPTERS: Self = Self("adapters");
    /// The f32 copy of a shard that computes in a lower precision.
    pub const MASTER_WEIGHTS: Self = Self("master_weights");
    /// A shard's gradient.
    pub const GRADIENTS: Self = Self("gradients");
    /// A shard's moments, or the optimizer's counters.
    pub const OPTIMIZER_STATE: Self = Self("optimizer_state");
    /// The keys and values of sequences being generated.
    pub const KV_CACHE: Self = Self("kv_cache");
    /// What one stage of a pass leaves for a later one.
    pub const ACTIVATIONS: Self = Self("activations");
    /// A per-token column of an experience batch.
    pub const EXPERIENCE: Self = Self("experience");

    /// Every kind that the built-in plugins use.
    pub const BUILT_IN: &[Self] = &[
        Self::WEIGHTS,
        Self::ADAPTERS,
        Self::MASTER_WEIGHTS,
        Self::GRADIENTS,
        Self::OPTIMIZER_STATE,
        Self::KV_CACHE,
        Self::ACTIVATIONS,
        Self::EXPERIENCE,
    ];
}

/// Where a resource is.
#[derive(Component, Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// It has no contents yet.
    #[default]
    Unplaced,
    /// This device holds it.
    Resident(Entity),
    /// It is only in this tier.
    Offloaded(Tier),
}

/// A resource's contents are in this tier, so evicting it from the device writes nothing.
#[derive(Component, Debug, Clone, Copy, PartialEq, Eq)]
pub struct CleanCopy(pub Tier);

/// Says that a resource will be needed after the jobs that exist now. What has no claim is evicted first.
#[derive(Component, Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Claim {
    /// The next job needs it. It is prefetched if evicting resources without such a claim makes enough room.
    Next,
    /// A job after the next one needs it.
    Later,
}

/// Takes a resource out of the usual rules of eviction.
#[derive(Component, Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pinning {
    /// It never leaves the device.
    OnDevice,
    /// It leaves the device after each run of stages that use it, even when there is room.
    Offloaded,
}

/// How many updates the weights have had: those of a model or a shard, or those that made a batch or a KV cache.
#[derive(Component, Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WeightVersion(pub u64);

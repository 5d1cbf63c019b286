//! An image encoder that is not trained, which several models can share with all that it has computed.

use std::sync::Arc;

use bevy_ecs::prelude::{Commands, Entity};
use tidepool_nn::{FeatureCache, Network};
use tidepool_world::{ResourceKind, Stage};

use crate::load::WeightSource;
use crate::per_shard::PerShard;

/// The shards of a frozen encoder on a device. Every rank has all of them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FrozenEncoder {
    /// Its weights.
    pub weights: PerShard,
    /// The features that it has given in this step. They hold for every version of the text model.
    pub features: Arc<FeatureCache>,
}

impl FrozenEncoder {
    /// The main memory for the features of a step. Beyond it the oldest are dropped, and computed again if need be.
    pub const MOST_FEATURE_BYTES: usize = 8 << 30;

    /// Spawns the frozen encoder of `network` for the model entity `owner`, with the stages that load it.
    pub(crate) fn spawn(
        commands: &mut Commands,
        owner: Entity,
        network: &Network,
        weight_source: &Arc<WeightSource>,
    ) -> (Self, Vec<Stage>) {
        let sizes = network.architecture.frozen_shards().map(|shard| (shard, network.buffer_shape(shard).bytes()));
        let weights = PerShard::spawn(commands, owner, ResourceKind::WEIGHTS, sizes);
        let load = |(shard, buffer)| {
            let layout = network.layout(shard);
            weight_source.load_slice(layout, 0..layout.elements, buffer, network.kind)
        };
        let loads = weights.iter().map(load).collect();
        (Self { weights, features: Arc::new(FeatureCache::bounded(Self::MOST_FEATURE_BYTES)) }, loads)
    }
}

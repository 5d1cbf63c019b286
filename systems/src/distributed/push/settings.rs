//! When weights are pushed, and to which engine.

use std::sync::Arc;

use bevy_ecs::prelude::*;
use tidepool_api::config::WeightSync;
use tidepool_api::updates::WeightUpdater;
use tidepool_api::world::WeightVersion;

/// Keeps the engine within its interval of the trainer.
#[derive(Resource, Clone)]
pub struct PushPlugin {
    /// When to push, and in what buckets.
    pub settings: WeightSync,
    /// The way to the engine. Only rank 0 of a real run has it.
    pub updater: Option<Arc<WeightUpdater>>,
    /// Whether the engine holds a plain model, so that adapters are added to a copy of the weights. Otherwise it has
    /// the policy's network, and gets only what is trained.
    pub merges_adapters: bool,
    /// The policy's version in the first step.
    pub first_version: u64,
}

/// What generates, if that has weights of its own. Its `WeightVersion` is that of the last push to take effect.
#[derive(Component, Debug, Default)]
#[require(WeightVersion)]
#[non_exhaustive]
pub struct RemoteEngine {
    /// The step after which its weights were the policy's.
    pub step: u64,
}

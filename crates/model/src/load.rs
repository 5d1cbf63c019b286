//! The stage that fills a shard from the weight files.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::Kind;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_world::{Access, Stage};

use crate::weight_files::CHUNK_BYTES;
use crate::{Layout, Model, Shard, WeightFiles};

struct LoadShard {
    files: Arc<WeightFiles>,
    layout: Layout,
    kind: Kind,
    buffer: Entity,
}

/// A stage that creates `buffer` with the stored weights of one of `model`'s shards, as `kind`.
pub fn load_stage(model: &Model, files: &Arc<WeightFiles>, shard: Shard, buffer: Entity, kind: Kind) -> Stage {
    let layout = model.network.architecture.layout(shard);
    let scratch_bytes = (CHUNK_BYTES as u64).min(layout.elements as u64 * size_of::<f32>() as u64);
    Stage::new(LoadShard { files: files.clone(), layout, kind, buffer })
        .needs(Access::Create, [buffer])
        .costs(0, scratch_bytes)
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(load_shard);
}

fn load_shard(load: &LoadShard, context: &mut StageContext<'_>) -> Result<()> {
    context.create(load.buffer, load.files.read(&load.layout, load.kind, context.device())?)
}

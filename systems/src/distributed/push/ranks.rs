//! The ranks that only generate, as an engine. They receive into a second copy, and switch once all of it has come.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity};
use tch::{Device, Kind, Tensor};
use tidepool_api::device::{RegisterKernel, StageContext};
use tidepool_api::distributed::ProcessGroup;
use tidepool_api::model::{Model, Network, Shard};
use tidepool_api::updates::{Bucket, GenerationEngine, Metadata, Staging, TensorSpec};
use tidepool_api::world::{Access, ResourceKind, Retry, Stage, WeightVersion};

const PURPOSE: &str = "push weights";

/// The generating ranks, as rank 0 sees them. It must send each shard's tensors together, as they expect.
#[derive(Clone)]
pub struct RanksEngine {
    /// The policy's network.
    pub network: Arc<Network>,
    /// Rank 0, then the generating ranks.
    pub process_group: ProcessGroup,
    /// How many of the generating ranks split each tensor.
    pub tensor_parallel: usize,
    /// Rank 0's device.
    pub device: Device,
}

fn trained_kind(network: &Network) -> Kind {
    if network.lora.is_some() { Kind::Float } else { network.kind }
}

impl GenerationEngine for RanksEngine {
    fn tensor_parallel_size(&self) -> usize {
        self.tensor_parallel
    }

    fn address(&self) -> String {
        self.process_group.to_string()
    }

    fn metadata(&self) -> Result<Metadata> {
        let whole = self.network.whole();
        let tensors = whole.architecture.shards().flat_map(|shard| whole.trained_layout(shard).tensors());
        Ok(tensors.map(|(name, shape)| (name, TensorSpec::new(trained_kind(&self.network), shape))).collect())
    }

    fn begin(&self, _: &[(String, TensorSpec)], version: u64) -> Result<Box<dyn Staging>> {
        Ok(Box::new(Broadcast(self.clone(), version)))
    }
}

struct Broadcast(RanksEngine, u64);

impl Staging for Broadcast {
    fn write(&mut self, bucket: &Bucket) -> Result<()> {
        self.0.process_group.broadcast(PURPOSE, 0, &bucket.values)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.0.process_group.broadcast(PURPOSE, 0, &Tensor::full(1, self.1 as f64, (Kind::Double, self.0.device)))
    }
}

struct ReceiveShard {
    model: Model,
    shard: Shard,
    staged: Entity,
    bucket_bytes: u64,
}

struct ReceiveVersion(ProcessGroup);

struct AdoptShard {
    staged: Entity,
    weights: Entity,
}

pub(super) fn receiving_stages(commands: &mut Commands, model: &Model, bucket_bytes: u64) -> Vec<Stage> {
    let element_bytes = trained_kind(&model.network).elt_size_in_bytes() as u64;
    let layout = |shard| model.network.trained_layout(shard);
    let staged = model
        .trained()
        .spawn_temporary(commands, ResourceKind::WEIGHTS, |shard| layout(shard).elements as u64 * element_bytes);
    let receive = |(shard, staged)| {
        // A rank that splits tensors gets the whole shard, and keeps its part.
        let passing = Some(layout(shard).whole_elements()).filter(|&whole| whole != layout(shard).elements);
        Stage::new(ReceiveShard { model: model.clone(), shard, staged, bucket_bytes })
            .costs(0, passing.unwrap_or(0) as u64 * element_bytes)
            .needs(Access::Create, [staged])
            .retry(Retry::BeforeWriting)
    };
    let adopt = |(shard, staged)| {
        let weights = model.trained().get(shard);
        Stage::new(AdoptShard { staged, weights }).needs(Access::Write, [weights]).needs(Access::Consume, [staged])
    };
    let commit = Stage::new(ReceiveVersion(model.mesh.push.clone())).retry(Retry::BeforeWriting);
    staged.iter().map(receive).chain([commit]).chain(staged.iter().map(adopt)).collect()
}

pub(super) fn register_kernels(app: &mut App) {
    app.register_kernel(receive_shard)
        .register_kernel(|ReceiveVersion(process_group), context| {
            let version = Tensor::zeros(1, (Kind::Double, context.device()));
            process_group.broadcast(PURPOSE, 0, &version)?;
            context.output(WeightVersion(version.double_value(&[0]) as u64));
            Ok(())
        })
        .register_kernel(|&AdoptShard { staged, weights }, context| {
            *context.write(weights)? = std::mem::take(context.write(staged)?);
            Ok(())
        });
}

fn receive_shard(
    ReceiveShard { model, shard, staged, bucket_bytes }: &ReceiveShard,
    context: &mut StageContext<'_>,
) -> Result<()> {
    let kind = trained_kind(&model.network);
    let layout = model.network.trained_layout(*shard);
    // Both are allocated before the first broadcast, so that rank 0 need not know of a retry.
    let values = Tensor::empty(layout.whole_elements(), (kind, context.device()));
    let is_split = layout.elements != layout.whole_elements();
    let own_part = is_split.then(|| Tensor::empty(layout.elements, (kind, context.device())));
    for bucket in values.split((bucket_bytes / kind.elt_size_in_bytes() as u64).min(values.numel() as u64) as i64, 0) {
        model.mesh.push.broadcast(PURPOSE, 0, &bucket)?;
    }
    if let Some(own_part) = &own_part {
        layout.copy_own_part(&values, own_part);
    }
    context.create(*staged, own_part.unwrap_or(values))
}

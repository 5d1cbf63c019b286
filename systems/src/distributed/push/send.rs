//! The trainers' side of a push. It takes a shard at a time, so the weights need not all be resident.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bevy_app::App;
use bevy_ecs::prelude::Commands;
use tidepool_api::device::{RegisterKernel, StageContext};
use tidepool_api::model::{Layout, Model, Shard, idle};
use tidepool_api::updates::{Push, TensorSpec, WeightUpdater};
use tidepool_api::world::{Access, Stage, Stop, WeightVersion};

use super::server::stop_for_server;
use super::settings::PushPlugin;

struct Sending {
    model: Model,
    merges: bool,
    version: u64,
    /// If this is set, a failed push has the step end and be saved, instead of failing the stage.
    stop: Option<Stop>,
    /// The first stage begins the push, and the last takes it.
    /// An error waits here, since the other ranks go on gathering.
    push: Mutex<Option<Result<Push>>>,
}

struct SendShard(Arc<Sending>, Shard);

struct CommitPush(Arc<Sending>);

/// Only rank 0 sends. The other trainers take part in gathering what it needs.
pub(super) fn stages(
    commands: &mut Commands,
    settings: &PushPlugin,
    model: &Model,
    version: u64,
    stop: Option<Stop>,
) -> Vec<Stage> {
    let merges = settings.merges_adapters;
    model.with_whole(commands, |model| {
        let sending = Arc::new(Sending { model, merges, version, stop, push: Mutex::default() });
        let of_shard = |shard| {
            let model = &sending.model;
            let bytes = sending.layout(shard).elements as u64 * size_of::<f32>() as u64;
            let read = if merges { model.resources([shard]) } else { vec![model.trained().get(shard)] };
            let copies = if merges && model.adapters.is_some() { 3 * bytes } else { 0 };
            let stage = match model.mesh.rank {
                0 => Stage::new(SendShard(sending.clone(), shard))
                    .costs(0, copies + 2 * bytes.min(settings.settings.bucket.0)),
                _ => idle(),
            };
            stage.needs(Access::Read, read)
        };
        sending.shards().map(of_shard).chain([Stage::new(CommitPush(sending.clone()))]).collect()
    })
}

impl Sending {
    fn layout(&self, shard: Shard) -> &Layout {
        if self.merges { self.model.network.layout(shard) } else { self.model.network.trained_layout(shard) }
    }

    fn shards(&self) -> impl Iterator<Item = Shard> {
        self.model.network.architecture.shards().filter(|&shard| self.layout(shard).elements > 0)
    }

    fn take_push(&self) -> Option<Result<Push>> {
        self.push.lock().ok()?.take()
    }

    fn begin(&self, updater: &WeightUpdater) -> Result<Push> {
        let network = &self.model.network;
        let kind = if self.merges || network.lora.is_none() { network.kind } else { tch::Kind::Float };
        let tensors = self.shards().flat_map(|shard| self.layout(shard).tensors());
        updater.begin(tensors.map(|(name, shape)| (name, TensorSpec::new(kind, shape))).collect(), self.version)
    }
}

pub(super) fn register_kernels(app: &mut App, PushPlugin { updater, .. }: PushPlugin) {
    let committer = updater.clone();
    app.register_kernel(move |stage, context| {
        send_shard(updater.as_deref().context("there is no engine")?, stage, context)
    })
    .register_kernel(move |CommitPush(sending), context| {
        let outcome =
            committer.as_ref().zip(sending.take_push()).map_or(Ok(()), |(updater, push)| updater.commit(push?));
        match (outcome, &sending.stop) {
            (Ok(()), _) => context.output(WeightVersion(sending.version)),
            (Err(error), Some(stop)) => stop_for_server(stop, &error),
            (Err(error), None) => return Err(error),
        }
        Ok(())
    });
}

fn send_shard(
    updater: &WeightUpdater,
    SendShard(sending, shard): &SendShard,
    context: &mut StageContext<'_>,
) -> Result<()> {
    let tensors = if sending.merges {
        sending.model.merged(*shard, context)?
    } else {
        let buffer = context.tensor(sending.model.trained().get(*shard))?;
        sending.layout(*shard).parameters.iter().map(|parameter| parameter.view(&buffer)).collect()
    };
    let bytes: usize = tensors.iter().map(|tensor| tensor.numel() * tensor.kind().elt_size_in_bytes()).sum();
    context.metrics().add("sync/pushed_bytes", bytes as f64);
    let push = sending.take_push().unwrap_or_else(|| sending.begin(updater));
    let push = push.and_then(|mut push| push.send(tensors).map(|()| push));
    let push = if sending.stop.is_some() { push } else { Ok(push?) };
    *sending.push.lock().ok().context("an earlier stage failed")? = Some(push);
    Ok(())
}

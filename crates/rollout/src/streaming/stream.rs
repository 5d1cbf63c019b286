//! Copies streamed shards into their buffers, just ahead of the layers that read them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_device::{Fetcher, PendingFetch, StageContext};
use tidepool_model::{ExpertProjection, Model, Shard};
use tidepool_torch::to_vec;

use super::{Slot, StreamedShards};

/// The streamed shards of one job. It may have none.
pub(crate) struct WeightStream {
    /// The layers whose copies have been started, and not yet waited for.
    pending: RefCell<HashMap<Shard, PendingFetch>>,
    shards: HashMap<Shard, StreamedShard>,
    fetcher: Fetcher,
    num_experts: usize,
    copied_bytes: Cell<u64>,
}

struct StreamedShard {
    resource: Entity,
    /// The start of its slot, as bytes.
    bytes: Tensor,
    kind: Kind,
    /// The shard that takes the slot after it, which after the last is the first again.
    next: Shard,
}

impl WeightStream {
    /// Allocates the buffers, and starts copying the first streamed layers into them.
    pub fn start(model: &Model, streamed: &StreamedShards, context: &StageContext<'_>) -> Result<Self> {
        let network = &model.network;
        let mut shards = HashMap::new();
        for slot in Slot::ALL.into_iter().filter(|&slot| streamed.in_slot(slot).next().is_some()) {
            let buffer = Tensor::empty(streamed.slot_bytes(network, slot) as i64, (Kind::Uint8, context.device()));
            for (shard, next) in streamed.in_slot(slot).zip(streamed.in_slot(slot).cycle().skip(1)) {
                let shape = network.buffer_shape(shard);
                let bytes = buffer.narrow(0, 0, shape.bytes() as i64);
                shards
                    .insert(shard, StreamedShard { resource: model.weights.get(shard), bytes, kind: shape.kind, next });
            }
        }
        let stream = Self {
            pending: RefCell::default(),
            shards,
            fetcher: context.fetcher()?,
            num_experts: network.architecture.expert_counts.map_or(1, |counts| counts.total as usize),
            copied_bytes: Cell::new(0),
        };
        let mut first_layers = (0..2).filter_map(|turn| streamed.in_slot(Slot::Layer(turn)).next());
        first_layers.try_for_each(|layer| stream.start_layer(layer))?;
        Ok(stream)
    }

    pub fn is_empty(&self) -> bool {
        self.shards.is_empty()
    }

    pub fn copied_bytes(&self) -> u64 {
        self.copied_bytes.get()
    }

    /// The buffer in which `shard` lies while its layer runs, if it is streamed.
    pub fn buffer(&self, shard: Shard) -> Option<Tensor> {
        self.shards.get(&shard).map(|streamed| streamed.bytes.view_dtype(streamed.kind))
    }

    /// Runs `body` with the layer `index` in its buffer, apart from its experts. Layers must take their turns in order.
    pub fn with_layer<T>(&self, index: usize, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let layer = Shard::Layer(index);
        let Some(&StreamedShard { next, .. }) = self.shards.get(&layer) else { return body() };
        let pending = self.pending.borrow_mut().remove(&layer);
        pending.map_or(Ok(()), PendingFetch::wait)?;
        let result = body()?;
        if next != layer {
            self.start_layer(next)?;
        }
        Ok(result)
    }

    /// Whether the experts of the layer `index` have to be [loaded](Self::load_experts).
    pub fn has_experts_of(&self, index: usize) -> bool {
        self.shards.contains_key(&Shard::Experts(index, ExpertProjection::Up))
    }

    /// Copies in the `chosen` experts of the layer `index`. It waits for a GPU, to read that choice.
    pub fn load_experts(&self, index: usize, chosen: &Tensor) -> Result<()> {
        let mut is_used = Tensor::zeros(self.num_experts as i64, (Kind::Bool, chosen.device()));
        let is_used = to_vec::<bool>(&is_used.index_fill_(0, &chosen.reshape(-1), 1));
        let used = Vec::from_iter((0..self.num_experts).filter(|&expert| is_used[expert]));
        let runs = used.chunk_by(|before, after| before + 1 == *after);
        let fetches = ExpertProjection::ALL.map(|projection| {
            let shard = Shard::Experts(index, projection);
            let expert_bytes = self.shards[&shard].bytes.numel() / self.num_experts;
            let bytes_of = |run: &[usize]| run[0] * expert_bytes..(run[0] + run.len()) * expert_bytes;
            self.fetch(shard, runs.clone().map(bytes_of).collect())
        });
        fetches.into_iter().try_for_each(|fetch| fetch?.wait())
    }

    fn start_layer(&self, layer: Shard) -> Result<()> {
        let all = 0..self.shards[&layer].bytes.numel();
        self.pending.borrow_mut().insert(layer, self.fetch(layer, vec![all])?);
        Ok(())
    }

    fn fetch(&self, shard: Shard, ranges: Vec<Range<usize>>) -> Result<PendingFetch> {
        let StreamedShard { resource, bytes, .. } = &self.shards[&shard];
        self.copied_bytes.update(|total| total + ranges.iter().map(|range| range.len() as u64).sum::<u64>());
        self.fetcher.start(*resource, ranges, bytes)
    }
}

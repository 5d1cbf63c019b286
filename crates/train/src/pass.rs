//! What all the stages of one micro-batch's pass share.

use std::sync::Arc;

use anyhow::Result;
use bevy_ecs::prelude::Entity;
use tch::{Device, Tensor};
use tidepool_device::StageContext;
use tidepool_kernels::RowTargets;
use tidepool_model::{BalanceTerms, ExpertPeers, LayerContext, Model, Output, Routing, Targets};
use tidepool_torch::indices;

use crate::balance_loss::BalanceLoss;
use crate::context::Slice;
use crate::images::PassImages;
use crate::loss_scale::LossScale;
use crate::micro_batch::MicroBatch;
use crate::mixing::{LayerMixing, tree_geometry};
use crate::pass_memory::PassSettings;
use crate::replay::Replay;

/// One micro-batch on its way through one model.
#[derive(Debug, Clone)]
pub struct Pass {
    pub(crate) model: Model,
    pub(crate) batch: Arc<MicroBatch>,
    pub(crate) slice: Slice,
    pub(crate) settings: PassSettings,
    pub(crate) replay: Option<Replay>,
    /// Only a backward pass has one.
    pub(crate) balance: Option<Arc<BalanceLoss>>,
    /// The factor on that loss. The head's gradient has it already.
    pub(crate) loss_scale: Option<LossScale>,
    /// The [tensors that every layer needs of the tree](crate::mixing::tree_geometry), and then any routes to replay.
    pub(crate) geometry: Entity,
    /// The residual stream on the way up, and its gradient on the way down.
    pub(crate) hidden: Entity,
    /// The head's [`Scores`](tidepool_model::Scores).
    pub(crate) scores: Entity,
    /// None unless the batch has images.
    pub(crate) images: Option<Arc<PassImages>>,
}

impl Pass {
    /// How many ranks slice the batch.
    pub(crate) fn ranks(&self) -> usize {
        self.model.mesh.context.size()
    }

    pub(crate) fn gives_tokens(&self) -> bool {
        self.model.network.architecture.output == Output::Tokens
    }

    pub(crate) fn keeps_logits(&self) -> bool {
        self.settings.keep_logits && self.gives_tokens()
    }

    /// How many products the backward pass takes for each of the forward pass. Frozen weights need no gradient.
    pub(crate) fn backward_products(&self) -> u64 {
        if self.model.network.lora.is_some() { 1 } else { 2 }
    }

    pub(crate) fn vocabulary_slice(&self) -> i64 {
        self.settings.vocabulary_slice.min(self.model.network.vocabulary as usize) as i64
    }

    /// The tokens of this rank's slice.
    pub(crate) fn tokens(&self, device: Device) -> Tensor {
        self.slice.of_nodes(self.batch.tree.tokens.iter().map(|&token| token as usize), device)
    }

    /// The nodes of this rank's slice that go through the head. Kernels take no empty batch, so a slice that has none
    /// gives one, which predicts no target.
    pub(crate) fn head_nodes(&self, device: Device) -> Tensor {
        let own = self.batch.head_nodes[self.slice.rows.clone()].iter().map(|node| node - self.slice.first_node());
        indices(own.chain(self.slice.rows.is_empty().then_some(0)), device)
    }

    /// The targets that this rank's head nodes predict.
    pub(crate) fn targets(&self, device: Device) -> Targets {
        let tokens = Vec::from_iter(self.batch.samples().flat_map(|one| &one.response));
        let row_and_token = |&target: &usize| (self.batch.target_rows[target] - self.slice.rows.start, *tokens[target]);
        let own = Vec::from_iter(self.slice.targets.iter().map(row_and_token));
        Targets {
            tokens: RowTargets::new(&own, self.slice.rows.len().max(1), device),
            temperature: self.batch.temperature().unwrap_or(self.settings.temperature),
            vocabulary_slice: self.vocabulary_slice(),
        }
    }

    /// The tensors of its [`geometry`](Self::geometry).
    pub(crate) fn make_geometry(&self, device: Device) -> Vec<Tensor> {
        let mut geometry = tree_geometry(&self.model.network, &self.batch, &self.slice, device);
        geometry.extend(self.replay.map(|replay| replay.routes(&self.batch, &self.slice, device)));
        geometry
    }

    /// What `layer` needs of this pass.
    pub(crate) fn view_for(&self, layer: usize, context: &StageContext<'_>) -> Result<LayerView<'_>> {
        let network = &self.model.network;
        let geometry = &context.read(self.geometry)?.tensors;
        let (routes, of_tree) = match geometry.split_last().filter(|_| self.replay.is_some()) {
            Some((routes, of_tree)) => (Some(routes), of_tree),
            None => (None, &geometry[..]),
        };
        let loss_scale = LossScale::value(self.loss_scale, context)?;
        Ok(LayerView {
            mixing: LayerMixing::new(network, layer, &self.batch, &self.slice, of_tree),
            routes: routes.and_then(|routes| network.architecture.routes_of_layer(routes, layer)),
            peers: expert_peers(&self.model, self.batch.most_tokens()),
            balance: self
                .balance
                .as_ref()
                .and_then(|loss| loss.terms(network, layer, &self.batch, &self.slice, loss_scale, context.device())),
        })
    }
}

/// The ranks that divide the experts of `model`, if any do, in a pass whose largest micro-batch has `most_tokens`.
pub(crate) fn expert_peers(model: &Model, most_tokens: usize) -> Option<ExpertPeers<'_>> {
    let process_group = &model.mesh.experts;
    let is_divided = !process_group.is_alone() && model.network.architecture.expert_counts.is_some();
    is_divided
        .then(|| ExpertPeers { process_group, most_tokens: most_tokens.div_ceil(model.mesh.context.size()) as i64 })
}

/// One layer's view of a pass.
pub(crate) struct LayerView<'a> {
    mixing: LayerMixing<'a>,
    routes: Option<Tensor>,
    peers: Option<ExpertPeers<'a>>,
    balance: Option<[Tensor; 2]>,
}

impl LayerView<'_> {
    pub fn context(&self) -> LayerContext<'_> {
        let balance =
            self.balance.as_ref().map(|[token_weights, expert_weights]| BalanceTerms { token_weights, expert_weights });
        let routing = Routing { replayed: self.routes.as_ref(), peers: self.peers, balance, ..Routing::default() };
        LayerContext { mixing: self.mixing.as_mixing(), routing }
    }
}

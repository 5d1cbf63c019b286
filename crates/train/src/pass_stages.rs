//! Lays out a micro-batch's way through a model as stages, with a resource for all that they hand on.

use std::borrow::Cow;
use std::sync::Arc;

use bevy_ecs::prelude::{Commands, Entity, Name};
use tidepool_model::{Detail, Head, Model, Network, PerShard, Shard, insert_collectives};
use tidepool_world::{Access, Footprint, ResourceKind, Stage};

use crate::backward::{EmbeddingBackward, HeadBackward, LayerBackward};
use crate::columns::{RecordScores, ScoreColumns};
use crate::context::Slice;
use crate::forward::{EmbeddingForward, HeadForward, LayerForward};
use crate::gradients::PassGradients;
use crate::images::{EncoderPass, PassImages, idle_encoder_backward};
use crate::loss::LossInputs;
use crate::loss_scale::LossScale;
use crate::micro_batch::MicroBatch;
use crate::mixing::needs_masks;
use crate::pass::{Pass, expert_peers};
use crate::pass_memory::{
    F32_BYTES, LayerMemory, PassSettings, expert_exchange_bytes, logit_bytes_per_row, stream_bytes_per_token,
};
use crate::replay::Replay;
use crate::tree_attention::{AttentionKernel, flash_scratch_bytes};

/// The resources that a forward pass leaves for a backward pass.
struct Handover {
    /// By layer.
    activations: Vec<Entity>,
    /// The logits, if they are kept.
    logits: Option<Entity>,
    /// The loss's gradient of the scores.
    d_scores: Entity,
}

impl Pass {
    /// A forward pass that fills its part of `columns`: with log-probabilities or values, and any statistics.
    pub fn score(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        columns: &ScoreColumns,
    ) -> Vec<Stage> {
        let (model, whole_buffers) = model.gathered_for_pass(commands);
        let (images, encoding) = PassImages::spawn(commands, &model, batch, None);
        let pass = Self::spawn(commands, &model, batch, settings, columns.detail(), images);
        let record = Stage::new(RecordScores { batch: batch.clone(), scores: pass.scores, columns: columns.clone() })
            .needs(Access::Write, columns.resources())
            .needs(Access::Consume, [pass.scores])
            .costs(0, batch.size.targets * Head::SCRATCH_PER_TARGET);
        [encoding, insert_collectives(commands, pass.forward_only(columns.detail(), record), whole_buffers)].concat()
    }

    /// A forward pass and the loss, for its metrics alone. It changes no weight, gradient or optimizer state.
    pub fn evaluate(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        inputs: LossInputs,
    ) -> Vec<Stage> {
        let (model, whole_buffers) = model.gathered_for_pass(commands);
        let detail = inputs.detail();
        let (images, encoding) = PassImages::spawn(commands, &model, batch, None);
        let pass = Self::spawn(commands, &model, batch, settings, detail, images);
        let loss = inputs.into_stage(batch, pass.scores, None);
        [encoding, insert_collectives(commands, pass.forward_only(detail, loss), whole_buffers)].concat()
    }

    /// A forward pass, the loss, and a backward pass that adds to `gradients`.
    pub fn train(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        inputs: LossInputs,
        gradients: &PassGradients<'_>,
    ) -> Vec<Stage> {
        // Sharded weights are gathered once for each direction, so that they are not held between the two.
        let (forward_model, forward_buffers) = model.gathered_for_pass(commands);
        let (backward_model, backward_buffers) = model.gathered_for_pass(commands);
        let (gradients, gradient_buffers) = gradients.for_pass(commands, model);
        let detail = inputs.detail();
        let (images, encoding) = PassImages::spawn(commands, model, batch, Some(&gradients));
        let pass = Self::spawn(commands, &forward_model, batch, settings, detail, images);
        let handover = pass.spawn_handover(commands, detail);
        let backward = Self {
            model: backward_model,
            balance: inputs.balance.clone(),
            loss_scale: inputs.loss_scale,
            ..Self::clone(&pass)
        };

        let mut stages = pass.trunk_forward(Some(&handover.activations));
        stages.push(pass.head_forward(detail, handover.logits).needs(Access::Read, [pass.hidden]));
        stages.push(inputs.into_stage(batch, pass.scores, Some(handover.d_scores)));
        stages.extend(Arc::new(backward).backward(&gradients, &handover));
        stages.extend(match pass.images.as_ref().and_then(|images| images.trained_encoder()) {
            Some(encoder) => EncoderPass::backward_stages(encoder, &gradients),
            None => idle_encoder_backward(model, &gradients),
        });
        let whole_buffers = [forward_buffers, backward_buffers, gradient_buffers].concat();
        [encoding, insert_collectives(commands, stages, whole_buffers)].concat()
    }

    /// Spawns the resources that the pass needs from end to end.
    fn spawn(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        detail: Detail,
        images: Option<Arc<PassImages>>,
    ) -> Arc<Self> {
        let network = &model.network;
        let tokens = own_tokens(model, batch);
        let mask_bytes = mask_elements(network, batch) * network.element_bytes();
        let replay = Replay::of(network, batch, settings);
        let route_bytes = tokens * replay.map_or(0, |replay| replay.bytes_per_node());
        let geometry_bytes = tokens * network.rotary_bytes_per_token() + mask_bytes + route_bytes;
        let hidden_bytes = tokens * stream_bytes_per_token(network);
        let score_bytes = batch.size.targets * F32_BYTES + batch.size.head_rows * detail.bytes_per_row();
        Arc::new(Self {
            geometry: spawn(commands, "tree geometry", ResourceKind::ACTIVATIONS, geometry_bytes),
            hidden: spawn(commands, "residual stream", ResourceKind::ACTIVATIONS, hidden_bytes),
            scores: spawn(commands, "scores", ResourceKind::EXPERIENCE, score_bytes),
            model: model.clone(),
            batch: batch.clone(),
            slice: Slice::new(&model.mesh.context, batch),
            settings,
            replay,
            images,
            balance: None,
            loss_scale: None,
        })
    }

    fn spawn_handover(&self, commands: &mut Commands, detail: Detail) -> Handover {
        let network = &self.model.network;
        let mut of_layer = |index| {
            let bytes = self.num_tokens() * self.layer_memory(index).saved;
            spawn(commands, format!("activations, layer {index}"), ResourceKind::ACTIVATIONS, bytes)
        };
        let activations = (0..network.architecture.num_layers()).map(&mut of_layer).collect();
        let d_score_bytes = (1 + u64::from(detail == Detail::Entropies)) * self.batch.size.targets * F32_BYTES;
        let d_scores = spawn(commands, "gradient of scores", ResourceKind::EXPERIENCE, d_score_bytes);
        let logit_bytes = self.most_head_rows() * logit_bytes_per_row(network);
        let logits = self.keeps_logits().then(|| spawn(commands, "logits", ResourceKind::ACTIVATIONS, logit_bytes));
        Handover { activations, logits, d_scores }
    }

    fn forward_only(self: &Arc<Self>, detail: Detail, last: Stage) -> Vec<Stage> {
        let head = self
            .head_forward(detail, None)
            .needs(Access::Consume, [self.hidden, self.geometry])
            .needs(Access::Consume, self.images.as_ref().map(|images| images.rows));
        self.trunk_forward(None).into_iter().chain([head, last]).collect()
    }

    /// The embeddings and the layers. If a backward pass follows, each layer creates its one of `activations`.
    fn trunk_forward(self: &Arc<Self>, activations: Option<&[Entity]>) -> Vec<Stage> {
        let embed = Stage::new(EmbeddingForward(self.clone()))
            .needs(Access::Read, self.model.resources([Shard::Embedding]))
            .needs(Access::Create, [self.hidden, self.geometry])
            .needs(Access::Create, self.images.iter().flat_map(|images| images.resources()))
            .costs(0, self.embedding_scratch_bytes());
        let layers = (0..self.model.network.architecture.num_layers()).map(|index| {
            let saved = activations.map(|all| all[index]);
            let memory = self.layer_memory(index);
            let per_token = if saved.is_some() { memory.training_scratch } else { memory.scoring_scratch };
            let stage = Stage::new(LayerForward { pass: self.clone(), index, saved });
            let images = self.images.as_ref().filter(|images| images.adds_after(index));
            let stage = stage.needs(Access::Read, images.map(|images| images.rows));
            self.through_layer(stage, index, 1, self.layer_scratch_bytes(index, per_token)).needs(Access::Create, saved)
        });
        [embed].into_iter().chain(layers).collect()
    }

    fn head_forward(self: &Arc<Self>, detail: Detail, kept: Option<Entity>) -> Stage {
        self.through_head(Stage::new(HeadForward { pass: self.clone(), detail, kept }), 1)
            .needs(Access::Create, [self.scores].into_iter().chain(kept))
    }

    fn backward(self: &Arc<Self>, gradients: &PerShard, handover: &Handover) -> Vec<Stage> {
        let network = &self.model.network;
        let &Handover { d_scores, logits: kept, .. } = handover;
        let head_gradients = network.architecture.head_shards().filter_map(|shard| gradients.find(shard));
        let head = Stage::new(HeadBackward { pass: self.clone(), gradients: gradients.clone(), d_scores, kept });
        let head = self
            .through_head(head, self.backward_products() + u64::from(kept.is_none()))
            .needs(Access::Write, head_gradients.chain([self.hidden]))
            .needs(Access::Consume, [self.scores, d_scores].into_iter().chain(kept));

        let layer_work = self.backward_products() + u64::from(self.settings.recompute);
        let layers = handover.activations.iter().enumerate().rev().map(|(index, &saved)| {
            let shard = Shard::Layer(index);
            let scratch_bytes = self.layer_scratch_bytes(index, self.layer_memory(index).backward_scratch)
                + network.cost(shard).fixed_backward_bytes
                + network.product_bytes(network.cost(shard).largest_parameter);
            let stage = Stage::new(LayerBackward { pass: self.clone(), index, saved, gradients: gradients.clone() });
            let images = self.images.as_ref().filter(|images| images.adds_after(index));
            self.through_layer(stage, index, layer_work, scratch_bytes)
                .needs(Access::Write, images.and_then(|images| images.d_features()))
                .needs(
                    Access::Write,
                    network.architecture.graph_shards(shard).into_iter().filter_map(|shard| gradients.find(shard)),
                )
                .needs(Access::Consume, [saved])
        });

        let embed = Stage::new(EmbeddingBackward { pass: self.clone(), gradients: gradients.clone() })
            .needs(Access::Write, gradients.find(Shard::Embedding))
            .needs(Access::Write, self.images.as_ref().and_then(|images| images.d_features()))
            .needs(Access::Consume, [self.hidden, self.geometry])
            .needs(Access::Consume, self.images.as_ref().map(|images| images.rows))
            .costs(0, self.embedding_scratch_bytes());
        [head].into_iter().chain(layers).chain([embed]).collect()
    }

    /// Adds the needs and cost of a stage that does `work` times a layer's forward pass.
    fn through_layer(&self, stage: Stage, index: usize, work: u64, scratch_bytes: u64) -> Stage {
        let network = &self.model.network;
        let shard = Shard::Layer(index);
        let mut flops = network.forward_flops(shard, self.batch.tree.tokens.len());
        let mut scratch_bytes = scratch_bytes + network.workspace_bytes() + network.cost(shard).prepared_bytes;
        if let Some(shape) = network.attention(index) {
            flops += shape.flops(self.batch.attention.pairs(shape.window));
            if AttentionKernel::best_for(network, shape).is_flash() {
                scratch_bytes += flash_scratch_bytes(shape, self.batch.size.tokens, self.batch.size.sequences);
            }
        }
        stage
            .needs(Access::Read, self.model.resources(network.architecture.graph_shards(shard)))
            .needs(Access::Read, [self.geometry].into_iter().chain(self.loss_scale.map(LossScale::resource)))
            .needs(Access::Write, [self.hidden])
            .costs(work * flops / self.ranks() as u64, scratch_bytes)
    }

    /// Adds the needs and cost of a stage that does `work` times the head's forward pass.
    fn through_head(&self, stage: Stage, work: u64) -> Stage {
        let network = &self.model.network;
        let slice_elements = (self.vocabulary_slice() * network.architecture.outline.hidden_size) as u64;
        // Going backward there is also a new residual stream, and in bf16 a slice of the weights' gradient.
        let backward_bytes =
            self.num_tokens() * stream_bytes_per_token(network) + network.product_bytes(slice_elements);
        let scratch_bytes = self.most_head_rows() * self.settings.head_scratch_per_row(network)
            + self.batch.size.targets * Head::SCRATCH_PER_TARGET
            + backward_bytes
            + network.cost(Shard::Head).prepared_bytes
            + network.workspace_bytes();
        let flops = work * network.forward_flops(Shard::Head, self.slice.rows.len());
        stage.needs(Access::Read, self.model.resources(network.architecture.head_shards())).costs(flops, scratch_bytes)
    }

    /// What looking up the embeddings, or adding to their gradient, holds beside the residual stream.
    fn embedding_scratch_bytes(&self) -> u64 {
        let network = &self.model.network;
        let streams = 1 + u64::from(self.images.is_some());
        let per_token = streams * stream_bytes_per_token(network) + 2 * network.rotary_bytes_per_token();
        self.num_tokens() * per_token + mask_elements(network, &self.batch) * 2 * F32_BYTES
    }

    /// The scratch of a stage of `layer`. Experts that ranks divide take the tokens of the busiest of those ranks.
    fn layer_scratch_bytes(&self, layer: usize, per_token: u64) -> u64 {
        let network = &self.model.network;
        match expert_peers(&self.model, self.batch.most_tokens()) {
            Some(peers) if network.architecture.expert_layers.contains(&layer) => {
                peers.most_tokens as u64 * (per_token + expert_exchange_bytes(network, peers.process_group.size()))
            }
            _ => self.num_tokens() * per_token,
        }
    }

    fn layer_memory(&self, layer: usize) -> LayerMemory {
        self.settings.layer_memory(&self.model.network, layer, self.ranks())
    }

    fn num_tokens(&self) -> u64 {
        own_tokens(&self.model, &self.batch)
    }

    /// The most rows that go through the head on any one rank.
    fn most_head_rows(&self) -> u64 {
        self.batch.size.head_rows.min(self.num_tokens())
    }
}

/// The tokens of one rank's slice of `batch`.
fn own_tokens(model: &Model, batch: &MicroBatch) -> u64 {
    batch.size.tokens.div_ceil(model.mesh.context.size() as u64)
}

fn mask_elements(network: &Network, batch: &MicroBatch) -> u64 {
    if needs_masks(network) { batch.size.mask_elements } else { 0 }
}

pub(crate) fn spawn(
    commands: &mut Commands,
    name: impl Into<Cow<'static, str>>,
    kind: ResourceKind,
    bytes: u64,
) -> Entity {
    commands.spawn((Name::new(name), Footprint::new(kind, bytes))).id()
}

//! Lays out a micro-batch's way through a model as stages, with a resource for all that they hand on.

use std::sync::Arc;

use anyhow::Result;
use bevy_ecs::prelude::{Commands, Entity, Name};
use tch::{Device, Tensor};
use tidepool_device::StageContext;
use tidepool_kernels::RowTargets;
use tidepool_model::{
    Detail, Head, Layer, LayerActivations, Model, Network, Output, PerShard, Rotary, Shard, Targets, idle,
    insert_collectives,
};
use tidepool_torch::indices;
use tidepool_world::{Access, Footprint, ResourceKind, Stage};

use crate::backward::{EmbeddingBackward, HeadBackward, LayerBackward};
use crate::columns::RecordScores;
use crate::context::{Slice, share_heads};
use crate::forward::{EmbeddingForward, HeadForward, LayerForward};
use crate::tree_attention::flash_scratch_bytes;
use crate::{AttentionKernel, LossInputs, MicroBatch, PassGradients, ScoreColumns};

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// How a pass takes log-probabilities.
#[derive(Debug, Clone, Copy)]
pub struct PassSettings {
    /// The rollout's temperature.
    pub temperature: f64,
    /// How many rows of the output weights are multiplied at once.
    pub vocabulary_slice: usize,
    /// Whether a layer saves only its input, and runs forward again before it runs backward.
    pub recompute: bool,
    /// Whether the head saves its logits, in place of computing them again going backward.
    pub keep_logits: bool,
}

impl PassSettings {
    /// About how many bytes each token of a training pass takes at its peak, beside weights and gradients, on each of
    /// the `ranks` that slice it.
    pub fn training_bytes_per_token(&self, network: &Network, ranks: usize) -> u64 {
        let architecture = &network.architecture;
        let geometry_and_hidden = (2 * architecture.head_dim + architecture.hidden_size) as u64 * F32_BYTES;
        let scratch = self.backward_scratch_per_token(network, ranks).max(self.head_scratch_per_row(network));
        let saved = architecture.num_hidden_layers as u64 * self.saved_per_token(network, ranks);
        let logits = if self.keep_logits { logit_bytes_per_row(network) } else { 0 };
        (saved + logits + geometry_and_hidden + scratch).div_ceil(ranks as u64)
    }

    fn saved_per_token(&self, network: &Network, ranks: usize) -> u64 {
        if self.recompute {
            network.architecture.hidden_size as u64 * F32_BYTES
        } else {
            activations_per_token(network, ranks)
        }
    }

    fn backward_scratch_per_token(&self, network: &Network, ranks: usize) -> u64 {
        let recomputed = if self.recompute { activations_per_token(network, ranks) } else { 0 };
        Layer::backward_scratch_per_token(network) + Slice::scratch_per_node(network, ranks) + recomputed
    }

    fn head_scratch_per_row(&self, network: &Network) -> u64 {
        Head::scratch_per_row(network, self.vocabulary_slice)
    }
}

/// On any one rank of those that split the vocabulary.
fn logit_bytes_per_row(network: &Network) -> u64 {
    Head::logits_per_row(network) * F32_BYTES
}

/// Whether attention is flash attention, which has scratch of its own and no masks.
pub(crate) fn uses_flash(network: &Network) -> bool {
    matches!(AttentionKernel::for_network(network), AttentionKernel::Flash)
}

fn mask_elements(network: &Network, batch: &MicroBatch) -> u64 {
    if uses_flash(network) { 0 } else { batch.size.mask_elements }
}

/// A layer's activations, with attention's log totals.
fn activations_per_token(network: &Network, ranks: usize) -> u64 {
    LayerActivations::bytes_per_token(network) + share_heads(network, ranks).1 as u64 * ranks as u64 * F32_BYTES
}

/// One micro-batch on its way through one model.
#[derive(Debug, Clone)]
pub struct Pass {
    pub(crate) model: Model,
    pub(crate) batch: Arc<MicroBatch>,
    pub(crate) slice: Slice,
    pub(crate) settings: PassSettings,
    /// What every layer needs to know of the tree: the cosines, the sines, then the masks.
    pub(crate) geometry: Entity,
    /// The residual stream on the way up, and its gradient on the way down.
    pub(crate) hidden: Entity,
    /// The head's [`Scores`](tidepool_model::Scores).
    pub(crate) scores: Entity,
}

impl Pass {
    /// Spawns the resources that the pass needs from end to end.
    fn spawn(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        detail: Detail,
    ) -> Arc<Self> {
        let (architecture, tokens) = (&model.network.architecture, own_tokens(model, batch));
        let mask_bytes = mask_elements(&model.network, batch) * model.network.element_bytes();
        let geometry_bytes = 2 * tokens * architecture.head_dim as u64 * F32_BYTES + mask_bytes;

        let hidden_bytes = tokens * architecture.hidden_size as u64 * F32_BYTES;
        let score_bytes = batch.size.targets * F32_BYTES + batch.size.head_rows * detail.bytes_per_row();
        Arc::new(Self {
            geometry: spawn(commands, "tree geometry", ResourceKind::ACTIVATIONS, geometry_bytes),
            hidden: spawn(commands, "residual stream", ResourceKind::ACTIVATIONS, hidden_bytes),
            scores: spawn(commands, "scores", ResourceKind::EXPERIENCE, score_bytes),
            model: model.clone(),
            batch: batch.clone(),
            slice: Slice::new(model, batch),
            settings,
        })
    }

    /// A forward pass that fills its part of `columns`: with log-probabilities or values, and any statistics.
    pub fn score(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        columns: &ScoreColumns,
    ) -> Vec<Stage> {
        let (model, whole_buffers) = model.gathered(commands);
        let pass = Self::spawn(commands, &model, batch, settings, columns.detail());
        let record = Stage::new(RecordScores { batch: batch.clone(), scores: pass.scores, columns: columns.clone() })
            .needs(Access::Write, columns.resources())
            .needs(Access::Consume, [pass.scores])
            .costs(0, batch.size.targets * Head::SCRATCH_PER_TARGET);
        insert_collectives(commands, pass.forward_only(columns.detail(), record), whole_buffers)
    }

    /// A forward pass and the loss, for its metrics alone. It changes no weight, gradient or optimizer state.
    pub fn evaluate(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        inputs: LossInputs,
    ) -> Vec<Stage> {
        let (model, whole_buffers) = model.gathered(commands);
        let pass = Self::spawn(commands, &model, batch, settings, inputs.detail());
        insert_collectives(
            commands,
            pass.forward_only(inputs.detail(), inputs.into_stage(batch, pass.scores, None)),
            whole_buffers,
        )
    }

    /// A forward pass, the loss, and a backward pass that adds to `gradients`.
    pub fn train(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        settings: PassSettings,
        (inputs, gradients): (LossInputs, &PassGradients<'_>),
    ) -> Vec<Stage> {
        let ([(upward, up), (downward, down)], (gradients, sums)) =
            ([(); 2].map(|()| model.gathered(commands)), gradients.for_pass(commands, model));
        let (detail, pass) = (inputs.detail(), Self::spawn(commands, &upward, batch, settings, inputs.detail()));
        let (network, architecture) = (&pass.model.network, &pass.model.network.architecture);
        let saved_bytes = pass.num_tokens() * pass.settings.saved_per_token(network, pass.ranks());
        let saved: Vec<_> = (0..architecture.num_hidden_layers)
            .map(|index| spawn(commands, format!("activations, layer {index}"), ResourceKind::ACTIVATIONS, saved_bytes))
            .collect();
        let d_score_bytes = (1 + u64::from(detail == Detail::Entropies)) * batch.size.targets * F32_BYTES;
        let d_scores = spawn(commands, "gradient of scores", ResourceKind::EXPERIENCE, d_score_bytes);
        let logit_bytes = pass.most_head_rows() * logit_bytes_per_row(network);
        let logits = pass.keeps_logits().then(|| spawn(commands, "logits", ResourceKind::ACTIVATIONS, logit_bytes));

        let mut stages = pass.trunk_forward(|index| Some(saved[index]));
        stages.push(pass.head_forward(detail, logits).needs(Access::Read, [pass.hidden]));
        stages.push(inputs.into_stage(batch, pass.scores, Some(d_scores)));
        stages.extend(Arc::new(Self { model: downward, ..Self::clone(&pass) }).backward(
            &gradients,
            (&saved, logits),
            d_scores,
        ));
        insert_collectives(commands, stages, [up, down, sums].concat())
    }

    /// For a rank that has no micro-batch left: the collectives of a pass, in the same order, and none of its work.
    pub fn stand_by(commands: &mut Commands, model: &Model, gradients: Option<&PassGradients<'_>>) -> Vec<Stage> {
        let architecture = &model.network.architecture;
        let (head, layers) = (
            Vec::from_iter(architecture.head_shards()),
            (0..architecture.num_hidden_layers).map(|index| vec![Shard::Layer(index)]),
        );
        let (upward, mut whole_buffers) = model.gathered(commands);
        let forward = [vec![Shard::Embedding]].into_iter().chain(layers.clone()).chain([head.clone(), Vec::new()]);
        let mut stages = Vec::from_iter(forward.map(|shards| idle().needs(Access::Read, upward.resources(shards))));
        if let Some(gradients) = gradients {
            let ((downward, down), (gradients, sums)) = (model.gathered(commands), gradients.for_pass(commands, model));
            let adding = |shards: &[Shard]| {
                idle().needs(Access::Write, shards.iter().filter_map(|&shard| gradients.find(shard)))
            };
            let backward = [head].into_iter().chain(layers.rev());
            stages.extend(backward.map(|shards| adding(&shards).needs(Access::Read, downward.resources(shards))));
            stages.push(adding(&[Shard::Embedding]));
            whole_buffers.extend([down, sums].concat());
        }
        if whole_buffers.is_empty() { Vec::new() } else { insert_collectives(commands, stages, whole_buffers) }
    }

    fn forward_only(self: &Arc<Self>, detail: Detail, last: Stage) -> Vec<Stage> {
        let head = self.head_forward(detail, None).needs(Access::Consume, [self.hidden, self.geometry]);
        self.trunk_forward(|_| None).into_iter().chain([head, last]).collect()
    }

    fn trunk_forward(self: &Arc<Self>, saved: impl Fn(usize) -> Option<Entity>) -> Vec<Stage> {
        let embed = Stage::new(EmbeddingForward(self.clone()))
            .needs(Access::Read, self.model.resources([Shard::Embedding]))
            .needs(Access::Create, [self.hidden, self.geometry])
            .costs(0, self.embedding_scratch_bytes());
        let network = &self.model.network;
        let layers = (0..self.model.network.architecture.num_hidden_layers).map(|index| {
            let stage = Stage::new(LayerForward { pass: self.clone(), index, saved: saved(index) });
            let is_kept = saved(index).is_some() && !self.settings.recompute;
            let per_token = Layer::forward_scratch_per_token(network)
                + Slice::scratch_per_node(network, self.ranks())
                + if is_kept { 0 } else { activations_per_token(network, self.ranks()) };
            self.through_layer(stage, index, 1, self.num_tokens() * per_token).needs(Access::Create, saved(index))
        });
        [embed].into_iter().chain(layers).collect()
    }

    fn head_forward(self: &Arc<Self>, detail: Detail, kept: Option<Entity>) -> Stage {
        self.through_head(Stage::new(HeadForward { pass: self.clone(), detail, kept }), 1)
            .needs(Access::Create, [self.scores].into_iter().chain(kept))
    }

    fn backward(
        self: &Arc<Self>,
        gradients: &PerShard,
        (saved, kept): (&[Entity], Option<Entity>),
        d_scores: Entity,
    ) -> Vec<Stage> {
        let head = Stage::new(HeadBackward { pass: self.clone(), gradients: gradients.clone(), d_scores, kept });
        let head = self
            .through_head(head, self.backward_products() + u64::from(kept.is_none()))
            .needs(Access::Write, self.head_shards().filter_map(|shard| gradients.find(shard)).chain([self.hidden]))
            .needs(Access::Consume, [self.scores, d_scores].into_iter().chain(kept));
        let (network, shape) = (&self.model.network, &self.model.network.architecture);
        let largest_product = network.product_bytes((2 * network.mlp_width() * shape.hidden_size) as u64);
        let scratch_bytes =
            self.num_tokens() * self.settings.backward_scratch_per_token(network, self.ranks()) + largest_product;
        let layers = saved.iter().enumerate().rev().map(|(index, &saved)| {
            let stage = Stage::new(LayerBackward { pass: self.clone(), index, saved, gradients: gradients.clone() });
            self.through_layer(
                stage,
                index,
                self.backward_products() + u64::from(self.settings.recompute),
                scratch_bytes,
            )
            .needs(Access::Write, gradients.find(Shard::Layer(index)))
            .needs(Access::Consume, [saved])
        });
        let embed = Stage::new(EmbeddingBackward { pass: self.clone(), gradients: gradients.clone() })
            .needs(Access::Write, gradients.find(Shard::Embedding))
            .needs(Access::Consume, [self.hidden, self.geometry])
            .costs(0, self.embedding_scratch_bytes());
        [head].into_iter().chain(layers).chain([embed]).collect()
    }

    /// How many products the backward pass takes for each of the forward pass. Frozen weights need no gradient.
    fn backward_products(&self) -> u64 {
        if self.model.network.lora.is_some() { 1 } else { 2 }
    }

    /// Adds the needs and cost of a stage that does `work` times a layer's forward pass.
    fn through_layer(&self, stage: Stage, index: usize, work: u64, scratch_bytes: u64) -> Stage {
        let (network, tokens) = (&self.model.network, self.batch.tree.tokens.len());
        let query_width = (network.heads() * network.architecture.head_dim) as u64;
        let flops =
            network.forward_flops(Shard::Layer(index), tokens) + 4 * self.batch.attention.pairs() as u64 * query_width;
        let size = self.batch.size;
        let flash_bytes =
            if uses_flash(network) { flash_scratch_bytes(network, size.tokens, size.sequences) } else { 0 };
        stage
            .needs(Access::Read, self.model.resources([Shard::Layer(index)]))
            .needs(Access::Read, [self.geometry])
            .needs(Access::Write, [self.hidden])
            .costs(work * flops / self.ranks() as u64, scratch_bytes + flash_bytes + network.workspace_bytes())
    }

    /// The same for the head.
    fn through_head(&self, stage: Stage, work: u64) -> Stage {
        let (network, rows) = (&self.model.network, self.slice.rows.len());
        let hidden = network.architecture.hidden_size as u64;
        // Going backward there is also a new residual stream, and in bf16 a slice of the weights' gradient.
        let backward_bytes =
            self.num_tokens() * hidden * F32_BYTES + network.product_bytes(self.vocabulary_slice() as u64 * hidden);
        let scratch_bytes = self.most_head_rows() * self.settings.head_scratch_per_row(network)
            + self.batch.size.targets * Head::SCRATCH_PER_TARGET
            + backward_bytes
            + network.workspace_bytes();
        let flops = work * network.forward_flops(Shard::Head, rows);
        stage.needs(Access::Read, self.model.resources(self.head_shards())).costs(flops, scratch_bytes)
    }

    /// What looking up the embeddings, or adding to their gradient, holds beside the residual stream.
    fn embedding_scratch_bytes(&self) -> u64 {
        let architecture = &self.model.network.architecture;
        let per_token = (architecture.hidden_size + 4 * architecture.head_dim) as u64 * F32_BYTES;
        self.num_tokens() * per_token + mask_elements(&self.model.network, &self.batch) * 2 * F32_BYTES
    }

    fn num_tokens(&self) -> u64 {
        own_tokens(&self.model, &self.batch)
    }

    /// On any one rank.
    fn most_head_rows(&self) -> u64 {
        self.batch.size.head_rows.min(self.num_tokens())
    }

    /// How many slice the batch.
    pub(crate) fn ranks(&self) -> usize {
        self.model.mesh.context.size()
    }

    fn head_shards(&self) -> impl Iterator<Item = Shard> {
        self.model.network.architecture.head_shards()
    }

    fn vocabulary_slice(&self) -> i64 {
        self.settings.vocabulary_slice.min(self.model.network.vocabulary as usize) as i64
    }
}

/// What the kernels of several stages share.
impl Pass {
    pub(crate) fn gives_tokens(&self) -> bool {
        self.model.network.architecture.output == Output::Tokens
    }

    pub(crate) fn attention_kernel(&self) -> AttentionKernel {
        AttentionKernel::for_network(&self.model.network)
    }

    pub(crate) fn keeps_logits(&self) -> bool {
        self.settings.keep_logits && self.gives_tokens()
    }

    pub(crate) fn tokens(&self, device: Device) -> Tensor {
        self.slice.of_nodes(self.batch.tree.tokens.iter().map(|&token| token as usize), device)
    }

    /// Those of this rank's slice. A slice that has none gives one for no target, since kernels take no empty batch.
    pub(crate) fn head_nodes(&self, device: Device) -> Tensor {
        let own = self.batch.head_nodes[self.slice.rows.clone()].iter().map(|node| node - self.slice.first_node());
        indices(own.chain(self.slice.rows.is_empty().then_some(0)), device)
    }

    /// The targets that those predict.
    pub(crate) fn targets(&self, device: Device) -> Targets {
        let tokens = Vec::from_iter(self.batch.samples().flat_map(|one| &one.response));
        let row_and_token = |&target: &usize| (self.batch.target_rows[target] - self.slice.rows.start, *tokens[target]);
        let own = Vec::from_iter(self.slice.targets.iter().map(row_and_token));
        Targets {
            tokens: RowTargets::new(&own, self.slice.rows.len().max(1), device),
            temperature: self.settings.temperature,
            vocabulary_slice: self.vocabulary_slice(),
        }
    }

    pub(crate) fn rotary_and_masks(&self, context: &StageContext<'_>) -> Result<(Rotary, Vec<Tensor>)> {
        let tensors = &context.read(self.geometry)?.tensors;
        let rotary = Rotary { cos: tensors[0].shallow_clone(), sin: tensors[1].shallow_clone() };
        Ok((rotary, tensors[2..].iter().map(Tensor::shallow_clone).collect()))
    }
}

fn own_tokens(model: &Model, batch: &MicroBatch) -> u64 {
    batch.size.tokens.div_ceil(model.mesh.context.size() as u64)
}

fn spawn(
    commands: &mut Commands,
    name: impl Into<std::borrow::Cow<'static, str>>,
    kind: ResourceKind,
    bytes: u64,
) -> Entity {
    commands.spawn((Name::new(name), Footprint::new(kind, bytes))).id()
}

//! The kernels of a forward pass.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::Tensor;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{Rotary, Scores};
use tidepool_torch::indices;

use crate::{AttentionKernel, Pass};

pub(crate) struct EmbeddingForward(pub Arc<Pass>);

pub(crate) struct LayerForward {
    pub pass: Arc<Pass>,
    pub index: usize,
    /// Where what the backward pass needs goes. None when no backward pass follows.
    pub saved: Option<Entity>,
}

pub(crate) struct HeadForward {
    pub pass: Arc<Pass>,
    pub with_entropies: bool,
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(embedding_forward).register_kernel(layer_forward).register_kernel(head_forward);
}

fn embedding_forward(EmbeddingForward(pass): &EmbeddingForward, context: &mut StageContext<'_>) -> Result<()> {
    let (network, device) = (&pass.model.network, context.device());
    context.create(pass.hidden, pass.model.embedding(context)?.forward(&pass.tokens(device)))?;

    let Rotary { cos, sin } =
        Rotary::new(&network.architecture.rope, &indices(pass.batch.tree.positions.iter().copied(), device));
    let geometry: Vec<_> = [cos, sin].into_iter().chain(pass.batch.attention.masks(network.kind, device)).collect();
    context.create(pass.geometry, geometry)
}

fn layer_forward(LayerForward { pass, index, saved }: &LayerForward, context: &mut StageContext<'_>) -> Result<()> {
    let input = context.tensor(pass.hidden)?;
    let (output, activations) = run_layer(pass, *index, input.shallow_clone(), context)?;
    *context.write(pass.hidden)? = output.into();
    saved.map_or(Ok(()), |saved| context.create(saved, if pass.settings.recompute { vec![input] } else { activations }))
}

/// The layer's output, and its activations followed by attention's log totals.
pub(crate) fn run_layer(
    pass: &Pass,
    index: usize,
    input: Tensor,
    context: &StageContext<'_>,
) -> Result<(Tensor, Vec<Tensor>)> {
    let layer = pass.model.layer(index, context)?;
    let ((rotary, masks), kernel) = (pass.rotary_and_masks(context)?, AttentionKernel::for_device(context.device()));
    let mut log_totals = None;
    let (output, activations) = layer.forward(input, &rotary, |heads| {
        let (attended, totals) = pass.batch.attention.forward(kernel, &masks, heads);
        log_totals = Some(totals);
        attended
    });
    Ok((output, activations.into_tensors().into_iter().chain(log_totals).collect()))
}

fn head_forward(HeadForward { pass, with_entropies }: &HeadForward, context: &mut StageContext<'_>) -> Result<()> {
    let device = context.device();
    let hidden = context.tensor(pass.hidden)?.index_select(0, &pass.head_nodes(device));
    let Scores { logprobs, log_totals, entropies } =
        pass.model.head(context)?.score(&hidden, &pass.targets(device), *with_entropies);
    context.create(pass.scores, [logprobs, log_totals].into_iter().chain(entropies).collect::<Vec<_>>())
}

/// Views of what [`head_forward`] stored in `resource`.
pub(crate) fn read_scores(resource: Entity, context: &StageContext<'_>) -> Result<Scores> {
    let tensors = &context.read(resource)?.tensors;
    let entropies = tensors.get(2).map(Tensor::shallow_clone);
    Ok(Scores { logprobs: tensors[0].shallow_clone(), log_totals: tensors[1].shallow_clone(), entropies })
}

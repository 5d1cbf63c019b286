//! The kernels of a backward pass.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_kernels::annotate;
use tidepool_model::{Embedding, HeadGradients, PerShard, Scores, Shard};

use crate::pass::Pass;

pub(crate) struct HeadBackward {
    pub pass: Arc<Pass>,
    pub gradients: PerShard,
    /// The gradient of each target's log-probability, then of its entropy if the loss has one.
    pub d_scores: Entity,
    /// Any logits that the forward pass kept.
    pub kept: Option<Entity>,
}

pub(crate) struct LayerBackward {
    pub pass: Arc<Pass>,
    pub index: usize,
    pub saved: Entity,
    pub gradients: PerShard,
}

pub(crate) struct EmbeddingBackward {
    pub pass: Arc<Pass>,
    pub gradients: PerShard,
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(head_backward).register_kernel(layer_backward).register_kernel(embedding_backward);
}

fn head_backward(
    HeadBackward { pass, gradients, d_scores, kept }: &HeadBackward,
    context: &mut StageContext<'_>,
) -> Result<()> {
    let hidden = context.tensor(pass.hidden)?;
    let nodes = pass.head_nodes(context.device());
    if pass.slice.rows.is_empty() {
        *context.write(pass.hidden)? = hidden.zeros_like().into();
        return Ok(());
    }
    let logits = match kept {
        Some(kept) => std::mem::take(&mut context.write(*kept)?.tensors),
        None => Vec::new(),
    };
    let gradients = pass.model.gradients(gradients, pass.model.network.architecture.head_shards(), context)?;
    let d_scores = Vec::from_iter(context.read(*d_scores)?.tensors.iter().map(|all| pass.slice.of_targets(all)));
    let rows = hidden.index_select(0, &nodes);
    let targets = pass.targets(context.device());
    let d_rows = if pass.gives_tokens() {
        let scores = pass.slice.of_scores(&Scores::view(&context.read(pass.scores)?.tensors));
        let d_scores = HeadGradients { logprobs: &d_scores[0], entropies: d_scores.get(1) };
        pass.model.head(context)?.backward(&gradients, &rows, &targets, &scores, logits, d_scores)?
    } else {
        pass.model.scalar_head(context)?.backward(&gradients, &rows, &targets.tokens.rows, &d_scores[0])?
    };
    drop(rows);
    *context.write(pass.hidden)? = hidden.zeros_like().index_copy_(0, &nodes, &d_rows).into();
    Ok(())
}

fn layer_backward(stage: &LayerBackward, context: &mut StageContext<'_>) -> Result<()> {
    let pass = &stage.pass;
    let shard = Shard::Layer(stage.index);
    let layer = pass.model.layer(stage.index, context)?;
    let view = pass.view_for(stage.index, context)?;
    let shards = pass.model.network.architecture.graph_shards(shard);
    let gradients = pass.model.network.view(shard, &pass.model.gradients(&stage.gradients, shards, context)?);
    let mut activations = std::mem::take(&mut context.write(stage.saved)?.tensors);
    if pass.settings.recompute {
        (_, activations) = layer.forward_keeping(activations.remove(0), view.context())?;
    }
    if let Some(images) = &pass.images {
        images.add_after_backward(pass, stage.index, context)?;
    }
    let d_input = layer.backward(&gradients, activations, view.context(), context.tensor_mut(pass.hidden)?)?;
    *context.write(pass.hidden)? = d_input.into();
    Ok(())
}

fn embedding_backward(
    EmbeddingBackward { pass, gradients }: &EmbeddingBackward,
    context: &mut StageContext<'_>,
) -> Result<()> {
    if let Some(images) = &pass.images {
        images.embed_backward(pass, context)?;
    }
    if gradients.find(Shard::Embedding).is_some() {
        let gradients = pass.model.gradients(gradients, [Shard::Embedding], context)?;
        Embedding::view(&pass.model.network, &gradients)
            .accumulate(&pass.tokens(context.device()), &context.tensor(pass.hidden)?);
    }
    annotate(c"tidepool::micro_batch_end", || ());
    Ok(())
}

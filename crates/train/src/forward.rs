//! The kernels of a forward pass.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::Kind;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_kernels::annotate;
use tidepool_model::{Detail, Residual, Scores, Shard};

use crate::pass::Pass;

pub(crate) struct EmbeddingForward(pub Arc<Pass>);

pub(crate) struct LayerForward {
    pub pass: Arc<Pass>,
    pub index: usize,
    /// Where what the backward pass needs goes. None when no backward pass follows.
    pub saved: Option<Entity>,
}

pub(crate) struct HeadForward {
    pub pass: Arc<Pass>,
    pub detail: Detail,
    /// Where the logits go, if the backward pass is not to compute them again.
    pub kept: Option<Entity>,
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(embedding_forward).register_kernel(layer_forward).register_kernel(head_forward);
}

fn embedding_forward(EmbeddingForward(pass): &EmbeddingForward, context: &mut StageContext<'_>) -> Result<()> {
    annotate(c"tidepool::micro_batch_start", || ());
    let device = context.device();
    let mut hidden = pass.model.embedding(context)?.forward(&pass.tokens(device))?;
    if let Some(images) = &pass.images {
        images.embed(pass, &mut hidden, context)?;
    }
    context.create(pass.hidden, hidden)?;
    context.create(pass.geometry, pass.make_geometry(device))
}

fn layer_forward(LayerForward { pass, index, saved }: &LayerForward, context: &mut StageContext<'_>) -> Result<()> {
    if *index == 0 {
        let flops = ForwardFlops::of(pass);
        let (key, total) = match saved {
            Some(_) => ("timing/train_flops", flops.with_backward(pass)),
            None => ("timing/score_flops", flops.projections + flops.attention + flops.head),
        };
        context.metrics().add(key, total as f64 / pass.ranks() as f64);
    }
    let layer = pass.model.layer(*index, context)?;
    let view = pass.view_for(*index, context)?;
    let input = context.tensor(pass.hidden)?;
    let (mut output, activations) = if saved.is_some() && !pass.settings.recompute {
        layer.forward_keeping(input, view.context())?
    } else {
        (layer.forward(Residual::new(input.shallow_clone()), view.context())?.into_sum(), vec![input])
    };
    if let Some(images) = &pass.images {
        images.add_after(*index, &mut output, context)?;
    }
    *context.write(pass.hidden)? = output.into();
    saved.map_or(Ok(()), |saved| context.create(saved, activations))
}

/// The arithmetic of a whole forward pass. Adapters and padding are not counted.
struct ForwardFlops {
    projections: u64,
    attention: u64,
    head: u64,
}

impl ForwardFlops {
    fn of(pass: &Pass) -> Self {
        let network = &pass.model.network;
        let positions = &pass.batch.tree.positions;
        Self {
            projections: network.projection_flops(positions.len()),
            attention: network.attention_flops(positions.iter().copied()),
            head: network.forward_flops(Shard::Head, pass.batch.head_nodes.len()),
        }
    }

    /// The total with the backward pass, which computes attention's scores again, and any logits that were not kept.
    fn with_backward(&self, pass: &Pass) -> u64 {
        let layer_forwards = 1 + u64::from(pass.settings.recompute);
        let head_forwards = 2 - u64::from(pass.keeps_logits());
        self.projections * (layer_forwards + pass.backward_products())
            + self.attention * (2 * layer_forwards + 5) / 2
            + self.head * (head_forwards + pass.backward_products())
    }
}

fn head_forward(HeadForward { pass, detail, kept }: &HeadForward, context: &mut StageContext<'_>) -> Result<()> {
    let hidden = context.tensor(pass.hidden)?.index_select(0, &pass.head_nodes(context.device()));
    let targets = pass.targets(context.device());
    let mut logits = Vec::new();
    let scores = if pass.gives_tokens() {
        pass.model.head(context)?.score(&hidden, &targets, *detail, kept.map(|_| &mut logits))?
    } else {
        // Values take the place of log-probabilities, and have no normalising sums.
        let values = pass.model.scalar_head(context)?.forward(&hidden, &targets.tokens.rows)?;
        let log_totals = hidden.select(1, 0).zeros_like().to_kind(Kind::Double);
        Scores { logprobs: values, log_totals, entropies: None, squares: None }
    };
    kept.map_or(Ok(()), |kept| context.create(kept, logits))?;
    context.create(pass.scores, pass.slice.join_scores(scores)?)
}

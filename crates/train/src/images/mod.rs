//! The images of a micro-batch: their features go into the residual stream, and any gradient comes back out of it.
//!
//! Shapes: M nodes of this rank's slice, T tokens of the batch's distinct images, H hidden size, F features of a token.

mod encoder;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity};
use tch::{Kind, Tensor};
use tidepool_device::StageContext;
use tidepool_image::ImageToken;
use tidepool_model::{FeatureCache, ImageRows, Model, Network, PerShard};
use tidepool_torch::indices;
use tidepool_world::{ResourceKind, Stage};

pub(crate) use self::encoder::{EncoderPass, idle_encoder_backward};
use crate::micro_batch::MicroBatch;
use crate::pass::Pass;
use crate::pass_stages::spawn;

/// What one pass has of its batch's images.
#[derive(Debug)]
pub(crate) struct PassImages {
    network: Arc<Network>,
    /// Has the features of all the batch's images by the time that the text model starts.
    features: Arc<FeatureCache>,
    /// The [`ImageRows`] of this rank's slice. It has no tensor if the slice has no token of an image.
    pub rows: Entity,
    /// The encoder's pass, if that has a backward half.
    trained: Option<Arc<EncoderPass>>,
}

impl PassImages {
    /// The images of `batch`, if it has any, with the stages that encode them. A training pass has `gradients`.
    pub fn spawn(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        gradients: Option<&PerShard>,
    ) -> (Option<Arc<Self>>, Vec<Stage>) {
        let network = model.network.clone();
        let num_tokens = batch.size.image_tokens;
        // A plan gives its largest batch all the images that it could have, whatever the model.
        if num_tokens == 0 || (network.architecture.encoder().is_none() && batch.images().next().is_none()) {
            return (None, Vec::new());
        }
        let features = Arc::default();
        let encoder = EncoderPass::spawn(commands, model, batch, &features, gradients);
        let stages = encoder.as_ref().map(EncoderPass::forward_stages).unwrap_or_default();

        let row_bytes = num_tokens * (network.feature_bytes() + size_of::<i64>() as u64);
        let rows = spawn(commands, "features of images", ResourceKind::ACTIVATIONS, row_bytes);
        let trained = encoder.filter(|encoder| encoder.d_features().is_some());
        (Some(Arc::new(Self { network, features, rows, trained })), stages)
    }

    pub fn trained_encoder(&self) -> Option<&Arc<EncoderPass>> {
        self.trained.as_ref()
    }

    /// The f32 gradient [T, F] of the features, if the encoder is trained.
    pub fn d_features(&self) -> Option<Entity> {
        self.trained.as_ref()?.d_features()
    }

    /// The resources that [`embed`](Self::embed) creates.
    pub fn resources(&self) -> impl Iterator<Item = Entity> {
        [self.rows].into_iter().chain(self.d_features())
    }

    /// Whether features are added to the residual stream after `layer`.
    pub fn adds_after(&self, layer: usize) -> bool {
        self.network.architecture.encoder().is_some_and(|encoder| encoder.adds_after(layer))
    }

    /// Puts the features in place of the placeholders' embeddings in `hidden` [M, H].
    pub fn embed(&self, pass: &Pass, hidden: &mut Tensor, context: &mut StageContext<'_>) -> Result<()> {
        let tokens = own_tokens(pass);
        let mut tensors = Vec::new();
        if !tokens.is_empty() {
            let features = self.features.get(pass.batch.images().map(|placed| placed.image.id()));
            let rows = ImageRows::upload(&self.network, &tokens, &features, context.device())?;
            rows.embed(hidden);
            tensors = vec![rows.rows, rows.features];
        }
        if let Some(d_features) = self.d_features() {
            let num_tokens: usize = pass.batch.images().map(|placed| placed.num_tokens()).sum();
            let shape = [num_tokens as i64, self.network.require_encoder()?.feature_width()];
            context.create(d_features, Tensor::zeros(shape, (Kind::Float, context.device())))?;
        }
        context.create(self.rows, tensors)
    }

    /// Adds any features that follow `layer` to its `output` [M, H].
    pub fn add_after(&self, layer: usize, output: &mut Tensor, context: &StageContext<'_>) -> Result<()> {
        if self.adds_after(layer)
            && let [rows, features] = &context.read(self.rows)?.tensors[..]
        {
            ImageRows { rows: rows.shallow_clone(), features: features.shallow_clone() }.add_after(layer, output);
        }
        Ok(())
    }

    /// The backward half of [`add_after`](Self::add_after). The pass has the gradient of that layer's output.
    pub fn add_after_backward(&self, pass: &Pass, layer: usize, context: &mut StageContext<'_>) -> Result<()> {
        if self.adds_after(layer) { self.collect_gradient(pass, layer + 1, context) } else { Ok(()) }
    }

    /// The backward half of [`embed`](Self::embed). It leaves no gradient for the placeholder's embedding.
    pub fn embed_backward(&self, pass: &Pass, context: &mut StageContext<'_>) -> Result<()> {
        self.collect_gradient(pass, 0, context)?;
        if let Some(rows) = context.read(self.rows)?.tensors.first().map(Tensor::shallow_clone) {
            let _ = context.tensor_mut(pass.hidden)?.index_fill_(0, &rows, 0.0);
        }
        Ok(())
    }

    /// Adds the residual stream's gradient to that of the features which are `place` widths of the stream along.
    fn collect_gradient(&self, pass: &Pass, place: usize, context: &mut StageContext<'_>) -> Result<()> {
        let Some(d_features) = self.d_features() else { return Ok(()) };
        let mut first_rows = HashMap::new();
        let mut num_rows = 0;
        for placed in pass.batch.images() {
            first_rows.insert(placed.image.id(), num_rows);
            num_rows += placed.num_tokens();
        }
        let tokens = own_tokens(pass);
        if tokens.is_empty() {
            return Ok(());
        }
        let device = context.device();
        let nodes = indices(tokens.iter().map(|&(node, _)| node), device);
        let feature_rows = tokens.iter().map(|(_, token)| first_rows[&token.placed.image.id()] + token.index);
        let d_rows = context.tensor(pass.hidden)?.index_select(0, &nodes);
        let hidden_size = d_rows.size()[1];
        let mut d_own = context.tensor_mut(d_features)?.narrow(1, place as i64 * hidden_size, hidden_size);
        let _ = d_own.index_add_(0, &indices(feature_rows, device), &d_rows);
        Ok(())
    }
}

/// The tokens of images in this rank's slice, each with its node there.
fn own_tokens(pass: &Pass) -> Vec<(usize, ImageToken<'_>)> {
    let own = pass.batch.node_images().into_iter().skip(pass.slice.first_node()).take(pass.slice.width());
    own.enumerate().filter_map(|(node, token)| Some((node, token?))).collect()
}

pub(crate) fn register_kernels(app: &mut App) {
    encoder::register_kernels(app);
}

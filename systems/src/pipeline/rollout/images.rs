//! What a plan has to know of a round's images.

use tidepool_api::images::PlacedImage;
use tidepool_api::model::Model;

use crate::pipeline::experience::Prompts;

/// About how much arithmetic the images of `num_groups` like `prompts` take to encode.
pub(super) fn image_flops(model: &Model, prompts: &Prompts, num_groups: usize) -> u64 {
    let Some(encoder) = model.network.architecture.encoder() else { return 0 };
    let total: u64 = images(prompts).map(|placed| encoder.flops(placed)).sum();
    total / prompts.0.len().max(1) as u64 * num_groups as u64
}

/// Has the passes that follow in a plan find the features that generating from `prompts` would have left.
pub(super) fn simulate_features(model: &Model, prompts: &Prompts) {
    // Among several ranks, one may train on a group that another has generated.
    if let Some(encoder) = model.frozen_encoder.as_ref().filter(|_| model.mesh.shards.is_alone()) {
        encoder.features.simulate(images(prompts).map(|placed| placed.image.id()));
    }
}

fn images(prompts: &Prompts) -> impl Iterator<Item = &PlacedImage> {
    prompts.0.iter().flat_map(|prompt| prompt.images.iter())
}

//! Gives a pass the features of the images that it reads.
//!
//! An image is encoded when a pass first needs one of its tokens. So a prompt that the KV cache has costs nothing, and
//! images may arrive while others are being answered.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use tch::Device;
use tidepool_device::StageContext;
use tidepool_image::{ImageToken, PlacedImage};
use tidepool_model::{EncoderPart, EncoderState, FeatureCache, ImageFeatures, ImageRows, Model, Network, PatchBatch};

use crate::limits::EngineLimits;
use crate::scheduler::Chunk;

/// The main memory for features that nothing after the job will want.
const OWN_CACHE_BYTES: usize = 256 << 20;
/// This many patches keep a CPU's products efficient, and four times as many keep a GPU busy.
const CPU_BATCH_PATCHES: usize = 2048;
const GPU_BATCH_PATCHES: usize = 4 * CPU_BATCH_PATCHES;

/// A model's encoder, with all of its weights on the device.
pub(crate) struct ImageEncoder<'a> {
    network: &'a Network,
    parts: Vec<EncoderPart<'a>>,
    cache: Arc<FeatureCache>,
    batch_tokens: usize,
    device: Device,
    /// How many images have been encoded.
    pub num_encoded: usize,
    /// The arithmetic that encoding has done.
    pub flops: u64,
}

impl<'a> ImageEncoder<'a> {
    /// The encoder of `model`, if it has one. Features go to any `shared_cache`.
    pub fn view(
        model: &'a Model,
        shared_cache: Option<Arc<FeatureCache>>,
        limits: EngineLimits,
        context: &StageContext<'_>,
    ) -> Result<Option<Self>> {
        let network = &*model.network;
        let Some(encoder) = network.architecture.encoder() else { return Ok(None) };
        Ok(Some(Self {
            network,
            parts: (0..encoder.num_parts()).map(|index| model.encoder_part(index, context)).collect::<Result<_>>()?,
            cache: shared_cache.unwrap_or_else(|| Arc::new(FeatureCache::bounded(OWN_CACHE_BYTES))),
            batch_tokens: batch_tokens(network, limits),
            device: context.device(),
            num_encoded: 0,
            flops: 0,
        }))
    }

    /// The most that encoding holds, if no sequence has more than `longest` tokens. An image is never divided.
    pub fn scratch_bytes(network: &Network, limits: EngineLimits, longest: usize) -> u64 {
        let largest_image = network.image_processor.as_ref().map_or(0, |processor| processor.most_tokens());
        batch_tokens(network, limits).max(largest_image.min(longest)) as u64 * network.encoding_bytes()
    }

    /// The rows of `chunks` that are tokens of images, if any are.
    pub fn rows(&mut self, chunks: &[&Chunk<'_>]) -> Result<Option<ImageRows>> {
        let by_row = chunks.iter().flat_map(|chunk| chunk.image_tokens()).enumerate();
        let tokens: Vec<(usize, ImageToken<'_>)> = by_row.filter_map(|(row, token)| Some((row, token?))).collect();
        if tokens.is_empty() {
            return Ok(None);
        }
        let mut seen = HashSet::new();
        let images =
            Vec::from_iter(tokens.iter().map(|(_, token)| token.placed).filter(|one| seen.insert(one.image.id())));
        let features = self.features_of(&images)?;
        ImageRows::upload(self.network, &tokens, &features, self.device).map(Some)
    }

    fn features_of(&mut self, images: &[&PlacedImage]) -> Result<ImageFeatures> {
        let mut features = self.cache.get(images.iter().map(|placed| placed.image.id()));
        let mut batches: Vec<Vec<PlacedImage>> = Vec::new();
        for &placed in images.iter().filter(|placed| !features.contains(placed.image.id())) {
            let has_room = |batch: &&mut Vec<PlacedImage>| {
                batch.iter().chain([placed]).map(PlacedImage::num_tokens).sum::<usize>() <= self.batch_tokens
            };
            match batches.last_mut().filter(has_room) {
                Some(batch) => batch.push(placed.clone()),
                None => batches.push(vec![placed.clone()]),
            }
        }
        for batch in batches {
            let encoded = self.encode(batch)?;
            self.cache.insert(&encoded);
            features.extend(encoded);
        }
        Ok(features)
    }

    fn encode(&mut self, images: Vec<PlacedImage>) -> Result<ImageFeatures> {
        let encoder = self.network.require_encoder()?;
        self.num_encoded += images.len();
        self.flops += images.iter().map(|placed| encoder.flops(placed)).sum::<u64>();
        let batch = PatchBatch::new(&encoder.outline, images);
        let mut state = EncoderState::start(self.network, &batch, self.device)?;
        for part in &self.parts {
            part.forward(&batch, &mut state)?;
        }
        Ok(ImageFeatures::download(&batch, &state.features))
    }
}

/// How many tokens the images have that are encoded together.
fn batch_tokens(network: &Network, limits: EngineLimits) -> usize {
    let patches = if network.is_on_gpu { GPU_BATCH_PATCHES } else { CPU_BATCH_PATCHES };
    let merge_size = network.architecture.encoder().map_or(1, |encoder| encoder.outline.merge_size as usize);
    limits.prompt_tokens_per_pass.min(patches / (merge_size * merge_size))
}

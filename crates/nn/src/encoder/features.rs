//! What an encoder has made of images: kept in main memory, and put into the text model's stream.
//!
//! Shapes: N rows of a pass, T tokens of images, H the text model's hidden size, F the features of a token.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};
use tidepool_image::{ImageId, ImageToken};
use tidepool_torch::{indices, to_vec, upload};

use super::patches::PatchBatch;
use crate::network::Network;

/// The features of some images. Each image's are the bytes of [T, F] in the network's own type.
#[derive(Debug, Clone, Default)]
pub struct ImageFeatures(HashMap<ImageId, Arc<[u8]>>);

impl ImageFeatures {
    /// Downloads the `features` [T, F] that an encoder has made of `batch`.
    pub fn download(batch: &PatchBatch, features: &Tensor) -> Self {
        let bytes = to_vec::<u8>(&features.view_dtype(Kind::Uint8));
        let token_bytes = bytes.len() / batch.num_tokens();
        let mut rest = &bytes[..];
        let mut by_image = HashMap::new();
        for placed in batch.images() {
            let (own, later) = rest.split_at(placed.num_tokens() * token_bytes);
            by_image.insert(placed.image.id(), own.into());
            rest = later;
        }
        Self(by_image)
    }

    /// Whether it has the features of the image `id`.
    pub fn contains(&self, id: ImageId) -> bool {
        self.0.contains_key(&id)
    }

    /// Adds the features that `other` has.
    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

/// Features that several passes share, so that an image is encoded once. The default has no limit.
#[derive(Debug, Default)]
pub struct FeatureCache {
    /// Beyond this, the oldest features are dropped.
    most_bytes: Option<usize>,
    contents: Mutex<Contents>,
}

#[derive(Debug, Default)]
struct Contents {
    features: ImageFeatures,
    oldest_first: VecDeque<ImageId>,
    bytes: usize,
}

impl FeatureCache {
    /// A cache that holds about `most_bytes`. It always keeps the features that it was given last.
    pub fn bounded(most_bytes: usize) -> Self {
        Self { most_bytes: Some(most_bytes), contents: Mutex::default() }
    }

    /// The features that it has of the images `ids`.
    pub fn get(&self, ids: impl IntoIterator<Item = ImageId>) -> ImageFeatures {
        let contents = self.contents();
        ImageFeatures(ids.into_iter().filter_map(|id| Some((id, contents.features.0.get(&id)?.clone()))).collect())
    }

    /// Keeps `features`.
    pub fn insert(&self, features: &ImageFeatures) {
        let mut contents = self.contents();
        while self.most_bytes.is_some_and(|most| contents.bytes > most)
            && let Some(oldest) = contents.oldest_first.pop_front()
        {
            contents.bytes -= contents.features.0.remove(&oldest).map_or(0, |bytes| bytes.len());
        }
        // The order decides what is dropped, and with that what is encoded together later. So it must repeat.
        let mut sorted = Vec::from_iter(&features.0);
        sorted.sort_by_key(|&(id, _)| id);
        for (&id, bytes) in sorted {
            if contents.features.0.insert(id, bytes.clone()).is_none() {
                contents.oldest_first.push_back(id);
                contents.bytes += bytes.len();
            }
        }
    }

    /// Has a plan count the images `ids` as encoded. No kernel runs there, so they need no features.
    pub fn simulate(&self, ids: impl IntoIterator<Item = ImageId>) {
        self.insert(&ImageFeatures(ids.into_iter().map(|id| (id, Arc::default())).collect()));
    }

    /// Drops all its features.
    pub fn clear(&self) {
        *self.contents() = Contents::default();
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The rows of a pass that are tokens of images, with their features.
#[derive(Debug)]
pub struct ImageRows {
    /// \[T\] Which of the pass's rows they are.
    pub rows: Tensor,
    /// [T, F]
    pub features: Tensor,
}

impl ImageRows {
    /// Uploads the `features` of `tokens`, each of which comes with its row. There is at least one.
    pub fn upload(
        network: &Network,
        tokens: &[(usize, ImageToken<'_>)],
        features: &ImageFeatures,
        device: Device,
    ) -> Result<Self> {
        let width = network.require_encoder()?.feature_width();
        let token_bytes = width as usize * network.kind.elt_size_in_bytes();
        let mut bytes = Vec::with_capacity(tokens.len() * token_bytes);
        for (_, ImageToken { placed, index }) in tokens {
            let of_image = features.0.get(&placed.image.id());
            let of_token = of_image.and_then(|all| all.get(index * token_bytes..(index + 1) * token_bytes));
            bytes.extend_from_slice(of_token.context("an image has not been encoded")?);
        }
        Ok(Self {
            rows: indices(tokens.iter().map(|&(row, _)| row), device),
            features: upload(&Tensor::from_slice(&bytes), device).view_dtype(network.kind).view([-1, width]),
        })
    }

    /// Puts the features in place of the placeholder's embedding, in the `stream` [N, H].
    pub fn embed(&self, stream: &mut Tensor) {
        let _ = stream.index_copy_(0, &self.rows, &self.of_merger(0, stream));
    }

    /// Adds to the `stream` [N, H] the features that [follow](super::Encoder::adds_after) `layer`.
    pub fn add_after(&self, layer: usize, stream: &mut Tensor) {
        let sums = stream.index_select(0, &self.rows) + self.of_merger(layer + 1, stream);
        let _ = stream.index_copy_(0, &self.rows, &sums);
    }

    fn of_merger(&self, place: usize, stream: &Tensor) -> Tensor {
        let hidden_size = stream.size()[1];
        self.features.narrow(1, place as i64 * hidden_size, hidden_size).to_kind(Kind::Float)
    }
}

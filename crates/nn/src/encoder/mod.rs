//! An image encoder, as its family has described it. It is also called the vision tower.
//!
//! An encoder is a series of parts, and each part is a graph with a shard of its own. The stem turns pixels into a
//! stream with a row for each patch, and blocks update that stream. A merger reads it, and turns each square of
//! neighbouring patches into the features of one token.

mod bound;
mod features;
mod memory;
mod patches;

use anyhow::{Context, Result, ensure};
use tidepool_image::EncoderInput;

pub use self::bound::{EncoderPart, EncoderState};
pub use self::features::{FeatureCache, ImageFeatures, ImageRows};
pub use self::memory::EncoderMemory;
pub use self::patches::{PatchBatch, PatchContext};
use crate::graph::{FinishedGraph, Graph, Value};
use crate::layout::{Layout, Shard};
use crate::operation::Precision;

/// Red, green and blue.
pub(crate) const CHANNELS: i64 = 3;

/// What a run does with a model's image encoder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum EncoderUse {
    /// It is not loaded, and the model takes text alone.
    Unused,
    /// It runs as the model's files have it. It is no part of checkpoints, or of the weights that are sent to an engine.
    Frozen,
    /// Its shards are like the text model's: trained, adapted, saved and sent with those.
    Trained,
}

/// All that a family says of an encoder, apart from its graphs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EncoderOutline {
    /// The width of its stream.
    pub hidden_size: i64,
    /// The width of the features that each merger gives, which is that of the text model's stream.
    pub output_size: i64,
    /// The side of a patch, in pixels.
    pub patch_size: i64,
    /// The side of the square of patches that becomes one token.
    pub merge_size: i64,
    /// The id of the tokens that its features replace.
    pub image_token_id: u32,
    /// How many frames of a video one patch spans. An image is repeated to fill them.
    pub temporal_patch_size: i64,
    /// The side of its square tiles, in pixels, if it takes no other size.
    pub tile_size: Option<i64>,
    /// The side of the windows that some blocks attend within, in tokens.
    pub window_size: Option<i64>,
    /// How the text model's rope divides its frequencies among time, height and width, if it does.
    pub rope_axes: Option<RopeAxes>,
}

impl EncoderOutline {
    /// The outline of an encoder for still images of any size, whose tokens have ordinary positions.
    pub fn new(hidden_size: i64, output_size: i64, patch_size: i64, merge_size: i64, image_token_id: u32) -> Self {
        Self {
            hidden_size,
            output_size,
            patch_size,
            merge_size,
            image_token_id,
            temporal_patch_size: 1,
            tile_size: None,
            window_size: None,
            rope_axes: None,
        }
    }

    /// What its image processor has to give it.
    pub fn input(&self) -> EncoderInput {
        let token_side = (self.patch_size * self.merge_size) as usize;
        EncoderInput { token_side, tile_side: self.tile_size.map(|side| side as usize) }
    }

    pub(crate) fn patches_per_token(&self) -> i64 {
        self.merge_size * self.merge_size
    }

    /// The numbers that one patch has before the stem.
    pub(crate) fn patch_width(&self) -> i64 {
        CHANNELS * self.temporal_patch_size * self.patch_size * self.patch_size
    }
}

/// Which frequencies of a rope turn with time, with height and with width. Each variant has those three counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeAxes {
    /// Each axis has a run of neighbouring frequencies.
    Sections([usize; 3]),
    /// The axes take turns. Once height or width has its count, time takes its turns too.
    Interleaved([usize; 3]),
}

impl RopeAxes {
    /// The axis of the frequency `index`.
    pub(crate) fn axis_of(self, index: usize) -> usize {
        match self {
            Self::Sections([time, ..]) if index < time => 0,
            Self::Sections([time, height, _]) if index - time < height => 1,
            Self::Sections(_) => 2,
            Self::Interleaved(counts) if index / 3 < counts[index % 3] => index % 3,
            Self::Interleaved(_) => 0,
        }
    }
}

/// Which patches a block's attention lets each patch see.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttentionScope {
    /// All those of its tile.
    Tile,
    /// Those of its [window](EncoderOutline::window_size).
    Window,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PartKind {
    Stem,
    Block(AttentionScope),
    Merger,
}

#[derive(Debug)]
pub(crate) struct Part {
    pub kind: PartKind,
    pub graph: FinishedGraph,
    pub layout: Layout,
}

/// A model's image encoder. A family adds its parts in the order in which they run.
///
/// The last part is a merger, whose features replace the embeddings of the image's tokens. The features of any earlier
/// mergers are added to those tokens after the text model's first layers, one for each layer (DeepStack).
#[derive(Debug)]
pub struct Encoder {
    /// Its sizes.
    pub outline: EncoderOutline,
    parts: Vec<Part>,
}

impl Encoder {
    /// An encoder that has only its stem. `describe` goes from a patch's pixels to the f32 stream.
    ///
    /// Here and in the other parts, `module` comes before every name, with a dot.
    pub fn new(
        outline: EncoderOutline,
        module: &str,
        describe: impl FnOnce(&mut Graph, Value) -> Value,
    ) -> Result<Self> {
        let mut encoder = Self { outline, parts: Vec::new() };
        encoder.add(PartKind::Stem, module, describe)?;
        Ok(encoder)
    }

    /// Adds a block, from the stream before it to the stream after it.
    pub fn block(
        &mut self,
        module: &str,
        scope: AttentionScope,
        describe: impl FnOnce(&mut Graph, Value) -> Value,
    ) -> Result<()> {
        ensure!(scope == AttentionScope::Tile || self.outline.window_size.is_some(), "its outline has no windows");
        self.add(PartKind::Block(scope), module, describe)
    }

    /// Adds a merger. Its input has a row for each token, with the stream of that token's patches side by side.
    pub fn merger(&mut self, module: &str, describe: impl FnOnce(&mut Graph, Value) -> Value) -> Result<()> {
        self.add(PartKind::Merger, module, describe)
    }

    fn add(&mut self, kind: PartKind, module: &str, describe: impl FnOnce(&mut Graph, Value) -> Value) -> Result<()> {
        let outline = &self.outline;
        let (input_width, output_width) = match kind {
            PartKind::Stem => (outline.patch_width(), outline.hidden_size),
            PartKind::Block(_) => (outline.hidden_size, outline.hidden_size),
            PartKind::Merger => (outline.patches_per_token() * outline.hidden_size, outline.output_size),
        };
        let prefix = format!("{module}.");
        let (mut graph, input) = Graph::new(input_width, prefix.clone(), Some(prefix));
        let output = describe(&mut graph, input);
        let is_stream = graph.shape(output).precision == Precision::Float;
        let faulty = || format!("the family has a faulty `{module}` in its encoder");
        ensure!(is_stream || kind == PartKind::Merger, "{}: it must give f32", faulty());
        let (graph, mut layouts) = graph.finish_at_width(output, output_width).with_context(faulty)?;
        let is_plain = graph.mixer().is_none() && graph.recurrence().is_none() && graph.expert_counts().is_none();
        ensure!(is_plain, "{}: it may attend only among patches, and have no experts", faulty());

        // An encoder is small beside its text model, so every rank has all of it.
        let mut layout = layouts.swap_remove(0);
        layout.parameters.iter_mut().for_each(|parameter| parameter.split = None);
        self.parts.push(Part { kind, graph, layout });
        Ok(())
    }

    /// The shard of each part, in order.
    pub fn shards(&self) -> impl DoubleEndedIterator<Item = Shard> + use<> {
        (0..self.parts.len()).map(Shard::Encoder)
    }

    /// The number of its parts.
    pub fn num_parts(&self) -> usize {
        self.parts.len()
    }

    /// How many parameters it has.
    pub fn parameter_count(&self) -> u64 {
        self.parts.iter().map(|part| part.layout.elements as u64).sum()
    }

    /// The numbers that it gives for each token: the features of its last merger, and then those of the others in order.
    pub fn feature_width(&self) -> i64 {
        self.num_mergers() as i64 * self.outline.output_size
    }

    /// Whether any features are added to the text model's stream after `layer`.
    pub fn adds_after(&self, layer: usize) -> bool {
        layer + 1 < self.num_mergers()
    }

    pub(crate) fn part(&self, index: usize) -> &Part {
        &self.parts[index]
    }

    pub(crate) fn ends_in_merger(&self) -> bool {
        self.parts.last().is_some_and(|part| part.kind == PartKind::Merger)
    }

    fn num_mergers(&self) -> usize {
        self.parts.iter().filter(|part| part.kind == PartKind::Merger).count()
    }

    /// Where the features of the merger `index` start among a token's.
    fn first_feature_of(&self, index: usize) -> i64 {
        let num_earlier = self.parts[..index].iter().filter(|part| part.kind == PartKind::Merger).count();
        ((num_earlier + 1) % self.num_mergers()) as i64 * self.outline.output_size
    }
}

//! What a model's processor in transformers makes of an image: its tokens, and its pixels.

mod settings;
mod tiled;
mod whole;

use anyhow::Result;
use fast_image_resize::FilterType;
use serde_json::{Map, Value};
use tidepool_config::input_error;

use self::settings::Settings;
use self::tiled::TiledResizing;
use self::whole::WholeResizing;
use crate::image::{Image, Size};
use crate::pixels::Pixels;

/// What an encoder demands of its images.
#[derive(Debug, Clone, Copy)]
pub struct EncoderInput {
    /// The side of the square of pixels that becomes one token.
    pub token_side: usize,
    /// The side of its square tiles, in pixels, if it takes no other size.
    pub tile_side: Option<usize>,
}

/// How an image becomes tokens. It follows from the image's size alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tiling {
    /// The rows of tokens in a tile.
    pub rows: usize,
    /// The tokens in each of those rows.
    pub columns: usize,
    /// The number of tiles.
    pub num_tiles: usize,
}

impl Tiling {
    /// How many tokens the image's features replace.
    pub fn num_tokens(self) -> usize {
        self.num_tiles * self.rows * self.columns
    }
}

/// A model's way of preparing images.
#[derive(Debug, Clone, PartialEq)]
pub struct ImageProcessor {
    resizing: Resizing,
    filter: FilterType,
    /// For red, green and blue, the 8-bit value that the encoder gets as 0.
    pub means: [f32; 3],
    /// For each, the difference in that value which the encoder gets as 1.
    pub deviations: [f32; 3],
}

#[derive(Debug, Clone, PartialEq)]
enum Resizing {
    Whole(WholeResizing),
    Tiled(TiledResizing),
}

impl ImageProcessor {
    /// The processor with the `stored` settings under the user's `overrides`, for an encoder that takes `input`.
    pub fn read(stored: &Map<String, Value>, overrides: &Map<String, Value>, input: EncoderInput) -> Result<Self> {
        let mut settings = Settings::new(stored, overrides);
        let class = settings.get::<String>("image_processor_type")?.unwrap_or_default();
        let resizing = match class.split_once("ImageProcessor").map(|(family, _)| family) {
            Some("Qwen2VL" | "Qwen2_5_VL") => Resizing::Whole(WholeResizing::read(&mut settings, input)?),
            Some("Idefics3" | "SmolVLM") => Resizing::Tiled(TiledResizing::read(&mut settings, input)?),
            _ => return Err(input_error!("the image processor {class:?} is not supported; use Qwen's or Idefics3's")),
        };
        if !settings.required::<bool>("do_resize")? {
            return Err(input_error!("the image processor has `do_resize: false`, which is not supported; remove it"));
        }
        let (means, deviations) = settings.normalisation()?;
        Ok(Self { resizing, filter: settings.filter()?, means, deviations })
    }

    /// The tokens of an image of `size`.
    pub fn tiling(&self, size: Size) -> Result<Tiling> {
        match &self.resizing {
            Resizing::Whole(whole) => whole.tiling(size),
            Resizing::Tiled(tiled) => Ok(tiled.tiling(size)),
        }
    }

    /// The most tokens that any image has.
    pub fn most_tokens(&self) -> usize {
        match &self.resizing {
            Resizing::Whole(whole) => whole.most_tokens(),
            Resizing::Tiled(tiled) => tiled.most_tokens(),
        }
    }

    /// The text that replaces the one `placeholder` which a chat template writes for an image of `size`.
    pub fn text(&self, size: Size, placeholder: &str) -> Result<String> {
        match &self.resizing {
            Resizing::Whole(whole) => Ok(placeholder.repeat(whole.tiling(size)?.num_tokens())),
            Resizing::Tiled(tiled) => Ok(tiled.text(size, placeholder)),
        }
    }

    /// The pixels of each tile of `image`, before they are normalised.
    pub fn tiles(&self, image: &Image) -> Result<Vec<Pixels>> {
        let pixels = image.decode()?;
        match &self.resizing {
            Resizing::Whole(whole) => Ok(vec![pixels.resized(whole.resized(image.size())?, self.filter)?]),
            Resizing::Tiled(tiled) => tiled.tiles(pixels, self.filter),
        }
    }
}

//! Qwen's processor. An image is one tile, which keeps its shape and has a number of pixels within two bounds.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use tidepool_config::input_error;

use super::settings::Settings;
use super::{EncoderInput, Tiling};
use crate::image::{MOST_IMAGE_PIXELS, Size};

/// The most that one side may be of the other.
const MOST_ASPECT_RATIO: usize = 200;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct WholeResizing {
    token_side: usize,
    min_pixels: usize,
    max_pixels: usize,
}

/// The newer spelling of the bounds. Despite their names, these count pixels.
#[derive(Default, Deserialize)]
struct Bounds {
    shortest_edge: Option<usize>,
    longest_edge: Option<usize>,
}

impl WholeResizing {
    pub fn read(settings: &mut Settings<'_>, input: EncoderInput) -> Result<Self> {
        settings.allow_overrides(&["min_pixels", "max_pixels"])?;
        let bounds: Bounds = settings.get("size")?.unwrap_or_default();
        settings.set_defaults(json!({
            "image_mean": [0.481_454_66, 0.457_827_5, 0.408_210_73],
            "image_std": [0.268_629_54, 0.261_302_58, 0.275_777_11],
            "max_pixels": bounds.longest_edge.unwrap_or(28 * 28 * 1280),
            "merge_size": 2,
            "min_pixels": bounds.shortest_edge.unwrap_or(56 * 56),
            "patch_size": 14,
            "resample": 3,
        }));
        let token_side = usize::saturating_mul(settings.required("patch_size")?, settings.required("merge_size")?);
        if token_side != input.token_side || input.tile_side.is_some() {
            return Err(settings.refusal("patch_size", "it and `merge_size` are not those of the model's encoder"));
        }
        let max_pixels: usize = settings.required("max_pixels")?;
        if !(token_side * token_side..=MOST_IMAGE_PIXELS).contains(&max_pixels) {
            let problem = format!("must be from {} to {MOST_IMAGE_PIXELS}", token_side * token_side);
            return Err(settings.refusal("max_pixels", &problem));
        }
        let min_pixels: usize = settings.required("min_pixels")?;
        if !(1..=max_pixels).contains(&min_pixels) {
            return Err(input_error!(
                "the image processor's `min_pixels` is {min_pixels}, and must be from 1 to its `max_pixels` of \
                 {max_pixels}; set it in `policy.processor_overrides`"
            ));
        }
        Ok(Self { token_side, min_pixels, max_pixels })
    }

    pub fn tiling(&self, size: Size) -> Result<Tiling> {
        let Size { width, height } = self.resized(size)?;
        Ok(Tiling { rows: height / self.token_side, columns: width / self.token_side, num_tiles: 1 })
    }

    pub fn most_tokens(&self) -> usize {
        let in_tokens = |pixels: usize| pixels.div_ceil(self.token_side * self.token_side);
        // Sides are rounded up to whole tokens, which adds most to a long and narrow image.
        let longest_side = |pixels: usize| (in_tokens(pixels) * MOST_ASPECT_RATIO).isqrt() + 1;
        let when_enlarged = in_tokens(self.min_pixels) + 2 * longest_side(self.min_pixels);
        in_tokens(self.max_pixels).max(longest_side(self.max_pixels)).max(when_enlarged)
    }

    /// The nearest size within the bounds whose sides are whole tokens.
    pub fn resized(&self, Size { width, height }: Size) -> Result<Size> {
        if width.max(height) > MOST_ASPECT_RATIO * width.min(height) {
            return Err(input_error!(
                "it has {width} x {height} pixels, and one side may be at most {MOST_ASPECT_RATIO} times the other; \
                 pad or crop it"
            ));
        }
        let token_side = self.token_side as f64;
        let with_sides = |num_tokens: &dyn Fn(f64) -> f64| {
            let side = |pixels: usize| num_tokens(pixels as f64) as usize * self.token_side;
            Size { width: side(width), height: side(height) }
        };
        let rounded = with_sides(&|side| (side / token_side).round_ties_even());
        let area = (width * height) as f64;
        Ok(if rounded.width * rounded.height > self.max_pixels {
            let excess = (area / self.max_pixels as f64).sqrt();
            with_sides(&|side| (side / excess / token_side).floor().max(1.0))
        } else if rounded.width * rounded.height < self.min_pixels {
            let shortfall = (self.min_pixels as f64 / area).sqrt();
            with_sides(&|side| (side * shortfall / token_side).ceil())
        } else {
            rounded
        })
    }
}

//! Idefics3's processor. An image is cut into square tiles of one size, and a last tile shows all of it.

use anyhow::Result;
use fast_image_resize::FilterType;
use serde::Deserialize;
use serde_json::json;

use super::settings::Settings;
use super::{EncoderInput, Tiling};
use crate::image::Size;
use crate::pixels::Pixels;

/// The tokenizer has a token for each tile of a grid that has this many on a side.
const MOST_TILES_PER_SIDE: usize = 6;
/// transformers scales any longer side down to this.
const LONGEST_SIDE: usize = 4096;
const BORDER: &str = "<fake_token_around_image>";
const OVERVIEW: &str = "<global-img>";

#[derive(Debug, Clone, PartialEq)]
pub(super) struct TiledResizing {
    /// What an image's longer side is first scaled to.
    longest_edge: usize,
    tile_side: usize,
    /// The tokens along a tile's side.
    tile_tokens: usize,
    /// Otherwise the overview is the only tile.
    splits: bool,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: usize,
}

impl TiledResizing {
    pub fn read(settings: &mut Settings<'_>, input: EncoderInput) -> Result<Self> {
        settings.allow_overrides(&["do_image_splitting", "size"])?;
        settings.set_defaults(json!({
            "do_image_splitting": true,
            "image_mean": [0.5, 0.5, 0.5],
            "image_std": [0.5, 0.5, 0.5],
            "max_image_size": {"longest_edge": 364},
            "resample": 1,
            "size": {"longest_edge": 4 * 364},
        }));
        let tile_side = settings.required::<Edge>("max_image_size")?.longest_edge;
        if Some(tile_side) != input.tile_side {
            return Err(settings.refusal("max_image_size", "it is not the `image_size` of the model's encoder"));
        }
        let longest_edge = settings.required::<Edge>("size")?.longest_edge;
        let most = LONGEST_SIDE.min(MOST_TILES_PER_SIDE * tile_side);
        if !(1..=most).contains(&longest_edge) {
            return Err(settings.refusal("size", &format!("its `longest_edge` must be from 1 to {most}")));
        }
        let splits = settings.required("do_image_splitting")?;
        Ok(Self { longest_edge, tile_side, tile_tokens: tile_side / input.token_side, splits })
    }

    pub fn tiling(&self, size: Size) -> Tiling {
        let num_details = self.grid(size).map_or(0, |(rows, columns)| rows * columns);
        Tiling { rows: self.tile_tokens, columns: self.tile_tokens, num_tiles: num_details + 1 }
    }

    pub fn most_tokens(&self) -> usize {
        self.tiling(Size { width: self.longest_edge, height: self.longest_edge }).num_tokens()
    }

    pub fn text(&self, size: Size, placeholder: &str) -> String {
        let tile = placeholder.repeat(self.tile_tokens * self.tile_tokens);
        let mut text = String::new();
        if let Some((rows, columns)) = self.grid(size) {
            for row in 1..=rows {
                text.extend((1..=columns).map(|column| format!("{BORDER}<row_{row}_col_{column}>{tile}")));
                text.push('\n');
            }
            text.push('\n');
        }
        format!("{text}{BORDER}{OVERVIEW}{tile}{BORDER}")
    }

    /// Every resizing of transformers' is repeated, since each blurs a little.
    pub fn tiles(&self, pixels: Pixels, filter: FilterType) -> Result<Vec<Pixels>> {
        let size = pixels.size;
        let mut pixels = pixels.resized(self.scaled(size), filter)?;
        let mut tiles = Vec::new();
        if let Some((rows, columns)) = self.grid(size) {
            pixels = pixels.resized(Size { width: columns * self.tile_side, height: rows * self.tile_side }, filter)?;
            tiles = pixels.squares(self.tile_side);
        }
        tiles.push(pixels.resized(Size { width: self.tile_side, height: self.tile_side }, filter)?);
        Ok(tiles)
    }

    /// `size` with its longer side at `longest_edge`, and an even shorter side.
    fn scaled(&self, size: Size) -> Size {
        let Size { width, height } = with_longer_side(size, self.longest_edge);
        let even = |side: usize| side.next_multiple_of(2).max(1);
        if size.width >= size.height {
            Size { width, height: even(height) }
        } else {
            Size { width: even(width), height }
        }
    }

    /// The rows and columns of tiles that an image of `size` is cut into. None if it is not cut.
    fn grid(&self, size: Size) -> Option<(usize, usize)> {
        let scaled = self.scaled(size);
        let longer_side = scaled.width.max(scaled.height).next_multiple_of(self.tile_side);
        let Size { width, height } = with_longer_side(scaled, longer_side);
        let num_tiles = |side: usize| side.div_ceil(self.tile_side).max(1);
        (self.splits && longer_side > self.tile_side).then(|| (num_tiles(height), num_tiles(width)))
    }
}

/// `size` scaled so that its longer side is `side`. The other is rounded down, by the arithmetic of transformers.
fn with_longer_side(size: Size, side: usize) -> Size {
    let aspect_ratio = size.width as f64 / size.height as f64;
    if size.width >= size.height {
        Size { width: side, height: (side as f64 / aspect_ratio) as usize }
    } else {
        Size { width: (side as f64 * aspect_ratio) as usize, height: side }
    }
}

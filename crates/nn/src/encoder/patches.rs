//! The patches of some images, in the order in which an encoder takes them.
//!
//! The patches of one token are neighbours, so a merger only has to view the stream. The tokens of one window are
//! neighbours too, so every attention is among rows that follow each other.
//!
//! Shapes: N patches, T tokens.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};
use tidepool_image::{ImageProcessor, Pixels, PlacedImage};
use tidepool_torch::{indices, upload};

use super::{AttentionScope, CHANNELS, EncoderOutline};

/// Some images that go through an encoder together.
#[derive(Debug)]
pub struct PatchBatch {
    images: Vec<PlacedImage>,
    /// For each tile, the row and the column of each of its patches, in the encoder's order.
    tiles: Vec<Tile>,
    /// The patches in each window.
    window_lengths: Vec<i64>,
    /// For each token in the encoder's order, its place among all the images' tokens in the order of the text.
    token_places: Vec<usize>,
}

/// One tile's grid of patches.
#[derive(Debug)]
struct Tile {
    rows: usize,
    columns: usize,
    /// The row and the column of each patch, in the encoder's order.
    patches: Vec<(usize, usize)>,
}

/// What an encoder's operations know of the patches that are their rows.
#[derive(Debug)]
pub struct PatchContext {
    /// [N, 2] in f32: each patch's row and column in its tile.
    pub(crate) coordinates: Tensor,
    /// [N, 2] in f32: the rows and columns of that tile.
    pub(crate) extents: Tensor,
    /// The lengths of the runs of rows that attend to each other.
    pub(crate) segments: Vec<i64>,
}

impl PatchBatch {
    /// Lays out `images` for an encoder with `outline`. None of them is decoded.
    pub fn new(outline: &EncoderOutline, images: Vec<PlacedImage>) -> Self {
        let merge_size = outline.merge_size as usize;
        let mut batch =
            Self { images: Vec::new(), tiles: Vec::new(), window_lengths: Vec::new(), token_places: Vec::new() };
        for placed in images.iter().flat_map(|placed| std::iter::repeat_n(placed, placed.tile_starts.len())) {
            let windows = windows(placed.rows, placed.columns, outline.window_size);
            batch.window_lengths.extend(windows.iter().map(|tokens| tokens.len() as i64 * outline.patches_per_token()));

            let tokens = windows.concat();
            let first_place = batch.token_places.len();
            batch.token_places.extend(tokens.iter().map(|(row, column)| first_place + row * placed.columns + column));
            let patches_of = |&(row, column): &(usize, usize)| {
                grid(merge_size, merge_size)
                    .map(move |(down, across)| (row * merge_size + down, column * merge_size + across))
            };
            let patches = tokens.iter().flat_map(patches_of).collect();
            batch.tiles.push(Tile { rows: placed.rows * merge_size, columns: placed.columns * merge_size, patches });
        }
        Self { images, ..batch }
    }

    /// Its images, in order.
    pub fn images(&self) -> &[PlacedImage] {
        &self.images
    }

    /// The tokens of all its images.
    pub fn num_tokens(&self) -> usize {
        self.token_places.len()
    }

    /// \[T\] For each token in the encoder's order, its place in the order of the text.
    pub(super) fn token_places(&self, device: Device) -> Tensor {
        indices(self.token_places.iter().copied(), device)
    }

    /// What the operations of a part need, if it attends within `scope`.
    pub(super) fn context(&self, scope: AttentionScope, device: Device) -> PatchContext {
        let mut numbers = Vec::new();
        for tile in &self.tiles {
            for &(row, column) in &tile.patches {
                numbers.extend([row, column, tile.rows, tile.columns].map(|number| number as f32));
            }
        }
        let table = upload(&Tensor::from_slice(&numbers), device).view([-1, 4]);
        let segments = match scope {
            AttentionScope::Tile => self.tiles.iter().map(|tile| tile.patches.len() as i64).collect(),
            AttentionScope::Window => self.window_lengths.clone(),
        };
        PatchContext { coordinates: table.narrow(1, 0, 2), extents: table.narrow(1, 2, 2), segments }
    }

    /// The normalised f32 pixels of each patch [N, channels x frames x height x width].
    pub(super) fn pixels(
        &self,
        outline: &EncoderOutline,
        processor: &ImageProcessor,
        device: Device,
    ) -> Result<Tensor> {
        let side = outline.patch_size;
        let mut of_tiles = Vec::new();
        for (pixels, tile) in self.resized_tiles(processor)?.iter().zip(&self.tiles) {
            let shape = [tile.rows as i64, side, tile.columns as i64, side, CHANNELS];
            let in_raster_order = Tensor::from_slice(&pixels.rgb).f_view(shape)?.permute([0, 2, 4, 1, 3]).flatten(0, 1);
            let order = indices(tile.patches.iter().map(|(row, column)| row * tile.columns + column), Device::Cpu);
            of_tiles.push(in_raster_order.index_select(0, &order));
        }
        let patches = upload(&Tensor::cat(&of_tiles, 0), device).view([-1, CHANNELS, 1, side * side]);
        let by_channel = |values: &[f32; 3]| upload(&Tensor::from_slice(values), device).view([CHANNELS, 1, 1]);
        let mut patches = patches.to_kind(Kind::Float);
        patches -= by_channel(&processor.means);
        patches /= by_channel(&processor.deviations);
        Ok(patches.expand([-1, -1, outline.temporal_patch_size, -1], false).reshape([-1, outline.patch_width()]))
    }

    /// The device waits for this, so the images are shared out among threads.
    fn resized_tiles(&self, processor: &ImageProcessor) -> Result<Vec<Pixels>> {
        let num_threads = tch::get_num_threads().max(1) as usize;
        let resize = |images: &[PlacedImage]| -> Result<Vec<Vec<Pixels>>> {
            images.iter().map(|placed| processor.tiles(&placed.image)).collect()
        };
        std::thread::scope(|scope| {
            let shares = self.images.chunks(self.images.len().div_ceil(num_threads));
            let threads = Vec::from_iter(shares.map(|images| scope.spawn(move || resize(images))));
            let mut tiles = Vec::new();
            for thread in threads {
                tiles.extend(thread.join().ok().context("resizing an image has panicked")??.into_iter().flatten());
            }
            Ok(tiles)
        })
    }
}

/// Each row and column of a grid, row by row.
fn grid(rows: usize, columns: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| (row, column)))
}

/// The tokens in each window of a tile. With no `window_size`, the tile is one window.
///
/// Those at the edges are smaller. Windows of one size are neighbours, so that one kernel attends within them all.
fn windows(rows: usize, columns: usize, window_size: Option<i64>) -> Vec<Vec<(usize, usize)>> {
    let side = window_size.map_or(rows.max(columns), |side| side as usize);
    let window = |(down, across): (usize, usize)| {
        let (top, left) = (down * side, across * side);
        let tokens = grid(side.min(rows - top), side.min(columns - left));
        Vec::from_iter(tokens.map(|(row, column)| (top + row, left + column)))
    };
    let mut windows = Vec::from_iter(grid(rows.div_ceil(side), columns.div_ceil(side)).map(window));
    windows.sort_by_key(|tokens| Reverse(tokens.len()));
    windows
}

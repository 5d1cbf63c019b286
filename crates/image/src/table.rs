//! Stores or sends the images of many sequences, with each file once.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::image::Image;
use crate::placed::{PlacedImage, PlacedImages};

/// The images that have been taken out of some sequences. A group's sequences mostly have the same ones.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ImageTable {
    files: Vec<Image>,
    /// The images of each sequence. It is empty if no sequence has any.
    sequences: Vec<Vec<Place>>,
}

/// A [`PlacedImage`], with an index among the table's files in place of its own.
#[derive(Debug, Serialize, Deserialize)]
struct Place {
    file: usize,
    rows: usize,
    columns: usize,
    tile_starts: Vec<usize>,
}

impl ImageTable {
    /// Takes the images out of `sequences`.
    pub fn take<'a>(sequences: impl Iterator<Item = &'a mut PlacedImages>) -> Self {
        let mut files = Vec::new();
        let mut indices = HashMap::new();
        let mut place_of = |placed: &PlacedImage| {
            let file = *indices.entry(placed.image.id()).or_insert_with(|| {
                files.push(placed.image.clone());
                files.len() - 1
            });
            Place { file, rows: placed.rows, columns: placed.columns, tile_starts: placed.tile_starts.clone() }
        };
        let sequences = sequences.map(|images| std::mem::take(images).iter().map(&mut place_of).collect()).collect();
        if files.is_empty() { Self::default() } else { Self { files, sequences } }
    }

    /// Whether no sequence had an image.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Gives the images back to the same `sequences`, in the same order. Their copies of a file share its bytes.
    pub fn give_back<'a>(self, sequences: impl Iterator<Item = &'a mut PlacedImages>) -> Result<()> {
        let placed = |Place { file, rows, columns, tile_starts }| {
            let image = self.files.get(file).context("a sequence refers to an image that is missing")?.clone();
            Ok(PlacedImage { image, rows, columns, tile_starts })
        };
        for (images, places) in sequences.zip(self.sequences) {
            *images = places.into_iter().map(placed).collect::<Result<_>>()?;
        }
        Ok(())
    }
}

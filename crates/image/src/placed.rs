//! Which tokens of a sequence stand for which image.
//!
//! All image tokens have one placeholder id. So ids alone cannot tell two pictures apart, or an image from a placeholder
//! that the policy has sampled, and a sequence carries this beside its ids.

use std::ops::Range;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::image::{Image, ImageId};

/// An image within a sequence. It is one or more tiles, and each tile is a grid of tokens that follow each other.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PlacedImage {
    /// The file.
    pub image: Image,
    /// The rows of tokens in a tile.
    pub rows: usize,
    /// The tokens in each of those rows.
    pub columns: usize,
    /// The position of each tile's first token, in ascending order. There is at least one.
    pub tile_starts: Vec<usize>,
}

impl PlacedImage {
    /// How many tokens its features replace.
    pub fn num_tokens(&self) -> usize {
        self.tile_starts.len() * self.tile_tokens()
    }

    fn tile_tokens(&self) -> usize {
        self.rows * self.columns
    }

    /// From its first token to its last.
    fn span(&self) -> Range<usize> {
        self.tile_starts[0]..self.tile_starts[self.tile_starts.len() - 1] + self.tile_tokens()
    }
}

/// One token that stands for a part of an image.
#[derive(Debug, Clone, Copy)]
pub struct ImageToken<'a> {
    /// The image.
    pub placed: &'a PlacedImage,
    /// Its place among that image's tokens.
    pub index: usize,
}

/// The images of one sequence, in order. The default has none.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PlacedImages(Vec<PlacedImage>);

impl FromIterator<PlacedImage> for PlacedImages {
    fn from_iter<I: IntoIterator<Item = PlacedImage>>(images: I) -> Self {
        Self(images.into_iter().collect())
    }
}

impl PlacedImages {
    /// Whether the sequence is text alone.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The images, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &PlacedImage> + Clone {
        self.0.iter()
    }

    /// Fails if any of them cannot be decoded. An encoder that met such an image would take its whole job down.
    pub fn check(&self) -> Result<()> {
        for (placed, number) in self.0.iter().zip(1..) {
            placed.image.decode().with_context(|| format!("image {number}"))?;
        }
        Ok(())
    }

    /// What the token at `position` stands for, unless it is text.
    pub fn token_at(&self, position: usize) -> Option<ImageToken<'_>> {
        let placed = self.0.get(self.0.partition_point(|placed| placed.span().end <= position))?;
        let tile = placed.tile_starts.partition_point(|&start| start <= position).checked_sub(1)?;
        let within_tile = position - placed.tile_starts[tile];
        let index = tile * placed.tile_tokens() + within_tile;
        (within_tile < placed.tile_tokens()).then_some(ImageToken { placed, index })
    }

    /// The image that the token at `position` belongs to, unless it is text.
    pub fn id_at(&self, position: usize) -> Option<ImageId> {
        Some(self.token_at(position)?.placed.image.id())
    }

    /// Of the first `num_tokens`, whose ids both sequences have in common, how many also mean the same in both.
    pub fn common_prefix(&self, other: &Self, num_tokens: usize) -> usize {
        let num_shared = self.0.iter().zip(&other.0).take_while(|(own, theirs)| own == theirs).count();
        let first_unshared = [self, other].into_iter().filter_map(|images| images.0.get(num_shared));
        first_unshared.map(|placed| placed.span().start).fold(num_tokens, usize::min)
    }

    /// Where the token at `position` lies in time, height and width, for a rope over those three axes.
    ///
    /// Text advances on all three alike. A tile spreads over height and width, and so takes up only as many places as
    /// its longer side has tokens.
    pub fn rope_position(&self, position: usize) -> [usize; 3] {
        let mut places_saved = 0;
        for placed in &self.0 {
            for &start in placed.tile_starts.iter().take_while(|&&start| start <= position) {
                let within_tile = position - start;
                if within_tile < placed.tile_tokens() {
                    let corner = start - places_saved;
                    return [corner, corner + within_tile / placed.columns, corner + within_tile % placed.columns];
                }
                places_saved += placed.tile_tokens() - placed.rows.max(placed.columns);
            }
        }
        [position - places_saved; 3]
    }

    /// Adds the images of tokens that are appended to a sequence of `length` tokens.
    pub fn append(&mut self, length: usize, mut later: Self) {
        later.0.iter_mut().flat_map(|placed| &mut placed.tile_starts).for_each(|start| *start += length);
        self.0.append(&mut later.0);
    }

    /// The images that lie wholly within the first `length` tokens.
    #[must_use]
    pub fn within(&self, length: usize) -> Self {
        self.0.iter().filter(|placed| placed.span().end <= length).cloned().collect()
    }

    /// The images once the sequence has lost its first `count` tokens. None if an image would lose any.
    pub fn without_first(&self, count: usize) -> Option<Self> {
        let mut images = self.clone();
        for start in images.0.iter_mut().flat_map(|placed| &mut placed.tile_starts) {
            *start = start.checked_sub(count)?;
        }
        Some(images)
    }
}

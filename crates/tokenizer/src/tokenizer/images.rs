//! Gives each image its tokens.
//!
//! A chat template writes one placeholder for an image, and so the tokenizer's other methods give one id for it. The
//! model's processor then replaces that id by as many as the picture takes. The replacement starts and ends with added
//! tokens, so doing it after tokenising gives the ids that doing it before would.

use std::sync::Arc;

use anyhow::{Context, Result};
use tidepool_config::input_error;
use tidepool_image::{Image, ImageProcessor, PlacedImage, PlacedImages, Size};

use super::{Tokenizer, Transcript};

#[derive(Clone)]
pub(super) struct ImageTokens {
    processor: Arc<ImageProcessor>,
    placeholder_id: u32,
    placeholder: String,
}

impl Tokenizer {
    /// This tokenizer for a model that takes images, whose features replace the tokens `placeholder_id`.
    pub fn with_images(self, processor: Arc<ImageProcessor>, placeholder_id: u32) -> Result<Self> {
        let placeholder = self.backend.id_to_token(placeholder_id).ok_or_else(|| {
            input_error!("the tokenizer lacks the `image_token_id` {placeholder_id}; use the model's own tokenizer")
        })?;
        Ok(Self { images: Some(ImageTokens { processor, placeholder_id, placeholder }), ..self })
    }

    /// The token that stands for a part of an image, if the model takes images.
    pub fn image_placeholder(&self) -> Option<&str> {
        self.images.as_ref().map(|images| images.placeholder.as_str())
    }

    /// Fails if there are any `images`, unless the model takes them.
    pub fn require_vision_for(&self, images: &[Image]) -> Result<()> {
        if images.is_empty() { Ok(()) } else { self.image_tokens().map(drop) }
    }

    /// How many tokens the features of an image of `size` replace. It is 0 if the model cannot take it.
    pub fn num_image_tokens(&self, size: Size) -> usize {
        let tiling = self.images.as_ref().and_then(|images| images.processor.tiling(size).ok());
        tiling.map_or(0, |tiling| tiling.num_tokens())
    }

    /// Gives `images` their tokens in `ids`, which have one placeholder for each. No image is decoded.
    pub fn place_images(&self, ids: Vec<u32>, images: &[Image]) -> Result<(Vec<u32>, PlacedImages)> {
        let mut transcript = Transcript { mask: vec![false; ids.len()], ids, images: PlacedImages::default() };
        self.place_images_in(&mut transcript, images)?;
        Ok((transcript.ids, transcript.images))
    }

    /// Gives `images` their tokens in `transcript`. No token of an image is learned.
    pub fn place_images_in(&self, transcript: &mut Transcript, images: &[Image]) -> Result<()> {
        if images.is_empty() {
            return Ok(());
        }
        let tokens = self.image_tokens()?;
        let num_placeholders = transcript.ids.iter().filter(|&&id| id == tokens.placeholder_id).count();
        if num_placeholders != images.len() {
            let remedy = if num_placeholders > images.len() {
                "remove it from the text"
            } else {
                "the chat template leaves an image out, or nothing is learned after it"
            };
            return Err(input_error!(
                "there are {} image(s), but the tokens have `{}` {num_placeholders} time(s); {remedy}",
                images.len(),
                tokens.placeholder
            ));
        }

        let mut images = images.iter().zip(1..);
        let mut ids = Vec::new();
        let mut mask = Vec::new();
        let mut placed = Vec::new();
        for (&id, &is_learned) in transcript.ids.iter().zip(&transcript.mask) {
            if id == tokens.placeholder_id
                && let Some((image, number)) = images.next()
            {
                placed.push(self.append_image(&mut ids, image).with_context(|| format!("image {number}"))?);
                mask.resize(ids.len(), false);
            } else {
                ids.push(id);
                mask.push(is_learned);
            }
        }
        *transcript = Transcript { ids, mask, images: placed.into_iter().collect() };
        Ok(())
    }

    fn append_image(&self, ids: &mut Vec<u32>, image: &Image) -> Result<PlacedImage> {
        let ImageTokens { processor, placeholder_id, placeholder } = self.image_tokens()?;
        let tiling = processor.tiling(image.size())?;
        let start = ids.len();
        ids.extend(self.encode_rendered(&processor.text(image.size(), placeholder)?)?);
        let positions = Vec::from_iter((start..ids.len()).filter(|&position| ids[position] == *placeholder_id));
        if positions.len() != tiling.num_tokens() {
            return Err(input_error!("the tokenizer does not keep `{placeholder}` whole; use the model's own"));
        }
        let tile_starts = positions.into_iter().step_by(tiling.rows * tiling.columns).collect();
        Ok(PlacedImage { image: image.clone(), rows: tiling.rows, columns: tiling.columns, tile_starts })
    }

    fn image_tokens(&self) -> Result<&ImageTokens> {
        self.images.as_ref().ok_or_else(|| {
            input_error!("there is an image, but the model has no vision tower, or runs without it; send text alone")
        })
    }
}

//! What the cache finds a token by, given the tokens before it.
//!
//! For text that is its id. The tokens of all images have one id, so each image gets a number that no id has, and two
//! prompts share an image's pages only if they have the same picture.

use std::collections::HashMap;

use tidepool_image::{ImageId, PlacedImages};

/// No vocabulary reaches this.
const FIRST_IMAGE_KEY: u32 = 1 << 24;
/// A server meets ever more images, so it forgets their keys after this many. Their pages are then not found again.
const MOST_KNOWN_IMAGES: usize = 1 << 16;

#[derive(Debug, Default)]
pub(crate) struct CacheKeys {
    of_images: HashMap<ImageId, u32>,
    num_given: u32,
}

impl CacheKeys {
    /// The key of each token of `prompt`, which has `images`.
    pub fn of_prompt(&mut self, prompt: &[u32], images: &PlacedImages) -> Vec<u32> {
        let key_at = |(position, &token)| images.id_at(position).map_or(token, |id| self.of_image(id));
        prompt.iter().enumerate().map(key_at).collect()
    }

    fn of_image(&mut self, id: ImageId) -> u32 {
        if self.of_images.len() > MOST_KNOWN_IMAGES {
            self.of_images.clear();
        }
        *self.of_images.entry(id).or_insert_with(|| {
            // A key comes round again only after billions of images, when no page can still have it.
            self.num_given = (self.num_given + 1) % (u32::MAX - FIRST_IMAGE_KEY);
            FIRST_IMAGE_KEY + self.num_given
        })
    }
}

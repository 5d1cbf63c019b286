//! The images that logged rollouts refer to. Each is saved once, in a folder beside the log.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use tidepool_api::checkpoint::{replace_file, wait_for_room};
use tidepool_api::images::{Image, PlacedImages};
use tidepool_api::world::Stage;

const FOLDER: &str = "images";

/// Some images, by the names of their files.
pub(super) struct LoggedImages(BTreeMap<String, Image>);

/// How a log refers to each of `images`.
pub(super) fn references(images: &PlacedImages) -> Vec<String> {
    images.iter().map(|placed| format!("{FOLDER}/{}", placed.image.file_name())).collect()
}

impl LoggedImages {
    pub fn of<'a>(sequences: impl Iterator<Item = &'a PlacedImages>) -> Self {
        let images = sequences.flat_map(PlacedImages::iter);
        Self(images.map(|placed| (placed.image.file_name(), placed.image.clone())).collect())
    }

    /// The stage that saves them, if there are any.
    pub fn into_stage(self) -> Option<Stage> {
        (!self.0.is_empty()).then(|| Stage::new(self))
    }

    /// Saves those that the folder beside `log` lacks. A file's name follows from its contents.
    pub fn save_beside(&self, log: &Path) -> Result<()> {
        let folder = log.with_file_name(FOLDER);
        for (name, image) in self.0.iter().filter(|(name, _)| !folder.join(name).exists()) {
            let save = || {
                wait_for_room(|| fs::create_dir_all(&folder))?;
                anyhow::Ok(replace_file(&folder.join(name), image.bytes())?)
            };
            save().with_context(|| format!("cannot save an image in {}", folder.display()))?;
        }
        Ok(())
    }
}

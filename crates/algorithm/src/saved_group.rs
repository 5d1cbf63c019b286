//! A group as a checkpoint holds it. What its samples share is saved once.

use serde::{Deserialize, Serialize};
use tidepool_image::{ImageTable, PlacedImages};

use crate::routes::Routes;
use crate::sample::{Group, Sample};

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedGroup {
    /// The turns of an episode share its routes, which are saved with the first of them.
    samples: Vec<Sample>,
    model_version: u64,
    #[serde(default, skip_serializing_if = "ImageTable::is_empty")]
    images: ImageTable,
}

impl From<Group> for SavedGroup {
    fn from(Group { mut samples, model_version }: Group) -> Self {
        for index in (1..samples.len()).rev() {
            let is_shared = samples[index].routes.is_shared_with(&samples[index - 1].routes);
            if is_shared && is_later_turn(&samples[index], &samples[index - 1]) {
                samples[index].routes = Routes::default();
            }
        }
        let images = ImageTable::take(images_in(&mut samples));
        Self { samples, model_version, images }
    }
}

impl TryFrom<SavedGroup> for Group {
    type Error = anyhow::Error;

    fn try_from(SavedGroup { mut samples, model_version, images }: SavedGroup) -> anyhow::Result<Self> {
        for index in 1..samples.len() {
            if is_later_turn(&samples[index], &samples[index - 1]) && samples[index].routes.is_empty() {
                samples[index].routes = samples[index - 1].routes.clone();
            }
        }
        images.give_back(images_in(&mut samples))?;
        Ok(Self { samples, model_version })
    }
}

fn is_later_turn(sample: &Sample, previous: &Sample) -> bool {
    sample.run == previous.run && sample.turn > previous.turn
}

fn images_in(samples: &mut [Sample]) -> impl Iterator<Item = &mut PlacedImages> {
    samples.iter_mut().map(|sample| &mut sample.images)
}

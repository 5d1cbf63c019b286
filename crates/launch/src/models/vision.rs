//! Decides whether a model's image encoder is loaded and trained, and finds its image processor.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tidepool_config::{Run, setting_error};
use tidepool_hub::ModelSource;
use tidepool_image::ImageProcessor;
use tidepool_model::{Architecture, EncoderUse, Network, Output, adapts_encoder};
use tidepool_tokenizer::Tokenizer;

use super::model::{RunModel, unusable_adapter};
use crate::Library;

/// The settings of an image processor, as transformers 4 saves them.
pub(super) const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// transformers 5 saves them here, under [`IMAGE_PROCESSOR`].
pub(super) const PROCESSOR_CONFIG: &str = "processor_config.json";
pub(super) const IMAGE_PROCESSOR: &str = "image_processor";
const FREEZE_SETTING: &str = "policy.freeze_vision_tower";

/// Whether images will reach a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Images {
    /// None will.
    Never,
    /// A tool, an agent or a client may send some, so an encoder is loaded if the model has one.
    Perhaps,
    /// The data has some, or the config asks for the encoder.
    Surely,
}

/// What a run wants of one model's encoder.
#[derive(Clone, Copy)]
pub(super) struct VisionSettings<'a> {
    pub images: Images,
    pub is_frozen: bool,
    pub processor_overrides: &'a Map<String, Value>,
}

impl VisionSettings<'_> {
    /// The architecture that `parse` gives for the encoder's use, and the processor of any encoder that it has.
    ///
    /// `adapter` is the one that the model starts from. `is_trained` says whether updates change the model.
    pub fn open(
        self,
        section: &str,
        source: &ModelSource,
        adapter: Option<&Path>,
        is_trained: bool,
        parse: impl Fn(EncoderUse) -> Result<Architecture>,
    ) -> Result<(Architecture, Option<Arc<ImageProcessor>>)> {
        let may_have_encoder = self.images != Images::Never && !source.config()["vision_config"].is_null();
        let stored = if may_have_encoder { processor_settings(source)? } else { None };
        let mut architecture = parse(if stored.is_some() { EncoderUse::Frozen } else { EncoderUse::Unused })?;
        let Some((encoder, stored)) = architecture.encoder().zip(stored) else {
            return match self.images {
                Images::Surely => Err(lacks_encoder(section, source, may_have_encoder)),
                Images::Never | Images::Perhaps => Ok((architecture, None)),
            };
        };
        let processor = ImageProcessor::read(&stored, self.processor_overrides, encoder.outline.input())?;

        let is_adapted = match adapter {
            Some(folder) => adapts_encoder(folder, &architecture).with_context(|| unusable_adapter(folder))?,
            None => false,
        };
        if is_adapted && is_trained && self.is_frozen {
            return Err(setting_error!(
                FREEZE_SETTING,
                "the adapter adapts the vision tower, and all of an adapter is trained; set this to false, \
                 or merge the adapter first"
            ));
        }
        if is_adapted || !self.is_frozen {
            architecture = parse(EncoderUse::Trained)?;
        }
        Ok((architecture, Some(Arc::new(processor))))
    }

    /// Fails if the encoder is to be trained, but none of `network`'s would be.
    pub fn check_training(self, network: &Network) -> Result<()> {
        let mut shards = network.architecture.shards().filter(|shard| shard.is_of_encoder());
        if self.is_frozen || shards.any(|shard| network.trained_layout(shard).elements > 0) {
            return Ok(());
        }
        let cause = match network.architecture.encoder() {
            Some(_) => "`policy.lora` adapts none of the tower's modules",
            None => "the run has no images, or the model no vision tower",
        };
        Err(setting_error!(FREEZE_SETTING, "is false, but {cause}; leave it out"))
    }
}

impl RunModel {
    /// Fails unless it gives the images in the `policy`'s sequences the same tokens.
    pub(super) fn require_same_images_as(&self, policy: &Self) -> Result<()> {
        let placeholder = |model: &Self| model.network.architecture.encoder().map(|one| one.outline.image_token_id);
        if placeholder(self) != placeholder(policy) || self.network.image_processor != policy.network.image_processor {
            return Err(setting_error!(
                format!("{}.model", self.section),
                "its image processor is not the policy's, so it would misread the policy's images; \
                 use a model of the same family"
            ));
        }
        Ok(())
    }
}

/// `tokenizer` with the tokens of images, if the policy of `run` takes any. No weight is read from `source`.
pub fn tokenizer_with_images(
    tokenizer: Tokenizer,
    run: &Run,
    source: &ModelSource,
    library: &Library,
) -> Result<Tokenizer> {
    let policy = &run.policy;
    let images = if policy.load_vision_tower == Some(false) { Images::Never } else { Images::Perhaps };
    let settings = VisionSettings { images, is_frozen: true, processor_overrides: &policy.processor_overrides };
    let parse = |encoder_use| {
        library.families.parse_with_encoder(Output::Tokens, source.config(), &policy.config_overrides, encoder_use)
    };
    let (architecture, processor) = settings.open("policy", source, None, false, parse)?;
    match architecture.encoder().zip(processor) {
        Some((encoder, processor)) => tokenizer.with_images(processor, encoder.outline.image_token_id),
        None => Ok(tokenizer),
    }
}

/// The stored settings of the image processor of `source`, if it has one.
fn processor_settings(source: &ModelSource) -> Result<Option<Map<String, Value>>> {
    let nested = source.json(PROCESSOR_CONFIG)?.and_then(|file| file[IMAGE_PROCESSOR].as_object().cloned());
    match nested {
        Some(settings) => Ok(Some(settings)),
        None => Ok(source.json(PREPROCESSOR_CONFIG)?.and_then(|file| file.as_object().cloned())),
    }
}

fn lacks_encoder(section: &str, source: &ModelSource, has_vision_config: bool) -> anyhow::Error {
    let name = source.name().escape_debug();
    let cause = if has_vision_config {
        format!("{name} has no {PREPROCESSOR_CONFIG}, or its family's vision tower is not supported")
    } else {
        format!("{name} has no vision tower (to train on from a checkpoint, use `--from`, or export it)")
    };
    setting_error!(
        format!("{section}.model"),
        "the run takes images, but {cause}. Use a vision-language model. To train on the text alone, \
         set `data.image_column` to \"\" and `policy.load_vision_tower` to false"
    )
}

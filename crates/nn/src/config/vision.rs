//! The settings of a model's image encoder.

use anyhow::Result;
use tidepool_config::input_error;

use super::fields::{Fields, Object};
use super::file::{ConfigFile, VISION_CONFIG};
use super::rope_settings::{PARAMETERS, SECTIONS};
use crate::operations::Gelu;

/// Each of these is for a file whose [text model has been entered](ConfigFile::enter_text_model).
impl ConfigFile {
    /// The settings of the image encoder. None if the file is that of a text model alone.
    pub fn vision_config(&self) -> Result<Option<Self>> {
        let Some(outer) = &self.outer else { return Ok(None) };
        Ok(Some(Self::new(Fields(outer).get(VISION_CONFIG)?.unwrap_or_default(), Object::new())))
    }

    /// The settings that the file has beside those of its text model and its encoder, such as `image_token_id`.
    pub fn outer_config(&self) -> Self {
        Self::new(self.outer.clone().unwrap_or_default(), Object::new())
    }

    /// How many of the frequencies of the [rope](Self::rope) turn with time, height and width, or else `usual`.
    pub fn rope_sections(&self, usual: [usize; 3]) -> Result<[usize; 3]> {
        let parameters: Object = Fields(&self.merged).get(PARAMETERS)?.unwrap_or_default();
        Ok(Fields(&parameters).get(SECTIONS)?.unwrap_or(usual))
    }

    /// The form of GELU that `key` names.
    pub fn gelu(&mut self, key: &str) -> Result<Gelu> {
        match self.required::<String>(key)?.as_str() {
            "gelu" => Ok(Gelu::Exact),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Gelu::Tanh),
            other => Err(input_error!(
                "the activation {other:?} is not supported; use a model whose `{key}` is gelu or gelu_pytorch_tanh"
            )),
        }
    }
}

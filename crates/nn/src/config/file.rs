//! A `config.json` with the user's overrides, as a family reads it.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tidepool_config::{input_error, setting_error, unknown_name};
use tidepool_torch::Activation;

use super::fields::{Fields, Object};

/// Where a model that also takes images has the settings of its text model.
pub(crate) const TEXT_CONFIG: &str = "text_config";
/// Where it has those of its image encoder.
pub(super) const VISION_CONFIG: &str = "vision_config";
/// What such a model's own settings say for its text model too.
const INHERITED_KEYS: [&str; 5] = ["bos_token_id", "eos_token_id", "id2label", "num_labels", "tie_word_embeddings"];

/// A model's `config.json`, with `config_overrides` laid over it.
///
/// Every error names its key. An override of a key that the family does not read is refused, since it would do nothing.
#[derive(Debug)]
pub struct ConfigFile {
    pub(super) stored: Object,
    pub(super) overrides: Object,
    /// What an export gets: the stored keys, then the overrides, then what the family has set.
    pub(super) merged: Object,
    /// The whole file, if the others are of the text model within it.
    pub(crate) outer: Option<Object>,
    defaults: Object,
    keys_read: BTreeSet<String>,
}

impl ConfigFile {
    pub(crate) fn new(stored: Object, overrides: Object) -> Self {
        let mut merged = stored.clone();
        merged.extend(overrides.clone());
        Self { stored, overrides, merged, outer: None, defaults: Object::new(), keys_read: BTreeSet::new() }
    }

    /// Gives the values of keys that the file leaves out, as a JSON object.
    /// They are those of transformers' config class.
    pub fn set_defaults(&mut self, defaults: Value) {
        if let Value::Object(defaults) = defaults {
            self.defaults.extend(defaults);
        }
    }

    /// The value of `key`, or its default. It is None if there is neither, or if the value is null.
    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.note_read(key);
        Fields(if self.merged.contains_key(key) { &self.merged } else { &self.defaults }).get(key)
    }

    /// The value of `key`, or its default if it is absent or null.
    pub fn required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        let value = self.optional(key)?.or(Fields(&self.defaults).get(key)?);
        value.ok_or_else(|| input_error!("config.json has no `{key}`; restore the model's original file"))
    }

    /// A switch, which is off unless the file or a default turns it on.
    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// A count from 1 to `most`.
    pub fn size(&mut self, key: &str, most: i64) -> Result<i64> {
        match self.required(key)? {
            size if (1..=most).contains(&size) => Ok(size),
            size => Err(input_error!("config.json: `{key}` must be from 1 to {most}, not {size}")),
        }
    }

    /// A number above 0.
    pub fn positive(&mut self, key: &str) -> Result<f64> {
        match self.required(key)? {
            number if number > 0.0 => Ok(number),
            number => Err(input_error!("config.json: `{key}` must be above 0, not {number}")),
        }
    }

    /// The activation that `key` names. With neither a value nor a default, it is SiLU.
    pub fn activation(&mut self, key: &str) -> Result<Activation> {
        match self.optional::<String>(key)?.as_deref() {
            None | Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu_pytorch_tanh" | "gelu_new") => Ok(Activation::GeluTanh),
            Some(other) => Err(input_error!(
                "the activation {other:?} is not supported; use a model whose `{key}` is silu or gelu_pytorch_tanh"
            )),
        }
    }

    /// The error for a value of `key` that the family does not take. `reason` continues a sentence that starts with it.
    pub fn refusal(&self, key: &str, reason: &str) -> anyhow::Error {
        input_error!("config.json: `{key}` {reason}")
    }

    /// Sets `key` in the `config.json` of exports and checkpoints.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.merged.insert(key.into(), value.into());
    }

    /// Goes on in the `text_config` of a model that also takes images, and says whether this is one.
    ///
    /// Overrides apply to that object. Checkpoints hold it alone, as a causal language model of `model_type`.
    pub fn enter_text_model(&mut self, model_type: &str) -> Result<bool> {
        let mut nested = match Fields(&self.stored).get::<Object>(TEXT_CONFIG)? {
            Some(nested) => nested,
            // The first releases of Qwen2.5-VL have their text model's settings at the top.
            None if self.stored.contains_key(VISION_CONFIG) => self.stored.clone(),
            None => return Ok(false),
        };
        nested.shift_remove(VISION_CONFIG);
        for key in INHERITED_KEYS {
            if let Some(value) = self.stored.get(key).filter(|value| !value.is_null()) {
                nested.insert(key.into(), value.clone());
            }
        }
        let classes = self.stored::<Vec<String>>("architectures")?.unwrap_or_default();
        let as_text_model = |class: &String| class.replace("ForConditionalGeneration", "ForCausalLM");
        nested.insert("architectures".into(), classes.iter().map(as_text_model).collect());
        nested.insert("model_type".into(), model_type.into());
        let outer = Some(std::mem::take(&mut self.stored));
        *self = Self { defaults: self.defaults.clone(), outer, ..Self::new(nested, self.overrides.clone()) };
        Ok(true)
    }

    /// Gives the values of keys that the file leaves out, as a JSON object, as if the file had them.
    ///
    /// Unlike [defaults](Self::set_defaults) they are written to checkpoints, which a family with other defaults reads.
    pub fn assume(&mut self, values: Value) {
        for (key, value) in values.as_object().into_iter().flatten() {
            self.stored.entry(key).or_insert(value.clone());
            self.merged.entry(key).or_insert(value.clone());
        }
    }

    /// The value that the file itself gives `key`, for a key that no override may change.
    pub fn stored<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Fields(&self.stored).get(key)
    }

    pub(super) fn note_read(&mut self, key: &str) {
        self.keys_read.insert(key.into());
    }

    /// The config of exports. It fails if an override had no effect.
    pub(crate) fn finish(self) -> Result<Object> {
        let known = Vec::from_iter(self.keys_read.iter().map(String::as_str));
        match self.overrides.keys().find(|key| !self.keys_read.contains(*key)) {
            Some(key) => Err(setting_error!("policy.config_overrides", "{}", unknown_name("override", key, &known))),
            None => Ok(self.merged),
        }
    }
}

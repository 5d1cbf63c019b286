//! The settings in `preprocessor_config.json`, with the user's overrides.

use anyhow::Result;
use fast_image_resize::FilterType;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tidepool_config::{input_error, setting_error, unknown_name};

const OVERRIDES: &str = "policy.processor_overrides";

pub(super) struct Settings<'a> {
    stored: &'a Map<String, Value>,
    overrides: &'a Map<String, Value>,
    /// Those of the processor's class in transformers.
    defaults: Map<String, Value>,
}

impl<'a> Settings<'a> {
    pub fn new(stored: &'a Map<String, Value>, overrides: &'a Map<String, Value>) -> Self {
        let mut settings = Self { stored, overrides, defaults: Map::new() };
        settings.set_defaults(
            json!({"do_resize": true, "do_rescale": true, "do_normalize": true, "rescale_factor": 1.0 / 255.0}),
        );
        settings
    }

    pub fn set_defaults(&mut self, defaults: Value) {
        if let Value::Object(defaults) = defaults {
            self.defaults.extend(defaults);
        }
    }

    /// Fails if any key but the `known` ones is overridden.
    pub fn allow_overrides(&self, known: &[&str]) -> Result<()> {
        match self.overrides.keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) => Err(setting_error!(OVERRIDES, "{}", unknown_name("override", key, known))),
            None => Ok(()),
        }
    }

    /// The value of `key`, unless that is absent or null everywhere.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let mut values = [self.overrides, self.stored, &self.defaults].into_iter().filter_map(|all| all.get(key));
        let value = values.find(|value| !value.is_null());
        value.map(|value| T::deserialize(value).map_err(|error| self.refusal(key, &error.to_string()))).transpose()
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refusal(key, "is missing"))
    }

    /// The error for the value of `key`. It blames the override if there is one.
    pub fn refusal(&self, key: &str, problem: &str) -> anyhow::Error {
        if self.overrides.contains_key(key) {
            setting_error!(format!("{OVERRIDES}.{key}"), "{problem}")
        } else {
            input_error!("the image processor's `{key}`: {problem}; restore the model's original file")
        }
    }

    /// The filter that `resample` names by Pillow's number for it.
    pub fn filter(&self) -> Result<FilterType> {
        match self.required::<u8>("resample")? {
            1 => Ok(FilterType::Lanczos3),
            2 => Ok(FilterType::Bilinear),
            3 => Ok(FilterType::CatmullRom),
            _ => Err(self.refusal("resample", "only 1 (Lanczos), 2 (bilinear) and 3 (bicubic) are supported")),
        }
    }

    /// The mean and the deviation of each channel, in the units of 8-bit values.
    pub fn normalisation(&self) -> Result<([f32; 3], [f32; 3])> {
        let scale: f64 = if self.required("do_rescale")? { self.required("rescale_factor")? } else { 1.0 };
        let (means, deviations): ([f64; 3], [f64; 3]) = if self.required("do_normalize")? {
            (self.required("image_mean")?, self.required("image_std")?)
        } else {
            ([0.0; 3], [1.0; 3])
        };
        if scale <= 0.0 || deviations.iter().any(|&deviation| deviation <= 0.0) {
            return Err(self.refusal("image_std", "it and `rescale_factor` must be above 0"));
        }
        let unscaled = |value: f64| (value / scale) as f32;
        Ok((means.map(unscaled), deviations.map(unscaled)))
    }
}

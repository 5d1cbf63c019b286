//! Typed access to a JSON object of `config.json`.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tidepool_config::input_error;

pub(crate) type Object = Map<String, Value>;

pub(crate) struct Fields<'a>(pub &'a Object);

impl Fields<'_> {
    /// The value of `key`, or None if it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        serde_json::from_value(value.clone()).map_err(|error| input_error!("config.json: `{key}`: {error}"))
    }
}

//! The families that a program knows, by their `model_type`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tidepool_config::input_error;

use crate::architecture::{Architecture, Output, QUANTIZATION};
use crate::config::{ConfigFile, Fields};
use crate::encoder::EncoderUse;
use crate::family::Family;
use crate::file_encoding::FileEncoding;

type Describe = fn(&str, ConfigFile, Output, EncoderUse) -> Result<Architecture>;

/// Model families, by the `model_type` that a `config.json` names. The default has none.
#[derive(Debug, Clone, Default)]
pub struct Families(BTreeMap<String, Describe>);

impl Families {
    /// Has `F` read the models of `model_type`, in place of any family that did.
    pub fn register<F: Family>(&mut self, model_type: &str) -> &mut Self {
        self.0.insert(model_type.into(), describe::<F>);
        self
    }

    /// The model types, in alphabetical order.
    pub fn names(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    /// The architecture of the model with this `config.json`, under `overrides`, if it is to give `output`.
    ///
    /// Whatever would be computed wrongly is refused.
    pub fn parse(&self, output: Output, config: &Value, overrides: &Map<String, Value>) -> Result<Architecture> {
        self.parse_with_encoder(output, config, overrides, EncoderUse::Unused)
    }

    /// Like [`parse`](Self::parse), with the model's image encoder if it has one and that has a use.
    pub fn parse_with_encoder(
        &self,
        output: Output,
        config: &Value,
        overrides: &Map<String, Value>,
        encoder_use: EncoderUse,
    ) -> Result<Architecture> {
        let config = config.as_object().ok_or_else(|| input_error!("config.json is not a JSON object"))?;
        let known = self.names().join(", ");
        let Some(model_type) = Fields(config).get::<String>("model_type")? else {
            return Err(input_error!("config.json has no `model_type`; use a Hugging Face model of type {known}"));
        };
        let Some(describe) = self.0.get(&model_type) else {
            return Err(input_error!("the architecture {model_type:?} is not supported; use a model of type {known}"));
        };
        refuse_variants(&Fields(config))?;
        describe(&model_type, ConfigFile::new(config.clone(), overrides.clone()), output, encoder_use)
    }
}

fn describe<F: Family>(
    model_type: &str,
    mut config: ConfigFile,
    output: Output,
    encoder_use: EncoderUse,
) -> Result<Architecture> {
    let family = F::read(&mut config)?;
    let encoder = match encoder_use {
        EncoderUse::Unused => None,
        _ => family.encoder(&mut config).context("cannot use its image encoder")?,
    };
    let outer_config = config.outer.take();
    let config = config.finish()?;
    // The family may have gone on into a nested config, which can ask for the same variants.
    refuse_variants(&Fields(&config))?;
    require_class(&Fields(&config), output)?;
    let mut architecture = Architecture::describe(&family, model_type, output, config)?;
    architecture.outer_config = outer_config;
    architecture.file_encoding = file_encoding(&architecture)?;
    if let Some(encoder) = encoder {
        architecture.add_encoder(encoder, encoder_use)?;
    }
    Ok(architecture)
}

/// Fails unless the model was saved with the kind of head that gives `output`.
fn require_class(fields: &Fields<'_>, output: Output) -> Result<()> {
    let (suffix, wanted) = match output {
        Output::Tokens => ("ForCausalLM", "a causal language model"),
        Output::Score => ("ForSequenceClassification", "a sequence classifier"),
        Output::Value => return Ok(()),
    };
    // A classifier with tied embeddings would otherwise load, and generate nonsense.
    let classes = fields.get::<Vec<String>>("architectures")?.unwrap_or_default();
    if !classes.is_empty() && !classes.iter().any(|class| class.ends_with(suffix)) {
        return Err(input_error!("the architecture {:?} is not supported; use {wanted}", classes[0]));
    }
    let labels = fields.get::<Map<String, Value>>("id2label")?.map(|labels| labels.len()).or(fields.get("num_labels")?);
    if let Some(labels) = labels.filter(|&labels| output == Output::Score && labels != 1) {
        return Err(input_error!("the classifier has {labels} labels; use one with a single output"));
    }
    Ok(())
}

/// How the config says that the weights are quantised, if it does.
fn file_encoding(architecture: &Architecture) -> Result<Option<FileEncoding>> {
    let mut configs = architecture.outer_config.iter().chain([&architecture.config]);
    let settings = configs.find_map(|config| config.get(QUANTIZATION).filter(|settings| !settings.is_null()));
    settings.map(|settings| FileEncoding::read(settings, &architecture.outline)).transpose()
}

/// Fails on the settings that transformers honours for every family, and that none here computes.
fn refuse_variants(fields: &Fields<'_>) -> Result<()> {
    let weights_file = fields.get::<String>("transformers_weights")?;
    let is_usual = |name: &str| name == "model.safetensors" || name == "model.safetensors.index.json";
    if fields.get("is_causal")? == Some(false) {
        Err(input_error!(
            "config.json has `is_causal: false`, and bidirectional attention is not supported; use a causal model"
        ))
    } else if fields.get::<Map<String, Value>>("per_layer_config")?.is_some_and(|layers| !layers.is_empty()) {
        Err(input_error!("config.json: `per_layer_config` is not supported; use a model whose layers are all alike"))
    } else if let Some(name) = weights_file.filter(|name| !is_usual(name)) {
        Err(input_error!(
            "config.json: `transformers_weights` names {name:?}, which is not read; \
             rename it to model.safetensors or model.safetensors.index.json, and remove that key"
        ))
    } else {
        Ok(())
    }
}

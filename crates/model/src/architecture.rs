//! A model's `config.json`, checked.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tidepool_config::{input_error, setting_error, unknown_name};

use crate::Rope;

const SUPPORTED: [&str; 3] = ["llama", "qwen2", "qwen3"];

/// The keys that have an effect here, whether or not a given `config.json` has them.
const OVERRIDABLE: [&str; 17] = [
    "attention_bias",
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "mlp_bias",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "pad_token_id",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "tie_word_embeddings",
    "use_sliding_window",
    "vocab_size",
];

/// What a model's head gives for each position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// A logit for each token.
    Tokens,
    /// One number, from a new head that is trained.
    Value,
    /// One number, from a sequence classifier's own head.
    Score,
}

/// The shape of a decoder of the Llama family. Fields are named as in `config.json` where it has them.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[expect(missing_docs, reason = "transformers documents these names")]
pub struct Architecture {
    pub model_type: String,
    pub vocab_size: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: usize,
    pub num_attention_heads: i64,
    pub num_key_value_heads: i64,
    pub head_dim: i64,
    pub rms_norm_eps: f64,
    pub tie_word_embeddings: bool,
    pub pad_token_id: Option<i64>,
    pub qkv_bias: bool,
    pub o_bias: bool,
    pub mlp_bias: bool,
    /// Whether each query and key head is normalised before it is rotated.
    pub qk_norm: bool,
    pub rope: Rope,
    /// What its head gives.
    pub output: Output,
    /// The longest sequence that the model takes, rope scaling included.
    pub max_positions: usize,
    /// The whole file, with overrides applied and the rope settings in both spellings.
    pub config: Map<String, Value>,
}

impl Architecture {
    /// Reads `config` with `overrides` laid over it. Whatever would be computed wrongly is refused.
    pub fn parse(config: &Value, overrides: &Map<String, Value>) -> Result<Self> {
        Self::parse_as(Output::Tokens, config, overrides)
    }

    /// The same, for a model that is to give `output`.
    pub fn parse_as(output: Output, config: &Value, overrides: &Map<String, Value>) -> Result<Self> {
        let mut config = config.as_object().cloned().ok_or_else(|| input_error!("config.json is not a JSON object"))?;
        let model_type = supported_type(&config, output)?;
        if let Some(key) = overrides.keys().find(|key| !OVERRIDABLE.contains(&key.as_str())) {
            return Err(setting_error!("policy.config_overrides", "{}", unknown_name("override", key, &OVERRIDABLE)));
        }
        let rope_parameters = Rope::gather(&config, overrides)?;
        config.extend(overrides.clone());
        Rope::write(&rope_parameters, &mut config);
        let fields = Fields(&config);
        refuse_variants(&fields)?;

        let (is_llama, is_qwen2, is_qwen3) = (model_type == "llama", model_type == "qwen2", model_type == "qwen3");
        let hidden_size = fields.size("hidden_size", None, 1 << 18)?;
        let num_attention_heads = fields.size("num_attention_heads", None, 1 << 12)?;
        let num_key_value_heads = fields.size("num_key_value_heads", Some(num_attention_heads), 1 << 12)?;
        let usual_head_dim = if is_qwen3 { 128 } else { hidden_size / num_attention_heads };
        let head_dim = fields.size("head_dim", Some(usual_head_dim), 1 << 12)?;
        if num_attention_heads % num_key_value_heads != 0 || head_dim % 2 != 0 {
            return Err(input_error!(
                "config.json: `num_attention_heads` must be a multiple of `num_key_value_heads`, and `head_dim` even"
            ));
        }
        let trained_positions =
            fields.size("max_position_embeddings", Some(if is_llama { 2048 } else { 32768 }), 1 << 30)?;
        let rope = Rope::new(&rope_parameters, head_dim as usize, trained_positions as f64)?;
        let attention_bias = !is_qwen2 && fields.flag("attention_bias")?;
        let mut architecture = Self {
            vocab_size: fields.size("vocab_size", None, 1 << 24)?,
            hidden_size,
            intermediate_size: fields.size("intermediate_size", None, 1 << 22)?,
            num_hidden_layers: fields.size("num_hidden_layers", None, 1 << 12)? as usize,
            num_attention_heads,
            num_key_value_heads,
            head_dim,
            rms_norm_eps: fields.get("rms_norm_eps")?.unwrap_or(1e-6),
            tie_word_embeddings: output == Output::Tokens && fields.flag("tie_word_embeddings")?,
            pad_token_id: fields.get("pad_token_id")?,
            qkv_bias: is_qwen2 || attention_bias,
            o_bias: attention_bias,
            mlp_bias: is_llama && fields.flag("mlp_bias")?,
            qk_norm: is_qwen3,
            max_positions: rope.max_positions,
            rope,
            output,
            model_type,
            config,
        };
        architecture.check(overrides)?;
        // transformers refuses a list of another length.
        if let Some(Value::Array(kinds)) = architecture.config.get_mut("layer_types") {
            kinds.resize(architecture.num_hidden_layers, "full_attention".into());
        }
        Ok(architecture)
    }

    fn check(&self, overrides: &Map<String, Value>) -> Result<()> {
        let fixed = [("attention_bias", self.model_type == "qwen2"), ("mlp_bias", self.model_type != "llama")];
        if let Some((key, _)) = fixed.iter().find(|(key, is_fixed)| *is_fixed && overrides.contains_key(*key)) {
            Err(setting_error!(
                "policy.config_overrides",
                "a {} model has no setting `{key}`; remove it",
                self.model_type
            ))
        } else if self.pad_token_id.is_some_and(|id| !(-self.vocab_size..self.vocab_size).contains(&id)) {
            Err(input_error!("config.json: `pad_token_id` must be below `vocab_size`"))
        } else if self.rms_norm_eps < 0.0 {
            Err(input_error!("config.json: `rms_norm_eps` must not be negative"))
        } else {
            Ok(())
        }
    }
}

fn supported_type(config: &Map<String, Value>, output: Output) -> Result<String> {
    let fields = Fields(config);
    let supported = SUPPORTED.join(", ");
    let Some(model_type) = fields.get::<String>("model_type")? else {
        return Err(input_error!("config.json has no `model_type`; use a Hugging Face model of type {supported}"));
    };
    if !SUPPORTED.contains(&model_type.as_str()) {
        return Err(input_error!("the architecture {model_type:?} is not supported; use a model of type {supported}"));
    }
    // A classifier with tied embeddings would otherwise load, and generate nonsense.
    let classes = fields.get::<Vec<String>>("architectures")?.unwrap_or_default();
    let (suffix, wanted) = match output {
        Output::Tokens => ("ForCausalLM", "a causal language model"),
        Output::Score => ("ForSequenceClassification", "a sequence classifier"),
        Output::Value => return Ok(model_type),
    };
    if !classes.is_empty() && !classes.iter().any(|class| class.ends_with(suffix)) {
        return Err(input_error!("the architecture {:?} is not supported; use {wanted}", classes[0]));
    }
    let labels = fields.get::<Map<String, Value>>("id2label")?.map(|labels| labels.len()).or(fields.get("num_labels")?);
    if let Some(labels) = labels.filter(|&labels| output == Output::Score && labels != 1) {
        return Err(input_error!("the classifier has {labels} labels; use one with a single output"));
    }
    Ok(model_type)
}

fn refuse_variants(fields: &Fields<'_>) -> Result<()> {
    let layer_types = fields.get::<Vec<String>>("layer_types")?.unwrap_or_default();
    let activation = fields.get::<String>("hidden_act")?.filter(|name| name != "silu" && name != "swish");
    let weights_file = fields.get::<String>("transformers_weights")?;
    let is_usual = |name: &str| name == "model.safetensors" || name == "model.safetensors.index.json";
    if fields.get::<Value>("quantization_config")?.is_some() {
        Err(input_error!("quantised weights cannot be trained; use the model's unquantised release"))
    } else if fields.flag("use_sliding_window")? || layer_types.iter().any(|kind| kind != "full_attention") {
        Err(input_error!("sliding-window attention is not supported; use a model whose layers all have full attention"))
    } else if fields.get("is_causal")? == Some(false) {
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
    } else if let Some(activation) = activation {
        Err(input_error!("the activation {activation:?} is not supported; use a model whose `hidden_act` is silu"))
    } else {
        Ok(())
    }
}

/// Typed access to a JSON object, where null counts as absent.
pub(crate) struct Fields<'a>(pub &'a Map<String, Value>);

impl Fields<'_> {
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        serde_json::from_value(value.clone()).map_err(|error| input_error!("config.json: `{key}`: {error}"))
    }

    fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    fn size(&self, key: &str, default: Option<i64>, most: i64) -> Result<i64> {
        match self.get(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => Err(input_error!("config.json: `{key}` must be from 1 to {most}, not {size}")),
            None => Err(input_error!("config.json has no `{key}`; restore the model's original file")),
        }
    }
}

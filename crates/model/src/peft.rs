//! Adapters as PEFT stores them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tidepool_config::{self as config, input_error, setting_error};

use crate::lora::{DOWN, PEFT_PREFIX, UP, adaptable_modules, choose_modules, last_name};
use crate::{Architecture, Lora, WeightFiles};

/// An adapter's settings.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// Its weights.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// What changes an adapter's output in ways that are not implemented.
const REFUSED: [&str; 14] = [
    "kasa_config",
    "monteclora_config",
    "use_bdlora",
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
];

impl Lora {
    /// The adapter in `folder`. Its weight file says which modules it has, so PEFT's patterns need not be matched.
    pub fn read(folder: &Path, architecture: &Architecture) -> Result<Self> {
        let file = AdapterConfig::read(folder)?;
        let refusal = |what: String| {
            input_error!(
                "{ADAPTER_CONFIG}: {what} is not supported; merge the adapter in PEFT, and train the merged model"
            )
        };
        let is_set = |value: &Value| ![json!(null), json!(false), json!({}), json!([])].contains(value);
        if let Some(key) = REFUSED.iter().find(|&&key| file.0.get(key).is_some_and(is_set)) {
            return Err(refusal(format!("`{key}`")));
        }
        for (key, usual) in [("peft_type", "LORA"), ("bias", "none")] {
            if let Some(other) = file.get::<String>(key)?.filter(|value| value != usual) {
                return Err(refusal(format!("`{key}` {other:?}")));
            }
        }
        // Others, such as PiSSA, rewrite the base weights when PEFT loads the adapter.
        let rewrites_base = |name: &&str| !["gaussian", "eva", "orthogonal"].contains(&name.to_lowercase().as_str());
        if let Some(name) = file.0.get("init_lora_weights").and_then(Value::as_str).filter(rewrites_base) {
            return Err(refusal(format!("`init_lora_weights` {name:?}")));
        }
        if file.get::<f64>("lora_dropout")?.is_some_and(|rate| rate > 0.0) {
            tracing::warn!(
                "the adapter's `lora_dropout` is not applied: sampler and trainer must compute the same thing"
            );
        }
        // PEFT's defaults.
        let (rank, alpha) = (file.get("r")?.unwrap_or(8), file.get("lora_alpha")?.unwrap_or(8.0));
        if !((1..=1 << 14).contains(&rank) && alpha > 0.0 && (alpha as f32).is_finite()) {
            return Err(input_error!("{ADAPTER_CONFIG}: `r` must be from 1 to 16384, and `lora_alpha` above 0"));
        }
        let use_rslora = file.get("use_rslora")?.unwrap_or(false);
        Ok(Self { rank, alpha, use_rslora, modules: stored_modules(folder, architecture)? })
    }

    /// Fails if `settings`, which are at `path` in the config, ask for something else than this stored adapter has.
    pub fn require_match(&self, settings: &config::Lora, architecture: &Architecture, path: &str) -> Result<()> {
        let names_modules = settings.target_modules.is_some() || !settings.exclude_modules.is_empty();
        let conflicts = [
            ("rank", settings.rank.is_some_and(|rank| rank != self.rank), self.rank.to_string()),
            ("alpha", settings.alpha.is_some_and(|alpha| alpha != self.alpha), self.alpha.to_string()),
            (
                "use_rslora",
                settings.use_rslora.is_some_and(|flag| flag != self.use_rslora),
                self.use_rslora.to_string(),
            ),
            (
                "target_modules",
                names_modules && choose_modules(settings, architecture, path)? != self.modules,
                "other modules".into(),
            ),
        ];
        match conflicts.into_iter().find(|(_, differs, _)| *differs) {
            Some((name, _, stored)) => {
                Err(setting_error!(format!("{path}.{name}"), "the adapter has {stored}; leave this setting out"))
            }
            None => Ok(()),
        }
    }

    /// The contents of `adapter_config.json`, for the base model `model` at `revision`.
    pub fn peft_config(&self, architecture: &Architecture, model: &str, revision: Option<&str>) -> Value {
        let short: BTreeSet<_> = self.modules.iter().map(|module| last_name(module)).collect();
        let is_uniform = short.len() * architecture.num_hidden_layers == self.modules.len();
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model,
            "revision": revision,
            "r": self.rank,
            // Servers that read this expect an integer.
            "lora_alpha": if self.alpha.fract() == 0.0 && self.alpha < 1e15 { json!(self.alpha as u64) } else { json!(self.alpha) },
            "use_rslora": self.use_rslora,
            "target_modules": if is_uniform { json!(short) } else { json!(self.modules) },
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": true,
        })
    }
}

fn stored_modules(folder: &Path, architecture: &Architecture) -> Result<BTreeSet<String>> {
    if !folder.join(ADAPTER_WEIGHTS).exists() {
        return Err(input_error!("it has no {ADAPTER_WEIGHTS}; save it with PEFT's `save_pretrained`"));
    }
    let (files, adaptable) = (WeightFiles::open(&[folder.join(ADAPTER_WEIGHTS)])?, adaptable_modules(architecture));
    let module_of = |name: &str| {
        let stem = [DOWN, UP]
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix)?.strip_suffix('.')?.strip_prefix(PEFT_PREFIX));
        stem.and_then(|module| adaptable.get(module).cloned()).ok_or_else(|| {
            input_error!("it holds {name:?}, which is no adapter of a projection in this model's layers; check that it was made for this model")
        })
    };
    let modules: BTreeSet<_> = files.names().map(module_of).collect::<Result<_>>()?;
    if modules.is_empty() { Err(input_error!("{ADAPTER_WEIGHTS} is empty")) } else { Ok(modules) }
}

struct AdapterConfig(Map<String, Value>);

impl AdapterConfig {
    fn read(folder: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(folder.join(ADAPTER_CONFIG)).map_err(|error| {
            input_error!("cannot read {ADAPTER_CONFIG}: {error}; name the folder of a PEFT adapter")
        })?;
        let fields = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        fields.map(Self).map_err(|error| input_error!("{ADAPTER_CONFIG} is damaged: {error}"))
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        serde_json::from_value(value.clone()).map_err(|error| input_error!("{ADAPTER_CONFIG}: `{key}`: {error}"))
    }
}

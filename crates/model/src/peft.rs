//! Reads an adapter as PEFT stores it.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tidepool_config::input_error;
use tidepool_nn::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Architecture, Lora};

use crate::weight_files::WeightFiles;

/// What changes an adapter's output in ways that are not implemented.
const REFUSED: [&str; 13] = [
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
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
];

/// The adapter in `folder`. Its weight file says which modules it has, so PEFT's patterns need not be matched.
pub fn read_adapter(folder: &Path, architecture: &Architecture) -> Result<Lora> {
    let file = AdapterConfig::read(folder)?;
    let refusal = |what: String| {
        input_error!("{ADAPTER_CONFIG}: {what} is not supported; merge the adapter in PEFT, and train the merged model")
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
    // Other ways of starting, such as PiSSA, rewrite the base weights when PEFT loads the adapter.
    let rewrites_base = |name: &&str| !["gaussian", "eva", "orthogonal"].contains(&name.to_lowercase().as_str());
    if let Some(name) = file.0.get("init_lora_weights").and_then(Value::as_str).filter(rewrites_base) {
        return Err(refusal(format!("`init_lora_weights` {name:?}")));
    }
    if file.get::<f64>("lora_dropout")?.is_some_and(|rate| rate > 0.0) {
        tracing::warn!("the adapter's `lora_dropout` is not applied: sampler and trainer must compute the same thing");
    }
    // Both are 8 by default in PEFT.
    let rank = file.get("r")?.unwrap_or(8);
    let alpha = file.get("lora_alpha")?.unwrap_or(8.0);
    if !((1..=1 << 14).contains(&rank) && alpha > 0.0 && (alpha as f32).is_finite()) {
        return Err(input_error!("{ADAPTER_CONFIG}: `r` must be from 1 to 16384, and `lora_alpha` above 0"));
    }
    let use_rslora = file.get("use_rslora")?.unwrap_or(false);
    Ok(Lora { rank, alpha, use_rslora, modules: stored_modules(folder, architecture)? })
}

/// Whether the adapter in `folder` adapts the image encoder of `architecture`, which must not be a trained one.
pub fn adapts_encoder(folder: &Path, architecture: &Architecture) -> Result<bool> {
    Ok(open_factors(folder)?.names().any(|name| Lora::adapts_encoder(name, &architecture.outline)))
}

fn open_factors(folder: &Path) -> Result<WeightFiles> {
    if !folder.join(ADAPTER_WEIGHTS).exists() {
        return Err(input_error!("it has no {ADAPTER_WEIGHTS}; save it with PEFT's `save_pretrained`"));
    }
    WeightFiles::open(&[folder.join(ADAPTER_WEIGHTS)])
}

fn stored_modules(folder: &Path, architecture: &Architecture) -> Result<BTreeSet<String>> {
    let files = open_factors(folder)?;
    let own_name = |name| Lora::own_factor_name(name, &architecture.outline);
    if let Some(name) = files.names().find(|name| own_name(name).is_none()) {
        tracing::warn!("the adapter's tensors outside the text model are left out, such as {name:?}");
    }
    let mut modules_by_factor = HashMap::new();
    for weight in architecture.adaptable_parameters() {
        let factors = Lora::stored_factor_names(weight, |name| files.shape(name));
        modules_by_factor.extend(factors.into_iter().flatten().map(|factor| (factor, &weight.adaptable_module)));
    }
    let module_of = |name: String| {
        modules_by_factor.get(&name).and_then(|&module| module.clone()).ok_or_else(|| {
            input_error!("it holds {name:?}, which is no adapter of a projection in this model's layers; check that it was made for this model")
        })
    };
    let modules: BTreeSet<_> = files.names().filter_map(own_name).map(module_of).collect::<Result<_>>()?;
    if modules.is_empty() {
        Err(input_error!("{ADAPTER_WEIGHTS} is empty, or adapts nothing of this model"))
    } else {
        Ok(modules)
    }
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

//! Finds the rope settings. Older configs spell them `rope_theta` and `rope_scaling`, and newer ones `rope_parameters`.

use anyhow::Result;
use serde_json::Value;
use tidepool_config::{input_error, setting_error, unknown_name};

use super::fields::{Fields, Object};
use super::file::ConfigFile;
use super::layer_types::{FULL, SLIDING};
use super::rope_types::ORIGINAL_POSITIONS;
use crate::rope::Rope;

const THETA: &str = "rope_theta";
pub(super) const PARAMETERS: &str = "rope_parameters";
pub(super) const SECTIONS: &str = "mrope_section";
const SCALING: &str = "rope_scaling";
const PARTIAL: &str = "partial_rotary_factor";
/// The override that has longrope use its long factors for every sequence. It is ours, so no export has it.
const USE_LONG_FACTOR: &str = "use_long_factor";

const KEYS: [&str; 18] = [
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "high_freq_factor",
    "long_factor",
    "low_freq_factor",
    "mrope_interleaved",
    SECTIONS,
    "mscale",
    "mscale_all_dim",
    ORIGINAL_POSITIONS,
    PARTIAL,
    THETA,
    "rope_type",
    "short_factor",
    "truncate",
    "type",
];

/// How a family reads its rope settings.
#[derive(Debug, Clone, Copy)]
pub struct RopeOptions {
    head_dim: i64,
    default_theta: f64,
    /// The share of a head that rotates if the file gives none. It is None if only all of it may.
    default_share: Option<f64>,
    counts_linear_scaling: bool,
}

impl RopeOptions {
    /// For heads of `head_dim`, with the base that applies if the file gives none.
    pub fn new(head_dim: i64, default_theta: f64) -> Self {
        Self { head_dim, default_theta, default_share: None, counts_linear_scaling: false }
    }

    /// Lets `partial_rotary_factor` rotate only the first part of each head.
    #[must_use]
    pub fn allowing_partial(self) -> Self {
        self.rotating_by_default(1.0)
    }

    /// The same, for a family that rotates this `share` of each head unless the file says otherwise.
    #[must_use]
    pub fn rotating_by_default(self, share: f64) -> Self {
        Self { default_share: Some(share), ..self }
    }

    /// Says that `max_position_embeddings` is the context after any linear scaling, which then does not lengthen it.
    #[must_use]
    pub fn counting_linear_scaling(self) -> Self {
        Self { counts_linear_scaling: true, ..self }
    }
}

/// The ropes of a model whose sliding-window layers have settings of their own.
#[derive(Debug, Clone)]
pub struct LayerTypeRopes {
    full: Rope,
    sliding: Rope,
}

impl LayerTypeRopes {
    /// That of a layer with this `window`.
    pub fn of_layer(&self, window: Option<usize>) -> Rope {
        if window.is_some() { self.sliding.clone() } else { self.full.clone() }
    }
}

impl ConfigFile {
    /// The rope of a model whose layers all rotate alike.
    pub fn rope(&mut self, options: RopeOptions) -> Result<Rope> {
        let mut parameters = gather(&self.stored, &self.overrides, options.default_theta)?;
        if let Some(share) = options.default_share.filter(|&share| share != 1.0) {
            parameters.entry(PARTIAL).or_insert(share.into());
        }
        if parameters["rope_type"] == "longrope" {
            let uses_long_factor = self.flag(USE_LONG_FACTOR)?;
            self.merged.shift_remove(USE_LONG_FACTOR);
            if let Some(long_factors) = parameters.get("long_factor").filter(|_| uses_long_factor).cloned() {
                parameters.insert("short_factor".into(), long_factors);
            }
        }
        self.write_older_spelling(&parameters);
        self.set(PARAMETERS, parameters.clone());
        self.build_rope(&parameters, options)
    }

    /// The ropes of a model with two types of layer.
    ///
    /// In the older spelling, `rope_theta` and `rope_scaling` are those of the layers with full attention. The others'
    /// base is then under `sliding_theta_key`, if the family has such a key, or else it is `default_sliding_theta`.
    pub fn ropes_by_layer_type(
        &mut self,
        options: RopeOptions,
        sliding_theta_key: Option<&str>,
        default_sliding_theta: f64,
    ) -> Result<LayerTypeRopes> {
        let full = gather(&of_full_layers(&self.stored)?, &of_full_layers(&self.overrides)?, options.default_theta)?;
        let stored = of_sliding_layers(&self.stored, sliding_theta_key)?;
        let sliding = gather(&stored, &of_sliding_layers(&self.overrides, sliding_theta_key)?, default_sliding_theta)?;

        self.write_older_spelling(&full);
        if let Some(key) = sliding_theta_key {
            self.note_read(key);
            self.set(key, sliding[THETA].clone());
        }
        let by_type = [(FULL.into(), full.clone().into()), (SLIDING.into(), sliding.clone().into())];
        self.set(PARAMETERS, Object::from_iter(by_type));
        Ok(LayerTypeRopes { full: self.build_rope(&full, options)?, sliding: self.build_rope(&sliding, options)? })
    }

    fn build_rope(&mut self, parameters: &Object, options: RopeOptions) -> Result<Rope> {
        [THETA, PARAMETERS, SCALING].into_iter().for_each(|key| self.note_read(key));
        let is_partial = Fields(parameters).get::<f64>(PARTIAL)?.is_some_and(|share| share != 1.0);
        if is_partial && options.default_share.is_none() {
            return Err(input_error!("config.json: this type of model takes no `{PARTIAL}` other than 1"));
        }
        let trained_positions = self.size("max_position_embeddings", 1 << 30)?;
        let mut rope = Rope::from_settings(parameters, options.head_dim as usize, trained_positions as f64)?;
        if options.counts_linear_scaling && parameters["rope_type"] == "linear" {
            rope.max_positions = trained_positions as usize;
        }
        Ok(rope)
    }

    /// Exports have both spellings, because a reader of only one would silently fall back to the default base.
    fn write_older_spelling(&mut self, parameters: &Object) {
        let mut scaling = parameters.clone();
        self.set(THETA, scaling.remove(THETA));
        let says_more = scaling["rope_type"] != "default" || scaling.contains_key(SECTIONS);
        self.set(SCALING, says_more.then_some(scaling));
        // A stale top-level value would win in transformers.
        if let Some(positions) = parameters.get(ORIGINAL_POSITIONS).filter(|_| uses_original_positions(parameters)) {
            self.merged.entry(ORIGINAL_POSITIONS).and_modify(|top_level| *top_level = positions.clone());
        }
    }
}

/// The settings in the newer spelling, with all that transformers would add to them from the file's top level.
fn gather(stored: &Object, overrides: &Object, default_theta: f64) -> Result<Object> {
    let mut parameters = merge_spellings(stored, overrides, default_theta)?;
    let overridden_keys = overridden_keys(overrides);
    if let Some(key) = overridden_keys.iter().find(|key| !KEYS.contains(key)) {
        return Err(setting_error!("policy.config_overrides", "{}", unknown_name("rope setting", key, &KEYS)));
    }
    normalise_rope_type(&mut parameters);
    if let Some(share) = stored.get(PARTIAL) {
        parameters.entry(PARTIAL).or_insert(share.clone());
    }
    // transformers prefers a top-level value to the one among the file's rope settings.
    if let Some(positions) = Fields(stored).get::<Value>(ORIGINAL_POSITIONS)?
        && uses_original_positions(&parameters)
        && !overridden_keys.contains(&ORIGINAL_POSITIONS)
    {
        parameters.insert(ORIGINAL_POSITIONS.into(), positions);
    }
    Ok(parameters)
}

/// The settings in the newer spelling. An override in either spelling wins over both of the file's.
fn merge_spellings(stored: &Object, overrides: &Object, default_theta: f64) -> Result<Object> {
    let mut parameters = Object::from_iter([(THETA.into(), default_theta.into())]);
    for source in [stored, overrides] {
        let mut theta = source.get(THETA).filter(|theta| !theta.is_null()).unwrap_or(&parameters[THETA]).clone();
        if source.contains_key(PARAMETERS) || source.contains_key(SCALING) {
            parameters.clear();
        }
        for spelling in [PARAMETERS, SCALING] {
            if let Some(given) = Fields(source).get::<Object>(spelling)?.filter(|given| !given.is_empty()) {
                theta = given.get(THETA).cloned().unwrap_or(theta);
                parameters = given;
            }
        }
        parameters.insert(THETA.into(), theta);
    }
    Ok(parameters)
}

/// The rope settings that `overrides` names, in either spelling.
fn overridden_keys(overrides: &Object) -> Vec<&str> {
    let settings = [PARAMETERS, SCALING].into_iter().filter_map(|key| overrides.get(key)?.as_object());
    settings.flat_map(Object::keys).map(String::as_str).collect()
}

/// Leaves the type under `rope_type`, by the name that transformers gives it today.
fn normalise_rope_type(parameters: &mut Object) {
    let older_spelling = parameters.remove("type").unwrap_or_else(|| "default".into());
    let has_long_factors = parameters.contains_key("long_factor");
    let rope_type = parameters.entry("rope_type").or_insert(older_spelling);
    // The first releases of Phi-3 gave longrope these two names.
    if has_long_factors && (*rope_type == "su" || *rope_type == "yarn") {
        *rope_type = "longrope".into();
    }
    // Qwen2.5-VL names a type of its own, whose frequencies are the default ones.
    if *rope_type == "mrope" {
        *rope_type = "default".into();
    }
}

/// What `source` says of the layers with full attention, spelled as for a model with one type of layer.
fn of_full_layers(source: &Object) -> Result<Object> {
    let mut own = Object::from_iter([THETA, SCALING].into_iter().filter_map(|key| entry(source, key, key)));
    match Fields(source).get::<Object>(PARAMETERS)? {
        Some(parameters) if parameters.contains_key(FULL) || parameters.contains_key(SLIDING) => {
            own.extend(entry(&parameters, FULL, PARAMETERS));
        }
        _ => own.extend(entry(source, PARAMETERS, PARAMETERS)),
    }
    Ok(own)
}

/// What `source` says of the layers with a sliding window, spelled in the same way.
fn of_sliding_layers(source: &Object, theta_key: Option<&str>) -> Result<Object> {
    let parameters = Fields(source).get::<Object>(PARAMETERS)?.unwrap_or_default();
    let theta = theta_key.and_then(|key| entry(source, key, THETA));
    Ok(theta.into_iter().chain(entry(&parameters, SLIDING, PARAMETERS)).collect())
}

/// The value of `key` in `source`, under `new_key`.
fn entry(source: &Object, key: &str, new_key: &str) -> Option<(String, Value)> {
    Some((new_key.into(), source.get(key)?.clone()))
}

/// Whether the frequencies depend on the context length that the model had before it was scaled.
fn uses_original_positions(parameters: &Object) -> bool {
    ["llama3", "longrope", "yarn"].iter().any(|name| parameters["rope_type"] == *name)
}

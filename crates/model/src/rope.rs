//! Rotary position settings. Older configs spell them `rope_theta` and `rope_scaling`, newer ones `rope_parameters`.

use std::f64::consts::TAU;

use anyhow::Result;
use serde_json::{Map, Value};
use tidepool_config::{input_error, setting_error, unknown_name};

use crate::architecture::Fields;

type Object = Map<String, Value>;

const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";

const KEYS: [&str; 14] = [
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "high_freq_factor",
    "low_freq_factor",
    "mscale",
    "mscale_all_dim",
    ORIGINAL_POSITIONS,
    "partial_rotary_factor",
    "rope_theta",
    "rope_type",
    "truncate",
    "type",
];

/// How positions become angles.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Radians per position, for each pair of a head's dimensions.
    pub inverse_frequencies: Vec<f32>,
    /// A factor on every rotated query and key.
    pub attention_factor: f64,
    pub(crate) max_positions: usize,
}

impl Rope {
    /// The settings in the newer spelling. An override in either spelling wins over both of the file's.
    pub(crate) fn gather(config: &Object, overrides: &Object) -> Result<Object> {
        let mut parameters = Object::from_iter([("rope_theta".into(), 10_000.0.into())]);
        for source in [config, overrides] {
            let mut theta =
                source.get("rope_theta").filter(|theta| !theta.is_null()).unwrap_or(&parameters["rope_theta"]).clone();
            if source.contains_key("rope_parameters") || source.contains_key("rope_scaling") {
                parameters.clear();
            }
            for spelling in ["rope_parameters", "rope_scaling"] {
                if let Some(given) = Fields(source).get::<Object>(spelling)?.filter(|given| !given.is_empty()) {
                    theta = given.get("rope_theta").cloned().unwrap_or(theta);
                    parameters = given;
                }
            }
            parameters.insert("rope_theta".into(), theta);
        }
        let overridden =
            ["rope_parameters", "rope_scaling"].into_iter().filter_map(|key| overrides.get(key)?.as_object());
        if let Some(key) = overridden.clone().flat_map(Object::keys).find(|key| !KEYS.contains(&key.as_str())) {
            return Err(setting_error!("policy.config_overrides", "{}", unknown_name("rope setting", key, &KEYS)));
        }
        let rope_type = parameters.remove("type").unwrap_or_else(|| "default".into());
        parameters.entry("rope_type").or_insert(rope_type);
        if let Some(share) = config.get("partial_rotary_factor") {
            parameters.entry("partial_rotary_factor").or_insert(share.clone());
        }
        // transformers prefers a top-level value to the one among the file's rope settings.
        let is_overridden = overridden.flat_map(Object::keys).any(|key| key == ORIGINAL_POSITIONS);
        if let Some(positions) = Fields(config).get::<Value>(ORIGINAL_POSITIONS)?
            && uses_original_positions(&parameters)
            && !is_overridden
        {
            parameters.insert(ORIGINAL_POSITIONS.into(), positions);
        }
        Ok(parameters)
    }

    /// Writes both spellings, because a reader of only one would silently fall back to the default base.
    pub(crate) fn write(parameters: &Object, config: &mut Object) {
        let mut scaling = parameters.clone();
        config.insert("rope_theta".into(), scaling.remove("rope_theta").into());
        config.insert("rope_scaling".into(), (scaling["rope_type"] != "default").then_some(scaling).into());
        config.insert("rope_parameters".into(), parameters.clone().into());
        // A stale top-level value would win in transformers.
        if let Some(positions) = parameters.get(ORIGINAL_POSITIONS).filter(|_| uses_original_positions(parameters)) {
            config.entry(ORIGINAL_POSITIONS).and_modify(|top_level| *top_level = positions.clone());
        }
    }

    pub(crate) fn new(parameters: &Object, head_dim: usize, trained_positions: f64) -> Result<Self> {
        let settings = Settings(Fields(parameters));
        if settings.optional("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err(input_error!("config.json: a `partial_rotary_factor` other than 1 is not supported"));
        }
        if parameters.values().any(Value::is_object) {
            return Err(input_error!("config.json: rope settings for each type of layer are not supported"));
        }
        let theta = settings.required("rope_theta")?;
        // In f32, as transformers computes them: a last-digit difference grows with the position.
        let unscaled = (0..head_dim / 2).map(|pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / head_dim as f32));
        let mut rope = Self {
            inverse_frequencies: unscaled.collect(),
            attention_factor: 1.0,
            max_positions: trained_positions as usize,
        };
        let original_positions = settings.optional(ORIGINAL_POSITIONS)?.unwrap_or(trained_positions);
        match settings.0.get::<String>("rope_type")?.as_deref().unwrap_or("default") {
            "default" if parameters.contains_key("factor") => {
                return Err(input_error!(
                    "the rope settings have a `factor` but no `rope_type`; add linear, llama3 or yarn"
                ));
            }
            "default" => {}
            "linear" => rope.stretch(settings.required("factor")?, original_positions, |_, _| 1.0),
            "llama3" => rope.scale_as_llama3(&settings, original_positions)?,
            "yarn" => {
                let factor = settings.optional("factor")?.unwrap_or(trained_positions / original_positions);
                rope.scale_as_yarn(&settings, factor, original_positions)?;
            }
            other => {
                return Err(input_error!(
                    "the rope type {other:?} is not supported; use default, linear, llama3 or yarn"
                ));
            }
        }
        Ok(rope)
    }

    /// Slows each frequency by `factor`, to the extent that `share(pair, frequency)` gives, from 0 to 1.
    fn stretch(&mut self, factor: f64, original_positions: f64, share: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.inverse_frequencies.iter_mut().enumerate() {
            let unscaled = f64::from(*frequency);
            let share = share(pair as f64, unscaled).clamp(0.0, 1.0);
            *frequency = (unscaled * (1.0 - share + share / factor)) as f32;
        }
        self.max_positions = self.max_positions.max((original_positions * factor).min(1e9) as usize);
    }

    fn scale_as_llama3(&mut self, settings: &Settings<'_>, original_positions: f64) -> Result<()> {
        let (low, high) = (settings.required("low_freq_factor")?, settings.required("high_freq_factor")?);
        let turns = |frequency: f64| original_positions * frequency / TAU;
        // Here the factor says nothing about the context length.
        let max_positions = self.max_positions;
        self.stretch(settings.required("factor")?, original_positions, |_, frequency| {
            (high - turns(frequency)) / (high - low)
        });
        self.max_positions = max_positions;
        Ok(())
    }

    fn scale_as_yarn(&mut self, settings: &Settings<'_>, factor: f64, original_positions: f64) -> Result<()> {
        let (pairs, theta) = (self.inverse_frequencies.len() as f64, settings.required("rope_theta")?);
        let pair_that_turns = |turns: f64| pairs * (original_positions / (turns * TAU)).ln() / theta.ln();
        let mut first = pair_that_turns(settings.optional("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_that_turns(settings.optional("beta_slow")?.unwrap_or(1.0));
        // It is on unless it is given, and transformers takes a null for false.
        if settings.0.get("truncate")?.unwrap_or(!settings.0.0.contains_key("truncate")) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        self.stretch(factor, original_positions, |pair, _| (pair - first) / width);

        let gain = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).ln();
        let scales = settings.optional("mscale")?.zip(settings.optional("mscale_all_dim")?);
        let suggested = scales.map_or(gain(1.0), |(scale, all_dimensions)| gain(scale) / gain(all_dimensions));
        self.attention_factor = settings.optional("attention_factor")?.unwrap_or(suggested);
        Ok(())
    }
}

/// Whether the frequencies depend on the context length that the model had before it was scaled.
fn uses_original_positions(parameters: &Object) -> bool {
    parameters["rope_type"] == "llama3" || parameters["rope_type"] == "yarn"
}

struct Settings<'a>(Fields<'a>);

impl Settings<'_> {
    /// A positive number. Zero counts as absent, as it does in transformers.
    fn optional(&self, key: &str) -> Result<Option<f64>> {
        match self.0.get::<f64>(key)? {
            Some(value) if value < 0.0 => Err(input_error!("the rope setting `{key}` must be positive, not {value}")),
            value => Ok(value.filter(|&value| value > 0.0)),
        }
    }

    fn required(&self, key: &str) -> Result<f64> {
        self.optional(key)?.ok_or_else(|| input_error!("the rope settings need a positive `{key}`"))
    }
}

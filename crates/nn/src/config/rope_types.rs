//! From rope settings to frequencies, for each type of scaling.

use std::f64::consts::TAU;

use anyhow::Result;
use serde_json::Value;
use tidepool_config::input_error;

use super::fields::{Fields, Object};
use crate::rope::Rope;

pub(super) const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";

impl Rope {
    /// The rope that `parameters` describe, which are in the newer spelling.
    pub(super) fn from_settings(parameters: &Object, head_dim: usize, trained_positions: f64) -> Result<Self> {
        let settings = Settings(Fields(parameters));
        if parameters.values().any(Value::is_object) {
            return Err(input_error!("config.json: this type of model has no rope settings for each type of layer"));
        }
        let rotary_dim = (head_dim as f64 * settings.optional("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
        if !(2..=head_dim).contains(&rotary_dim) || !rotary_dim.is_multiple_of(2) {
            return Err(input_error!(
                "config.json: `partial_rotary_factor` must leave an even part of a head to rotate"
            ));
        }
        let theta = settings.required("rope_theta")?;
        // In f32, as transformers computes them: a last-digit difference grows with the position.
        let wavelength = |pair: usize| (theta as f32).powf((2 * pair) as f32 / rotary_dim as f32);
        let mut rope = Self {
            inverse_frequencies: (0..rotary_dim / 2).map(|pair| 1.0 / wavelength(pair)).collect(),
            attention_factor: 1.0,
            latent_score_factor: 1.0,
            max_positions: trained_positions as usize,
            ends_at_original_context: false,
        };
        let original_positions = settings.optional(ORIGINAL_POSITIONS)?.unwrap_or(trained_positions);
        let given_factor = settings.optional("factor")?;
        let factor = given_factor.unwrap_or(trained_positions / original_positions);
        match settings.0.get::<String>("rope_type")?.as_deref().unwrap_or("default") {
            "default" if parameters.contains_key("factor") => {
                return Err(input_error!(
                    "the rope settings have a `factor` but no `rope_type`; add linear, llama3 or yarn"
                ));
            }
            "default" => {}
            "linear" => rope.stretch(settings.required("factor")?, original_positions, |_, _| 1.0),
            "llama3" => rope.scale_as_llama3(&settings, original_positions)?,
            "yarn" => rope.scale_as_yarn(&settings, factor, original_positions)?,
            "longrope" => rope.scale_as_longrope(&settings, factor, original_positions)?,
            other => {
                return Err(input_error!(
                    "the rope type {other:?} is not supported; use default, linear, llama3, longrope or yarn"
                ));
            }
        }
        if let Some((factor, scale)) = given_factor.zip(settings.optional("mscale_all_dim")?) {
            rope.latent_score_factor = yarn_gain(factor, scale).powi(2);
        }
        Ok(rope)
    }

    /// transformers rotates all of a sequence by other factors once it outgrows the original context. Sampler and
    /// trainer could not agree on that, so sequences end there, unless the two lists of factors are the same.
    fn scale_as_longrope(&mut self, settings: &Settings<'_>, factor: f64, original_positions: f64) -> Result<()> {
        let pairs = self.inverse_frequencies.len();
        let read = |key: &str| {
            let is_valid = |factors: &Vec<f32>| factors.len() == pairs && factors.iter().all(|&factor| factor > 0.0);
            let factors = settings.0.get::<Vec<f32>>(key)?.filter(is_valid);
            factors
                .ok_or_else(|| input_error!("the rope type \"longrope\" needs a `{key}` of {pairs} positive numbers"))
        };
        let short_factors = read("short_factor")?;
        if short_factors != read("long_factor")? {
            self.max_positions = self.max_positions.min(original_positions as usize);
            self.ends_at_original_context = true;
        }
        for (frequency, slowing) in self.inverse_frequencies.iter_mut().zip(short_factors) {
            *frequency /= slowing;
        }
        let suggested = (1.0 + factor.max(1.0).ln() / original_positions.ln()).sqrt();
        self.attention_factor = settings.optional("attention_factor")?.unwrap_or(suggested);
        Ok(())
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
        let low = settings.required("low_freq_factor")?;
        let high = settings.required("high_freq_factor")?;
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
        let pairs = self.inverse_frequencies.len() as f64;
        let theta = settings.required("rope_theta")?;
        let pair_that_turns = |turns: f64| pairs * (original_positions / (turns * TAU)).ln() / theta.ln();
        let mut first = pair_that_turns(settings.optional("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_that_turns(settings.optional("beta_slow")?.unwrap_or(1.0));
        // `truncate` is on unless it is given, and transformers takes a null for false.
        if settings.0.get("truncate")?.unwrap_or(!settings.0.0.contains_key("truncate")) {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(2.0 * pairs - 1.0);
        let width = if first == last { 0.001 } else { last - first };
        self.stretch(factor, original_positions, |pair, _| (pair - first) / width);

        let gain = |scale: f64| yarn_gain(factor, scale);
        let scales = settings.optional("mscale")?.zip(settings.optional("mscale_all_dim")?);
        let suggested = scales.map_or(gain(1.0), |(scale, all_dimensions)| gain(scale) / gain(all_dimensions));
        self.attention_factor = settings.optional("attention_factor")?.unwrap_or(suggested);
        Ok(())
    }
}

/// YaRN's factor on queries and keys, for a context that is `factor` times as long.
fn yarn_gain(factor: f64, scale: f64) -> f64 {
    1.0 + 0.1 * scale * factor.max(1.0).ln()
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

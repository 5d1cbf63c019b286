//! Changes to a completion's reward before it is compared with others.

use tidepool_config::{NoArgs, Registry, setting_error};

use crate::Sample;
use crate::arguments::{arguments, finite, fraction, not_negative, require};

/// Gives a sample's new reward.
pub type Shaping = Box<dyn Fn(&Sample) -> f64 + Send + Sync>;

arguments! {
    struct Linear {
        source_min: f64 = 0.0,
        source_max: f64 = 1.0,
        target_min: f64 = 0.0,
        target_max: f64 = 1.0,
    }
}

pub(crate) fn scalings() -> Registry<Option<Shaping>> {
    let mut registry = Registry::<Option<Shaping>>::new("reward scaling");
    registry.register("none", |NoArgs| Ok(None));
    registry.register("linear", |Linear { source_min, source_max, target_min, target_max }| {
        finite("source_min", source_min)?;
        finite("target_min", target_min)?;
        finite("target_max", target_max)?;
        require("source_max", source_max, source_max > source_min, "above `source_min`")?;
        let slope = (target_max - target_min) / (source_max - source_min);
        Ok(Some(Box::new(move |sample| {
            target_min + (sample.reward.clamp(source_min, source_max) - source_min) * slope
        })))
    });
    registry
}

arguments! {
    struct Overlong {
        max_response_length: Option<usize> = None,
        overlong_buffer_length: Option<usize> = None,
        overlong_buffer_penalty: f64 = 1.0,
    }
}

arguments! {
    struct StopProperly {
        stop_properly_penalty_coef: f64 = 0.0,
    }
}

/// DAPO's buffer is 4,096 of 20,480 tokens.
const RESPONSE_PER_BUFFER: usize = 5;

pub(crate) fn shapings(max_new_tokens: usize) -> Registry<Option<Shaping>> {
    let mut registry = Registry::<Option<Shaping>>::new("reward shaping");
    registry.register("none", |NoArgs| Ok(None));
    registry.register("overlong", move |args: Overlong| {
        let longest = args.max_response_length.unwrap_or(max_new_tokens);
        let buffer = args.overlong_buffer_length.unwrap_or(longest.div_ceil(RESPONSE_PER_BUFFER));
        not_negative("overlong_buffer_penalty", args.overlong_buffer_penalty)?;
        if !(1..=longest).contains(&buffer) {
            return Err(setting_error!(
                "overlong_buffer_length",
                "must be from 1 to the longest response ({longest}), not {buffer}"
            ));
        }
        Ok(Some(Box::new(move |sample| {
            sample.reward
                - args.overlong_buffer_penalty * sample.response.len().saturating_sub(longest - buffer) as f64
                    / buffer as f64
        })))
    });
    registry.register("stop_properly", |StopProperly { stop_properly_penalty_coef: factor }| {
        fraction("stop_properly_penalty_coef", factor)?;
        Ok(Some(Box::new(move |sample| sample.reward * if sample.is_truncated { factor } else { 1.0 })))
    });
    registry
}

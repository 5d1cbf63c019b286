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

/// What `rollout.max_new_tokens` limits.
#[derive(Clone, Copy)]
pub(crate) enum LengthLimit {
    /// The whole response.
    Response(usize),
    /// Each of an agent's calls.
    Call(usize),
}

impl LengthLimit {
    fn tokens(self) -> usize {
        let (Self::Response(tokens) | Self::Call(tokens)) = self;
        tokens
    }

    /// The length that is held against the limit.
    fn length_of(self, sample: &Sample) -> usize {
        match self {
            Self::Response(_) => sample.response.len(),
            // A call that goes straight on from another makes one turn with it.
            Self::Call(tokens) => sample.longest_turn().min(tokens),
        }
    }
}

pub(crate) fn shapings(limit: LengthLimit) -> Registry<Option<Shaping>> {
    let mut registry = Registry::<Option<Shaping>>::new("reward shaping");
    registry.register("none", |NoArgs| Ok(None));
    registry.register("overlong", move |args: Overlong| {
        let longest = args.max_response_length.unwrap_or(limit.tokens());
        let buffer = args.overlong_buffer_length.unwrap_or(longest.div_ceil(RESPONSE_PER_BUFFER));
        not_negative("overlong_buffer_penalty", args.overlong_buffer_penalty)?;
        if !(1..=longest).contains(&buffer) {
            return Err(setting_error!(
                "overlong_buffer_length",
                "must be from 1 to the longest response ({longest}), not {buffer}"
            ));
        }
        Ok(Some(Box::new(move |sample| {
            let excess = limit.length_of(sample).saturating_sub(longest - buffer);
            sample.reward - args.overlong_buffer_penalty * excess as f64 / buffer as f64
        })))
    });
    registry.register("stop_properly", |StopProperly { stop_properly_penalty_coef: factor }| {
        fraction("stop_properly_penalty_coef", factor)?;
        Ok(Some(Box::new(move |sample| sample.reward * if sample.is_truncated { factor } else { 1.0 })))
    });
    registry
}

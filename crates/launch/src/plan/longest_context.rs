//! The longest sequence that a run could generate and train on, with its other settings as they are.

use anyhow::Result;
use serde::Serialize;
use tidepool_config::input_error;

use super::outcome::Plan;
use crate::inputs::Inputs;

/// The search ends once it knows the length to one part in this many.
const RESOLUTION: usize = 64;

/// The longest prompt with the longest completion that fits.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(super) struct LongestContext {
    /// 0 if not even one new token fits.
    pub tokens: usize,
    pub max_new_tokens: usize,
    /// Whether the model takes no more. Otherwise memory is the limit.
    pub is_model_limit: bool,
    /// What is offloaded at that length.
    pub peak_host_bytes: u64,
    pub peak_disk_bytes: u64,
}

/// Searches by planning. A length does not count if it streams weights where one new token does not.
pub(super) fn longest_context(inputs: &Inputs) -> Result<LongestContext> {
    if !inputs.training.generates() {
        return Err(input_error!(
            "`--longest-context` varies `rollout.max_new_tokens`, and this run generates nothing"
        ));
    }
    let mut inputs = inputs.clone();
    inputs.run.rollout.kv_cache_tokens = None;
    inputs.held_out = None;
    let plan_for = |new_tokens| Plan::of(&inputs.clone().with_new_tokens(new_tokens));

    let shortest = plan_for(1)?;
    if !shortest.fits() {
        return Ok(LongestContext::default());
    }
    let may_stream = shortest.streamed_bytes() > 0;
    let is_usable = |plan: &Plan| plan.fits() && (may_stream || plan.streamed_bytes() == 0);
    let prompt_tokens = shortest.longest_sequence - 1;
    let most_tokens = inputs.models.max_positions() - prompt_tokens;

    let mut best = shortest;
    let mut fitting = 1;
    let mut too_many = most_tokens + 1;
    let mut candidate = most_tokens;
    while too_many - fitting > (fitting / RESOLUTION).max(1) {
        let plan = plan_for(candidate)?;
        if is_usable(&plan) {
            best = plan;
            fitting = candidate;
        } else {
            too_many = candidate;
        }
        candidate = fitting.midpoint(too_many);
    }
    Ok(LongestContext {
        tokens: prompt_tokens + fitting,
        max_new_tokens: fitting,
        is_model_limit: fitting == most_tokens,
        peak_host_bytes: best.simulation.peak_host_bytes,
        peak_disk_bytes: best.simulation.peak_disk_bytes,
    })
}

//! What completions of uneven lengths cost a step, with whole rounds and with partial ones.

use anyhow::Result;
use serde_json::{Value, json};
use tidepool_config::{PartialRollouts, input_error};
use tidepool_rollout::UnevenRounds;
use tidepool_world::Cadence;

use super::miniature::usual_prompts;
use super::outcome::Plan;
use super::simulation::simulate_usual;
use super::time::LEAST_SAVING;
use super::time_report::duration;
use crate::inputs::Inputs;

/// Unless it is given, the median is `rollout.max_new_tokens` over this. About 2% of completions are then cut off.
const LIMIT_OVER_MEDIAN: usize = 8;

/// A step whose completions have log-normal lengths.
#[derive(Debug, Clone, Copy)]
pub(super) struct UnevenStep {
    median_tokens: usize,
    is_median_given: bool,
    /// Whether the run has `rollout.partial`.
    is_partial: bool,
    whole: RoundCost,
    partial: RoundCost,
}

#[derive(Debug, Clone, Copy)]
struct RoundCost {
    step_seconds: f64,
    idle_slot_fraction: f64,
}

/// None if the time of a step is not known, or if the run could not have partial rounds.
pub(super) fn uneven_step(inputs: &Inputs, plan: &Plan, given_median: Option<usize>) -> Result<Option<UnevenStep>> {
    let max_new_tokens = inputs.run.rollout.max_new_tokens;
    if let Some(median) = given_median.filter(|median| !(1..=max_new_tokens).contains(median)) {
        return Err(input_error!(
            "`--median-length` must be from 1 to `rollout.max_new_tokens` ({max_new_tokens}), not {median}"
        ));
    }
    let mut with_partial = inputs.run.clone();
    let max_staleness = with_partial.rollout.partial.get_or_insert_with(PartialRollouts::default).max_staleness;
    let may_be_partial = with_partial.validate().is_ok() && inputs.objective.suits_partial_rollouts(&with_partial);
    let Some(speed) = plan.hardware.speed.filter(|_| plan.fits() && may_be_partial) else {
        if given_median.is_some() {
            tracing::warn!("`--median-length` is only for a run that has times, and that could use `rollout.partial`");
        }
        return Ok(None);
    };

    let num_generators = inputs.hardware.mesh.grid.generator_count();
    let prompts = usual_prompts(&inputs.training);
    let whole = UnevenRounds {
        groups: inputs.run.rollout.prompts_per_step.div_ceil(num_generators),
        extra_groups: 0,
        max_staleness: max_staleness - inputs.run.sync.lag(),
        group_size: inputs.objective.group_size,
        prompt_tokens: prompts.iter().map(|prompt| prompt.ids.len()).sum::<usize>() / prompts.len(),
        median_tokens: given_median.unwrap_or(max_new_tokens.div_ceil(LIMIT_OVER_MEDIAN)),
        max_new_tokens,
        limits: plan.shapes.engine,
    };
    let partial = UnevenRounds { extra_groups: with_partial.rollout.extra_groups().div_ceil(num_generators), ..whole };

    let at_mean_length = inputs.clone().with_new_tokens(whole.mean_tokens().round() as usize);
    let phases = simulate_usual(&at_mean_length, &plan.shapes, plan.hardware.budget)?.phases;
    let each_step = phases.values().filter(|phase| phase.cadence == Cadence::EveryStep);
    let training_seconds: f64 = each_step.map(|phase| phase.seconds).sum();

    let network = inputs.generating_network();
    let full_length_passes = plan.simulation.decoding.map_or(1.0, |decoding| decoding.passes);
    let streamed_bytes_per_pass = plan.streamed_bytes() as f64 / full_length_passes;
    let cost = |rounds: UnevenRounds| {
        let work = rounds.estimate();
        let round_seconds = work.flops(&network) as f64 / speed.product_rate
            + work.read_bytes(&network) as f64 / speed.bandwidth
            + work.passes * streamed_bytes_per_pass / speed.host_bandwidth;
        RoundCost {
            step_seconds: plan.seconds_together(round_seconds, training_seconds),
            idle_slot_fraction: (1.0 - work.concurrency / rounds.slots() as f64).max(0.0),
        }
    };
    Ok(Some(UnevenStep {
        median_tokens: whole.median_tokens,
        is_median_given: given_median.is_some(),
        is_partial: inputs.run.rollout.partial.is_some(),
        whole: cost(whole),
        partial: cost(partial),
    }))
}

impl UnevenStep {
    /// Its labelled lines for the report. There are none if nobody asked, and partial rounds would change little.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let Self { median_tokens, whole, partial, .. } = self;
        let would_help = partial.step_seconds <= (1.0 - LEAST_SAVING) * whole.step_seconds;
        if !(would_help || self.is_median_given || self.is_partial) {
            return Vec::new();
        }
        let source = if self.is_median_given { "" } else { " (a guess; see --median-length)" };
        let setting = if self.is_partial { "as configured" } else { "with --set 'rollout.partial=()'" };
        let speedup = whole.step_seconds / partial.step_seconds;
        vec![
            (
                "uneven lengths",
                format!("log-normal, with a median of {median_tokens} tokens{source}, in rounds that are:"),
            ),
            ("  whole", whole.describe()),
            ("  partial", format!("{}; {speedup:.2}x as fast, {setting}", partial.describe())),
        ]
    }

    pub fn to_json(self) -> Value {
        let of = |cost: RoundCost| json!({"step_s": cost.step_seconds, "idle_slot_fraction": cost.idle_slot_fraction});
        json!({"median_tokens": self.median_tokens, "whole": of(self.whole), "partial": of(self.partial)})
    }
}

impl RoundCost {
    fn describe(&self) -> String {
        format!("{} a step, {:.0}% of decode slots idle", duration(self.step_seconds), 100.0 * self.idle_slot_fraction)
    }
}

//! The changes that would let a run fit, or keep it from spending its time on transfers.
//!
//! Each changes what is trained or how it is rounded. So a plan only lists them, with what each would take.

use anyhow::Result;
use serde::Serialize;
use tidepool_config::{Lora, OptimizerKind, Quantization, Run};

use super::outcome::Plan;
use super::time::LEAST_SAVING;
use crate::inputs::Inputs;
use crate::library::Library;

/// Alternatives are listed for a run that waits for transfers during more than this share of a step.
const MOST_WAITING_SHARE: f64 = 0.5;

/// Some changes together, and the plan's figures under them.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Alternative {
    /// The changes, as `--set` takes them.
    pub settings: Vec<String>,
    pub peak_bytes: u64,
    /// What is offloaded, fetched and streamed in a step.
    pub moved_bytes_per_step: u64,
    /// `None` if the speed of the device is not known.
    pub step_s: Option<f64>,
}

#[derive(Debug, Clone, Copy)]
enum Change {
    Lora,
    Quantise(Quantization),
    EightBitState,
    NewTokens(usize),
}

/// The alternatives to `plan` that fit and are better, if it does not fit or mostly waits.
pub(super) fn alternatives(inputs: &Inputs, plan: &Plan, library: &Library) -> Vec<Alternative> {
    if plan.fits() && !plan.mostly_waits() {
        return Vec::new();
    }
    let plan_with = |changes: Vec<Change>| {
        let changed = Change::plan(&changes, inputs, library).ok().filter(|changed| changed.is_better_than(plan))?;
        Some(Alternative {
            settings: changes.into_iter().map(Change::setting).collect(),
            peak_bytes: changed.peak_bytes(),
            moved_bytes_per_step: changed.traffic_bytes(),
            step_s: changed.step_seconds(),
        })
    };
    candidates(inputs).into_iter().filter_map(plan_with).collect()
}

/// Each change that `inputs` does not have yet, with any that it needs, and then the most that can be done at once.
fn candidates(inputs: &Inputs) -> Vec<Vec<Change>> {
    let Run { policy, rollout, .. } = &inputs.run;
    let lora = policy.lora.is_none().then_some(Change::Lora);
    let quantised = |format| policy.quantization.is_none().then_some(Change::Quantise(format));
    let with_lora =
        |change: Option<Change>| change.map_or(Vec::new(), |change| lora.into_iter().chain([change]).collect());
    let eight_bits = (policy.optimizer.kind == OptimizerKind::ADAMW).then_some(Change::EightBitState);
    let can_shorten = inputs.training.generates() && rollout.max_new_tokens > 1;
    let fewer_tokens = can_shorten.then_some(Change::NewTokens(rollout.max_new_tokens / 2));

    let mut all = vec![
        Vec::from_iter(eight_bits),
        Vec::from_iter(fewer_tokens),
        Vec::from_iter(lora),
        with_lora(quantised(Quantization::Int8)),
        with_lora(quantised(Quantization::Nf4)),
    ];
    all.retain(|changes| !changes.is_empty());
    if all.len() > 1 {
        all.push([lora, quantised(Quantization::Nf4), eight_bits, fewer_tokens].into_iter().flatten().collect());
    }
    all
}

impl Plan {
    /// Without times, that is taken to be so if weights are streamed or anything goes to disk.
    fn mostly_waits(&self) -> bool {
        match self.step_seconds() {
            Some(seconds) => self.waiting_seconds.is_some_and(|waiting| waiting > MOST_WAITING_SHARE * seconds),
            None => self.streamed_bytes() > 0 || self.step_phases().any(|(_, phase)| phase.moved_disk_bytes > 0),
        }
    }

    fn is_better_than(&self, other: &Self) -> bool {
        let cost = |plan: &Self| plan.step_seconds().unwrap_or(plan.traffic_bytes() as f64);
        self.fits() && (!other.fits() || cost(self) <= (1.0 - LEAST_SAVING) * cost(other))
    }
}

impl Change {
    fn setting(self) -> String {
        match self {
            Self::Lora => "policy.lora.rank=8".into(),
            Self::Quantise(format) => format!("policy.quantization={format:?}"),
            Self::EightBitState => format!("policy.optimizer.kind={}", OptimizerKind::ADAMW_8BIT),
            Self::NewTokens(tokens) => format!("rollout.max_new_tokens={tokens}"),
        }
    }

    /// The plan that `inputs` would have with all of `changes`.
    fn plan(changes: &[Self], inputs: &Inputs, library: &Library) -> Result<Plan> {
        let mut inputs = inputs.clone();
        for &change in changes {
            match change {
                Self::Lora => inputs.run.policy.lora.insert(Lora::default()).rank = Some(8),
                Self::Quantise(format) => inputs.run.policy.quantization = Some(format),
                Self::EightBitState => inputs.run.policy.optimizer.kind = OptimizerKind::ADAMW_8BIT,
                Self::NewTokens(tokens) => inputs = inputs.with_new_tokens(tokens),
            }
        }
        Plan::timed(&inputs.with_models_of(inputs.run.clone(), library)?)
    }
}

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
use crate::models::RunModel;

/// Alternatives are listed for a run that waits for transfers during more than this share of a step.
const MOST_WAITING_SHARE: f64 = 0.5;
const SUGGESTED_LORA_RANK: usize = 8;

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

#[derive(Debug, Clone, Copy, PartialEq)]
enum Change {
    Lora,
    /// Under LoRA the reference has the policy's weights, and so no format of its own.
    SharedReference,
    Quantise(Quantization),
    QuantiseTeacher,
    QuantiseRewardModel,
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
    let models = &inputs.models;
    let is_plain = |model: &RunModel| model.network.weight_format.is_none();
    let only_if = |applies: bool, change: Change| Vec::from_iter(applies.then_some(change));

    let lora = [
        only_if(policy.lora.is_none(), Change::Lora),
        only_if(policy.reference_quantization.is_some(), Change::SharedReference),
    ]
    .concat();
    let quantised = |format| [lora.clone(), only_if(is_plain(&models.policy), Change::Quantise(format))].concat();
    let scorers = [
        only_if(models.teacher.as_ref().is_some_and(is_plain), Change::QuantiseTeacher),
        only_if(models.reward_model.as_ref().is_some_and(is_plain), Change::QuantiseRewardModel),
    ]
    .concat();
    let eight_bits = only_if(policy.optimizer.kind == OptimizerKind::ADAMW, Change::EightBitState);
    let can_shorten = inputs.training.generates() && rollout.max_new_tokens > 1;
    let fewer_tokens = only_if(can_shorten, Change::NewTokens(rollout.max_new_tokens / 2));

    let nf4 = quantised(Quantization::Nf4);
    let int8 = quantised(Quantization::Int8);
    let together = [nf4.as_slice(), &scorers, &eight_bits, &fewer_tokens].concat();
    let mut distinct = Vec::new();
    for changes in [eight_bits, fewer_tokens, scorers, lora, int8, nf4, together] {
        if !changes.is_empty() && !distinct.contains(&changes) {
            distinct.push(changes);
        }
    }
    distinct
}

impl Plan {
    /// Whether most of a step goes to transfers. On a device of unknown speed, streaming or spilling counts as that.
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
            Self::Lora => format!("policy.lora.rank={SUGGESTED_LORA_RANK}"),
            Self::Quantise(format) => format!("policy.quantization={format:?}"),
            Self::SharedReference => "policy.reference_quantization=None".into(),
            Self::QuantiseTeacher => "teacher.quantization=Int8".into(),
            Self::QuantiseRewardModel => "reward_model.quantization=Int8".into(),
            Self::EightBitState => format!("policy.optimizer.kind={}", OptimizerKind::ADAMW_8BIT),
            Self::NewTokens(tokens) => format!("rollout.max_new_tokens={tokens}"),
        }
    }

    /// The plan that `inputs` would have with all of `changes`.
    fn plan(changes: &[Self], inputs: &Inputs, library: &Library) -> Result<Plan> {
        let mut inputs = inputs.clone();
        for &change in changes {
            match change {
                Self::Lora => inputs.run.policy.lora.insert(Lora::default()).rank = Some(SUGGESTED_LORA_RANK),
                Self::Quantise(format) => inputs.run.policy.quantization = Some(format),
                Self::SharedReference => inputs.run.policy.reference_quantization = None,
                Self::QuantiseTeacher => {
                    inputs.run.teacher.iter_mut().for_each(|teacher| teacher.quantization = Some(Quantization::Int8));
                }
                Self::QuantiseRewardModel => {
                    inputs.run.reward_model.iter_mut().for_each(|model| model.quantization = Some(Quantization::Int8));
                }
                Self::EightBitState => inputs.run.policy.optimizer.kind = OptimizerKind::ADAMW_8BIT,
                Self::NewTokens(tokens) => inputs = inputs.with_new_tokens(tokens),
            }
        }
        Plan::timed(&inputs.with_models_of(inputs.run.clone(), library)?)
    }
}

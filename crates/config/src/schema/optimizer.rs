//! How a model is updated, and how that changes over a run.

use serde::{Deserialize, Serialize};

/// An optimizer's settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Optimizer {
    /// The update rule.
    pub kind: OptimizerKind,
    /// The peak learning rate. `None` is the algorithm's own, which set-up fills in.
    pub lr: Option<f64>,
    /// AdamW's decay rates of the first and second moments.
    pub betas: (f64, f64),
    /// Added to AdamW's denominator.
    pub eps: f64,
    /// SGD's momentum.
    pub momentum: f64,
    /// Decoupled weight decay, at the start.
    pub weight_decay: f64,
    /// The largest global gradient norm. 0 turns clipping off.
    pub clip_grad_norm: f64,
    /// How the rate and the weight decay change from step to step.
    pub schedule: Schedule,
}

impl Default for Optimizer {
    fn default() -> Self {
        Self {
            kind: OptimizerKind::AdamW,
            lr: None,
            betas: (0.9, 0.999),
            eps: 1e-8,
            momentum: 0.0,
            weight_decay: 0.0,
            clip_grad_norm: 1.0,
            schedule: Schedule::default(),
        }
    }
}

impl Optimizer {
    /// The usual rate for reinforcement learning on whole weights.
    pub const USUAL_LR: f64 = 1e-6;

    /// The peak learning rate, which is the usual one until set-up has chosen by the algorithm.
    pub fn peak_lr(&self) -> f64 {
        self.lr.unwrap_or(Self::USUAL_LR)
    }
}

/// An update rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Adam with decoupled weight decay.
    AdamW,
    /// Gradient descent, with momentum if asked.
    Sgd,
}

/// A warm-up and a decay. It advances once for each step in which its model trains.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Schedule {
    /// The length of the linear warm-up.
    pub warmup_steps: Option<u64>,
    /// The same, as a share of `decay_steps`.
    pub warmup_ratio: Option<f64>,
    /// The rate at which it starts, as a share of the peak.
    pub init_lr_ratio: f64,
    /// The shape after it.
    pub decay: Decay,
    /// The step at which the decay ends. `None` is the run's last.
    pub decay_steps: Option<u64>,
    /// The rate at which it ends, as a share of the peak.
    pub min_lr_ratio: f64,
    /// How many periods a cosine goes through. `None` is half of one.
    pub num_cycles: Option<f64>,
    /// The length of the last phase of `Wsd`.
    pub wsd_decay_steps: Option<u64>,
    /// The same, as the share of the steps after the warm-up that come before that phase.
    pub wsd_stable_ratio: Option<f64>,
    /// The shape of that phase. `None` is `Exponential`.
    pub wsd_decay: Option<Decay>,
    /// How the weight decay rises: `Constant`, `Linear` or `Cosine`.
    pub weight_decay_rise: Decay,
    /// Its last value.
    pub end_weight_decay: Option<f64>,
    /// The step at which it has that. `None` is `decay_steps`.
    pub weight_decay_steps: Option<u64>,
}

/// The shape of a change over time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decay {
    /// None.
    #[default]
    Constant,
    /// A straight line.
    Linear,
    /// A cosine.
    Cosine,
    /// As one over the square root of the step.
    InverseSquareRoot,
    /// Stable at the peak, then a last phase with a shape of its own.
    Wsd,
    /// `2^(1 - p) - 1`, for that last phase.
    Exponential,
    /// `1 - sqrt(p)`, for that last phase.
    MinusSqrt,
}

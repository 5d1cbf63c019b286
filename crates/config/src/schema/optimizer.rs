//! How a model is updated, and how that changes over a run.

use std::borrow::Cow;
use std::fmt;

use regex::Regex;
use ron::value::RawValue;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::part::{Args, Part};
use crate::setting_error::SettingError;
use crate::tree::identifier;

/// An optimizer's settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Optimizer {
    /// The update rule of the parameters that no group gives another.
    pub kind: OptimizerKind,
    /// The arguments of a `kind` that is not built in.
    pub args: Args,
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
    /// Parameters that are updated differently. Each parameter belongs to the first group that matches it.
    pub groups: Vec<ParameterGroup>,
}

impl Default for Optimizer {
    fn default() -> Self {
        let AdamWArgs { betas, eps } = AdamWArgs::default();
        Self {
            kind: OptimizerKind::ADAMW,
            args: Args::default(),
            lr: None,
            betas,
            eps,
            momentum: 0.0,
            weight_decay: 0.0,
            clip_grad_norm: 1.0,
            schedule: Schedule::default(),
            groups: Vec::new(),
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

    /// The update rule and its arguments, for a [`Registry`](crate::Registry) to build.
    pub fn part(&self) -> Part {
        let args = if self.kind.is_adamw() {
            Args::of(&AdamWArgs { betas: self.betas, eps: self.eps })
        } else if self.kind == OptimizerKind::SGD {
            Args::of(&SgdArgs { momentum: self.momentum })
        } else {
            self.args.clone()
        };
        Part { name: self.kind.name().into(), args }
    }

    /// The update rule of `group`. With this optimizer's own kind, it inherits the arguments that it does not give.
    pub fn part_of(&self, group: &ParameterGroup) -> Part {
        match &group.kind {
            Some(kind) if *kind != self.kind => Part { name: kind.name().into(), args: group.args.clone() },
            _ => Part { name: self.kind.name().into(), args: group.args.over(&self.part().args) },
        }
    }
}

/// Some of a model's trained parameters, and how their update differs from that of the rest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ParameterGroup {
    /// A member has one of these roles, such as `"matrix"` or `"norm"`. Empty allows any role.
    pub roles: Vec<String>,
    /// A regular expression that is found in a member's name. `None` allows any name.
    pub pattern: Option<String>,
    /// The group's update rule. `None` is the optimizer's.
    pub kind: Option<OptimizerKind>,
    /// The arguments of the group's update rule.
    pub args: Args,
    /// A factor on the scheduled learning rate.
    pub lr_scale: f64,
    /// A constant weight decay. `None` is the optimizer's, with its schedule.
    pub weight_decay: Option<f64>,
}

impl Default for ParameterGroup {
    fn default() -> Self {
        Self { roles: Vec::new(), pattern: None, kind: None, args: Args::default(), lr_scale: 1.0, weight_decay: None }
    }
}

impl ParameterGroup {
    /// The group's `pattern`, if it has one. An error's path starts within the group.
    pub fn compiled_pattern(&self) -> Result<Option<Regex>, SettingError> {
        self.pattern.as_deref().map(Regex::new).transpose().map_err(|error| {
            // The lines before the last only draw the pattern.
            let message = error.to_string();
            let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
            SettingError::new("pattern", format!("is not a regular expression: {cause}"))
        })
    }
}

/// The name under which an update rule is registered. A config gives it with or without quotes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OptimizerKind(Cow<'static, str>);

impl OptimizerKind {
    /// Adam with decoupled weight decay.
    pub const ADAMW: Self = Self(Cow::Borrowed("AdamW"));
    /// AdamW with one byte for each of its two moments.
    pub const ADAMW_8BIT: Self = Self(Cow::Borrowed("AdamW8bit"));
    /// Gradient descent, with momentum if asked.
    pub const SGD: Self = Self(Cow::Borrowed("Sgd"));

    const BUILT_IN: [Self; 3] = [Self::ADAMW, Self::ADAMW_8BIT, Self::SGD];

    /// Whether it is one of the rules above, which have settings of their own and take no `args`.
    pub fn is_built_in(&self) -> bool {
        Self::BUILT_IN.contains(self)
    }

    pub(crate) fn is_adamw(&self) -> bool {
        [Self::ADAMW, Self::ADAMW_8BIT].contains(self)
    }

    /// The name in the registry.
    pub fn name(&self) -> &str {
        &self.0
    }

    fn named(name: String) -> Self {
        // Like every other choice that is written without quotes, the built-in names may be in any case.
        let built_in = Self::BUILT_IN.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(&name));
        built_in.unwrap_or(Self(name.into()))
    }
}

impl fmt::Display for OptimizerKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl Serialize for OptimizerKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Any other name might be a word that RON reserves, such as `None`, so it keeps its quotes.
        if self.is_built_in() {
            RawValue::from_ron(self.name()).map_err(serde::ser::Error::custom)?.serialize(serializer)
        } else {
            serializer.serialize_str(self.name())
        }
    }
}

impl<'de> Deserialize<'de> for OptimizerKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let text = raw.get_ron().trim();
        let name = identifier(text).map(String::from).or_else(|| ron::from_str(text).ok());
        name.map(Self::named)
            .ok_or_else(|| serde::de::Error::custom("expected the name of an optimizer, such as AdamW"))
    }
}

/// The arguments of [`OptimizerKind::ADAMW`] and [`OptimizerKind::ADAMW_8BIT`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdamWArgs {
    /// The decay rates of the first and second moments.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
}

impl Default for AdamWArgs {
    fn default() -> Self {
        Self { betas: (0.9, 0.999), eps: 1e-8 }
    }
}

/// The arguments of [`OptimizerKind::SGD`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SgdArgs {
    /// The share of the last step that is added to the next. With 0, SGD keeps no state.
    pub momentum: f64,
}

/// A warm-up and a decay. It advances once for each step in which its model trains.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Schedule {
    /// The length of the linear warm-up.
    pub warmup_steps: Option<u64>,
    /// The length of the warm-up, as a share of `decay_steps`.
    pub warmup_ratio: Option<f64>,
    /// The rate at which the warm-up starts, as a share of the peak.
    pub init_lr_ratio: f64,
    /// How the rate falls after the warm-up.
    pub decay: Decay,
    /// The step at which the decay ends. `None` is the run's last.
    pub decay_steps: Option<u64>,
    /// The rate at which the decay ends, as a share of the peak.
    pub min_lr_ratio: f64,
    /// How many periods a cosine goes through. `None` is half of one.
    pub num_cycles: Option<f64>,
    /// The length of the last phase of `Wsd`.
    pub wsd_decay_steps: Option<u64>,
    /// The share of the steps after the warm-up in which `Wsd` stays at the peak.
    pub wsd_stable_ratio: Option<f64>,
    /// The shape of the last phase of `Wsd`. `None` is `Exponential`.
    pub wsd_decay: Option<Decay>,
    /// How the weight decay rises: `Constant`, `Linear` or `Cosine`.
    pub weight_decay_rise: Decay,
    /// The weight decay's last value.
    pub end_weight_decay: Option<f64>,
    /// The step at which the weight decay stops rising. `None` is `decay_steps`.
    pub weight_decay_steps: Option<u64>,
}

/// The shape of a change over time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decay {
    /// No change.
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
    /// `2^(1 - p) - 1`, for the last phase of `Wsd`.
    Exponential,
    /// `1 - sqrt(p)`, for the last phase of `Wsd`.
    MinusSqrt,
}

//! A loss is a sum of terms over per-sequence columns.
//!
//! Shapes: B sequences, T completion positions.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_config::{NoArgs, Registry, setting_error};

use crate::{AggregationMode, Aggregator, Totals};

/// What a loss sees of a micro-batch. All are f64 [B, T], but for the mask.
#[derive(Debug)]
pub struct Columns {
    /// Under the weights being trained.
    pub logprobs: Tensor,
    /// Under the weights that the step began with.
    pub old_logprobs: Tensor,
    /// Under the frozen reference, if [`Inputs::reference`].
    pub reference_logprobs: Option<Tensor>,
    /// Under the weights being trained, if [`Inputs::entropies`].
    pub entropies: Option<Tensor>,
    /// Each token's advantage.
    pub advantages: Tensor,
    /// True on completion tokens.
    pub mask: Tensor,
}

/// What a loss depends on, so that nothing else is computed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inputs {
    /// The reference model's log-probabilities.
    pub reference: bool,
    /// The policy's entropies.
    pub entropies: bool,
    /// Completions whose advantage is 0.
    pub zero_advantages: bool,
}

/// One summand of the loss.
pub(crate) trait LossTerm: Send + Sync {
    fn inputs(&self) -> Inputs;

    /// This micro-batch's share of the term. Its shares of the term's metrics go in `metrics`.
    fn evaluate(
        &self,
        columns: &Columns,
        aggregator: &Aggregator<'_>,
        metrics: &mut Vec<(&'static str, Tensor)>,
    ) -> Tensor;
}

/// None for a term that is switched off.
pub(crate) type OptionalTerm = Option<Box<dyn LossTerm>>;

/// A registry of terms that starts with `none`.
pub(crate) fn optional_terms(kind: &'static str) -> Registry<OptionalTerm> {
    let mut registry = Registry::new(kind);
    registry.register("none", |NoArgs| Ok(None));
    registry
}

/// What the policy minimises.
pub struct Loss {
    pub(crate) terms: Vec<Box<dyn LossTerm>>,
    pub(crate) mode: AggregationMode,
}

/// One micro-batch's share of the loss.
#[derive(Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// Its shares of `train/loss` and of the terms' metrics.
    pub metrics: Vec<(&'static str, f64)>,
    /// [B, T]
    pub d_logprobs: Tensor,
    /// [B, T], if the columns had entropies.
    pub d_entropies: Option<Tensor>,
}

impl Loss {
    /// What any of its terms depends on.
    pub fn inputs(&self) -> Inputs {
        self.terms.iter().map(|term| term.inputs()).fold(Inputs::default(), |all, one| Inputs {
            reference: all.reference || one.reference,
            entropies: all.entropies || one.entropies,
            zero_advantages: all.zero_advantages || one.zero_advantages,
        })
    }

    /// The loss of `columns` as part of an update of size `totals`, and its gradients.
    pub fn evaluate(&self, mut columns: Columns, totals: Totals) -> Evaluation {
        columns.logprobs = leaf(&columns.logprobs);
        columns.entropies = columns.entropies.as_ref().map(leaf);
        let aggregator = Aggregator { mode: self.mode, totals, mask: &columns.mask };
        let mut metrics = Vec::new();
        let mut loss = Tensor::zeros([], (Kind::Double, columns.mask.device()));
        for term in &self.terms {
            loss += term.evaluate(&columns, &aggregator, &mut metrics);
        }
        loss.backward();
        metrics.insert(0, ("train/loss", loss));
        Evaluation {
            metrics: metrics.into_iter().map(|(key, share)| (key, share.double_value(&[]))).collect(),
            d_logprobs: columns.logprobs.grad(),
            d_entropies: columns.entropies.as_ref().map(Tensor::grad),
        }
    }
}

fn leaf(column: &Tensor) -> Tensor {
    column.detach().set_requires_grad(true)
}

pub(crate) fn require(name: &str, value: f64, holds: bool, requirement: &str) -> Result<()> {
    if holds && value.is_finite() { Ok(()) } else { Err(setting_error!(name, "must be {requirement}, not {value}")) }
}

pub(crate) fn require_positive(name: &str, value: f64) -> Result<()> {
    require(name, value, value > 0.0, "a number above 0")
}

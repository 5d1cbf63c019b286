//! From per-token values to one number, with denominators that no split of the batch changes.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_config::{Convention, setting_error, unknown_name};
use tidepool_world::Metrics;

use crate::Sample;

/// Keeps an empty batch at 0.
const TINY: f64 = 1e-8;

/// How the tokens of an update are weighted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AggregationMode {
    /// Every token alike.
    TokenMean,
    /// The mean over sequences of their sums.
    SeqMeanTokenSum,
    /// The mean over sequences of their means.
    SeqMeanTokenMean,
    /// The sum over all tokens, divided by a constant length.
    SeqMeanTokenSumNorm,
}

impl AggregationMode {
    /// Each mode, by its name in `algorithm.loss_agg_mode`.
    pub const ALL: [(&str, Self); 4] = [
        ("token-mean", Self::TokenMean),
        ("seq-mean-token-sum", Self::SeqMeanTokenSum),
        ("seq-mean-token-mean", Self::SeqMeanTokenMean),
        ("seq-mean-token-sum-norm", Self::SeqMeanTokenSumNorm),
    ];

    /// The mode called `name`, which the setting at `path` gives.
    pub fn named(name: &str, path: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|(known, _)| *known == name).map(|&(_, mode)| mode);
        found.ok_or_else(|| setting_error!(path, "{}", unknown_name("mode", name, &Self::ALL.map(|(known, _)| known))))
    }

    /// The name that a config gives this mode.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

/// A mode, with what else decides its denominators.
#[derive(Debug, Clone, Copy)]
pub struct Aggregation {
    pub(crate) mode: AggregationMode,
    pub(crate) convention: Convention,
    /// The constant of [`AggregationMode::SeqMeanTokenSumNorm`].
    pub(crate) length: f64,
}

/// The size of some rows of an update.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    /// The tokens that carry loss.
    pub tokens: usize,
    /// The number of sequences.
    pub sequences: usize,
    /// The number of sequences in which no token carries loss.
    pub empty_sequences: usize,
}

/// The size of a whole update, including the sequences that are not run.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    /// All but the demonstrations that are mixed in.
    pub usual: Counts,
    /// The counts of the demonstrations.
    pub expert: Counts,
}

impl Totals {
    /// The size of an update of `samples`.
    pub fn of<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Self {
        let mut totals = Self::default();
        for sample in samples {
            let counts = if sample.is_expert { &mut totals.expert } else { &mut totals.usual };
            let tokens = sample.num_trained();
            counts.tokens += tokens;
            counts.sequences += 1;
            counts.empty_sequences += usize::from(tokens == 0);
        }
        totals
    }

    fn both(&self) -> Counts {
        let Self { usual, expert } = self;
        Counts {
            tokens: usual.tokens + expert.tokens,
            sequences: usual.sequences + expert.sequences,
            empty_sequences: usual.empty_sequences + expert.empty_sequences,
        }
    }
}

/// Gives one micro-batch's share of a value of the whole update, and logs metrics. The shares add up.
///
/// Its arguments are [B, T] unless it says otherwise.
#[derive(Debug)]
pub struct Aggregator<'a> {
    rule: Aggregation,
    totals: Totals,
    mask: Tensor,
    /// Factors on what is aggregated.
    weights: Option<Tensor>,
    prefix: &'static str,
    metrics: &'a mut Metrics,
    /// Why a term could not be computed, if one could not.
    failure: Option<anyhow::Error>,
}

impl<'a> Aggregator<'a> {
    pub(crate) fn new(rule: Aggregation, totals: Totals, mask: &Tensor, metrics: &'a mut Metrics) -> Self {
        Self { rule, totals, mask: mask.shallow_clone(), weights: None, prefix: "", metrics, failure: None }
    }

    /// Aggregates `values` by the run's mode.
    pub fn aggregate(&self, values: &Tensor) -> Tensor {
        let is_verl = self.rule.convention == Convention::Verl;
        let sequences = self.num_counted_sequences();
        let values = self.weights.as_ref().map_or_else(|| values.shallow_clone(), |weights| values * weights);
        match self.rule.mode {
            AggregationMode::TokenMean => self.token_mean(&values),
            AggregationMode::SeqMeanTokenSum => self.sum(&values) / sequences,
            AggregationMode::SeqMeanTokenMean => self.row_means(&values).sum(Kind::Double) / sequences,
            AggregationMode::SeqMeanTokenSumNorm => {
                self.sum(&values) / (self.rule.length * if is_verl { sequences } else { 1.0 })
            }
        }
    }

    /// Aggregates `values` with every token of the update alike.
    pub fn token_mean(&self, values: &Tensor) -> Tensor {
        self.sum(values) / self.num_tokens()
    }

    /// How many sequences the update has.
    pub fn num_sequences(&self) -> usize {
        self.totals.both().sequences
    }

    /// [B, 1] Each sequence's sum over its trained tokens.
    pub fn row_sums(&self, values: &Tensor) -> Tensor {
        values.to_kind(Kind::Double).masked_fill(&self.mask.logical_not(), 0).sum_dim_intlist(1, true, Kind::Double)
    }

    /// [B, 1] Each sequence's mean of `values`, over the tokens that carry loss.
    pub fn row_means(&self, values: &Tensor) -> Tensor {
        self.row_sums(values) / (self.mask.sum_dim_intlist(1, true, Kind::Double) + TINY)
    }

    /// Logs a share, which one of the first two methods gave, and returns it.
    pub fn log_share(&mut self, key: &str, share: Tensor) -> Tensor {
        self.metrics.add(format!("{}{key}", self.prefix), share.double_value(&[]));
        share
    }

    /// Aggregates `losses`, and logs the result.
    pub fn aggregate_as(&mut self, key: &str, losses: &Tensor) -> Tensor {
        self.log_share(key, self.aggregate(losses))
    }

    /// Logs the mean of `values` over all the update's tokens, taking those that are not run as 0.
    pub fn log_token_share(&mut self, key: &str, values: &Tensor) {
        drop(self.log_share(key, self.token_mean(&values.detach())));
    }

    /// Logs the mean of `values` over the tokens that are run.
    pub fn log_mean(&mut self, key: &str, values: &Tensor) {
        self.log_average(key, &self.sum(&values.detach()), &self.mask.sum(Kind::Double));
    }

    /// Logs the mean of `values` [B, 1] over the sequences that are run.
    pub fn log_row_mean(&mut self, key: &str, values: &Tensor) {
        self.metrics.average(
            format!("{}{key}", self.prefix),
            values.sum(Kind::Double).double_value(&[]),
            values.numel() as f64,
        );
    }

    /// Logs a number that is the same in every micro-batch.
    pub fn log_constant(&mut self, key: &str, value: f64) {
        self.metrics.average(format!("{}{key}", self.prefix), value, 1.0);
    }

    /// Abandons the update, for a term that cannot be computed. What it returns stands in for that term.
    pub fn fail(&mut self, error: anyhow::Error) -> Tensor {
        self.failure.get_or_insert(error);
        Tensor::from(0.0)
    }

    /// Fails if a term has called [`fail`](Self::fail).
    pub(crate) fn finish(self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }

    /// [B, 1] The weights that make a loss for each sequence into its share of the mean over the update's sequences.
    pub(crate) fn sequence_weights(&self) -> Tensor {
        let token_weights = self.weights.as_ref().unwrap_or(&self.mask);
        let num_trained = self.mask.sum_dim_intlist(1, true, Kind::Double).clamp_min(1);
        self.row_sums(&token_weights.expand_as(&self.mask)) / num_trained / self.num_counted_sequences()
    }

    /// For the demonstrations alone or for the other rows alone, if the update has any. `is_expert` is [B, 1].
    pub(crate) fn side(&mut self, is_expert: &Tensor, wants_experts: bool) -> Option<Aggregator<'_>> {
        let counts = if wants_experts { self.totals.expert } else { self.totals.usual };
        let mask = self.mask.logical_and(&is_expert.eq(i64::from(wants_experts)));
        let weights = self.weights.as_ref().filter(|_| !wants_experts).map(Tensor::shallow_clone);
        let totals = Totals { usual: counts, ..Totals::default() };
        (counts.sequences > 0).then_some(Aggregator {
            rule: self.rule,
            totals,
            mask,
            weights,
            prefix: self.prefix,
            metrics: self.metrics,
            failure: None,
        })
    }

    pub(crate) fn with_prefix(self, prefix: &'static str) -> Self {
        Self { prefix, ..self }
    }

    pub(crate) fn with_mode(mut self, mode: Option<AggregationMode>) -> Self {
        self.rule.mode = mode.unwrap_or(self.rule.mode);
        self
    }

    pub(crate) fn set_weights(&mut self, weights: Option<Tensor>) {
        self.weights = weights;
    }

    pub(crate) fn num_tokens(&self) -> f64 {
        self.totals.both().tokens as f64 + TINY
    }

    /// What a mean over the update's sequences divides by.
    fn num_counted_sequences(&self) -> f64 {
        let counts = self.totals.both();
        let uncounted = if self.rule.convention == Convention::Verl { counts.empty_sequences } else { 0 };
        (counts.sequences - uncounted).max(1) as f64
    }

    pub(crate) fn log_average(&mut self, key: &str, total: &Tensor, weight: &Tensor) {
        self.metrics.average(format!("{}{key}", self.prefix), total.double_value(&[]), weight.double_value(&[]));
    }

    fn sum(&self, values: &Tensor) -> Tensor {
        self.row_sums(values).sum(Kind::Double)
    }
}

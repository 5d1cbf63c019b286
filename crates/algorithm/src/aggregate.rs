//! From per-token values to one number, with denominators that no split of the batch changes.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_config::{setting_error, unknown_name};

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

    /// The mode called `name`.
    pub fn named(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|(known, _)| *known == name).map(|&(_, mode)| mode);
        let names = Self::ALL.map(|(known, _)| known);
        found.ok_or_else(|| setting_error!("algorithm.loss_agg_mode", "{}", unknown_name("mode", name, &names)))
    }
}

/// The size of a whole update, including the completions that are not run.
#[derive(Debug, Clone, Copy)]
pub struct Totals {
    /// Completion tokens.
    pub tokens: usize,
    /// Completions.
    pub sequences: usize,
    /// The constant of [`AggregationMode::SeqMeanTokenSumNorm`].
    pub max_new_tokens: usize,
}

/// Gives one micro-batch's share of a value of the whole update. The shares add up.
#[derive(Debug)]
pub struct Aggregator<'a> {
    /// The weighting of losses.
    pub mode: AggregationMode,
    /// The denominators.
    pub totals: Totals,
    /// [B, T] True on completion tokens.
    pub mask: &'a Tensor,
}

impl Aggregator<'_> {
    /// Aggregates `values` [B, T] by the mode.
    pub fn aggregate(&self, values: &Tensor) -> Tensor {
        let sequences = self.totals.sequences as f64;
        match self.mode {
            AggregationMode::TokenMean => self.token_mean(values),
            AggregationMode::SeqMeanTokenSum => self.row_sums(values).sum(Kind::Double) / sequences,
            AggregationMode::SeqMeanTokenMean => self.row_means(values).sum(Kind::Double) / sequences,
            AggregationMode::SeqMeanTokenSumNorm => {
                self.row_sums(values).sum(Kind::Double) / (self.totals.max_new_tokens as f64 + TINY)
            }
        }
    }

    /// Aggregates `values` [B, T] with every token alike.
    pub fn token_mean(&self, values: &Tensor) -> Tensor {
        self.row_sums(values).sum(Kind::Double) / (self.totals.tokens as f64 + TINY)
    }

    /// [B, 1]
    pub(crate) fn row_means(&self, values: &Tensor) -> Tensor {
        self.row_sums(values) / (self.mask.sum_dim_intlist(1, true, Kind::Double) + TINY)
    }

    fn row_sums(&self, values: &Tensor) -> Tensor {
        values.masked_fill(&self.mask.logical_not(), 0).sum_dim_intlist(1, true, Kind::Double)
    }
}

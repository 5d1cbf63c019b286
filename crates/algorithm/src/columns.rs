//! The per-token numbers that a loss reads.
//!
//! Shapes: B sequences, T response positions.

use tch::{Kind, Tensor};

/// What a loss sees of a micro-batch. All are f64 [B, T] unless they say otherwise, and 0 past a response's end.
///
/// A column that no term [needs](crate::Need) is all zeros.
#[derive(Debug)]
#[non_exhaustive]
pub struct Columns {
    /// The log-probabilities under the weights being trained. Only these and `entropies` carry a gradient.
    pub logprobs: Tensor,
    /// The entropies under the weights being trained.
    pub entropies: Tensor,
    /// The log-probabilities under the weights that the step began with, or the sampler's if the run says so.
    pub old_logprobs: Tensor,
    /// The sampler's log-probabilities.
    pub sampled_logprobs: Tensor,
    /// The log-probabilities under the frozen reference.
    pub reference_logprobs: Tensor,
    /// The log-probabilities under the teacher.
    pub teacher_logprobs: Tensor,
    /// Each token's advantage.
    pub advantages: Tensor,
    /// True on the tokens that carry loss.
    pub mask: Tensor,
    /// [B, 1] True for the demonstrations that are mixed in.
    pub is_expert: Tensor,
    /// The step's number, from 1.
    pub step: u64,
    /// The trainer's log-probabilities before any update, if they are known and the sequences were sampled.
    #[doc(hidden)]
    pub trainer_logprobs: Option<Tensor>,
}

impl Columns {
    /// Columns of zeros in the shape of `mask`.
    pub fn new(mask: Tensor, step: u64) -> Self {
        let zeros = || Tensor::zeros(mask.size(), (Kind::Double, mask.device()));
        Self {
            logprobs: zeros(),
            entropies: zeros(),
            old_logprobs: zeros(),
            sampled_logprobs: zeros(),
            reference_logprobs: zeros(),
            teacher_logprobs: zeros(),
            advantages: zeros(),
            is_expert: Tensor::zeros([mask.size()[0], 1], (Kind::Bool, mask.device())),
            mask,
            step,
            trainer_logprobs: None,
        }
    }

    /// `logprobs - old_logprobs`.
    pub fn log_ratio(&self) -> Tensor {
        &self.logprobs - &self.old_logprobs
    }
}

//! What the callers of a layer know of its experts, and say about their choice.
//!
//! Shapes: N tokens, E experts, K experts for each token.

use std::fmt;

use anyhow::Result;
use tch::Tensor;
use tidepool_collective::ProcessGroup;

use crate::mixer::Mixing;

/// How many experts a layer has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertCounts {
    /// The experts that the layer has.
    pub total: i64,
    /// The experts that each token goes through.
    pub per_token: i64,
}

impl ExpertCounts {
    /// The most experts in a layer. A recorded route has at most two bytes for each expert that was chosen.
    pub const MOST: i64 = 1 << 14;

    /// The share of the experts that any of `tokens` goes through, if all are equally likely.
    pub fn share_used_by(&self, tokens: f64) -> f64 {
        1.0 - (1.0 - self.per_token as f64 / self.total as f64).powf(tokens)
    }

    /// What expert parallelism holds for each token of each rank, where the residual stream has `hidden_size`.
    pub fn gathered_bytes(&self, hidden_size: i64) -> u64 {
        // An input, the gradient of an output, a sum and a collective's copy of it, and the sorting of the routes.
        (4 * hidden_size as usize * size_of::<f32>() + 10 * self.per_token as usize * size_of::<i64>()) as u64
    }
}

/// How a pass routes its tokens. By default the router chooses, and its choice is not recorded.
#[derive(Debug, Clone, Copy, Default)]
pub struct Routing<'a> {
    /// [N, K] signed integers: the experts to use in place of the router's choice, or -1 for a token that has none.
    pub replayed: Option<&'a Tensor>,
    /// [N, K] integers, which are overwritten with the experts that were used.
    pub recorded: Option<&'a Tensor>,
    /// Whether the pass is a decode step, in which the host should not wait for a GPU.
    pub is_decoding: bool,
    /// Under expert parallelism, the ranks that have the other experts. This rank's weights then hold only its own.
    pub peers: Option<ExpertPeers<'a>>,
    /// A loss on the router's probabilities, whose gradient the backward pass adds.
    pub balance: Option<BalanceTerms<'a>>,
    /// What brings in the experts' weights, if they are not on the device until they are chosen.
    pub loader: Option<ExpertLoader<'a>>,
}

/// Is given the chosen experts [N, K] before any of their weights is read.
#[derive(Clone, Copy)]
pub struct ExpertLoader<'a>(pub &'a dyn Fn(&Tensor) -> Result<()>);

impl fmt::Debug for ExpertLoader<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("ExpertLoader")
    }
}

/// The ranks among which a layer's experts are divided evenly, in order.
#[derive(Debug, Clone, Copy)]
pub struct ExpertPeers<'a> {
    /// Those ranks.
    pub process_group: &'a ProcessGroup,
    /// The most tokens that any of them has in this pass.
    pub most_tokens: i64,
}

/// A loss that sums each token's probability of each expert, times a weight of the token and a weight of the expert.
#[derive(Debug, Clone, Copy)]
pub struct BalanceTerms<'a> {
    /// [N, 1] in f32.
    pub token_weights: &'a Tensor,
    /// \[E\] in f32.
    pub expert_weights: &'a Tensor,
}

/// All that a layer gets from its caller, beside its input.
#[derive(Clone, Copy, Default)]
pub struct LayerContext<'a> {
    /// The other tokens that the layer's mixer may look at.
    pub mixing: Mixing<'a>,
    /// Whether the choice of the layer's experts is recorded or replayed.
    pub routing: Routing<'a>,
}

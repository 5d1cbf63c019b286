//! What the callers of a layer know of its experts, and say about their choice.
//!
//! Shapes: N tokens, K experts for each token.

use tch::Tensor;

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
    /// The most experts in a layer. A recorded route has one byte for each expert that was chosen.
    pub const MOST: i64 = 256;

    /// The share of the experts that any of `tokens` goes through, if all are equally likely.
    pub fn share_used_by(&self, tokens: f64) -> f64 {
        1.0 - (1.0 - self.per_token as f64 / self.total as f64).powf(tokens)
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
}

/// All that a layer gets from its caller, beside its input.
#[derive(Clone, Copy, Default)]
pub struct LayerContext<'a> {
    /// The other tokens that the layer's mixer may look at.
    pub mixing: Mixing<'a>,
    /// Whether the choice of the layer's experts is recorded or replayed.
    pub routing: Routing<'a>,
}

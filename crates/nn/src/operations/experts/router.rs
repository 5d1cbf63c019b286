//! Chooses each token's experts, and weighs them. It works in f32.
//!
//! Shapes: N tokens, E experts, K experts for each token.

use tch::{Kind, Tensor};

use crate::routing::{ExpertCounts, Routing};

#[derive(Debug, Clone, Copy)]
pub(super) struct Router {
    pub counts: ExpertCounts,
    pub renormalises: bool,
}

impl Router {
    /// The experts [N, K] of tokens with these `logits` [N, E].
    pub fn choose(&self, logits: &Tensor, routing: Routing<'_>) -> Tensor {
        let (_, mut chosen) = logits.topk(self.counts.per_token, 1, true, true);
        if let Some(replayed) = routing.replayed {
            chosen = replayed.to_kind(Kind::Int64).where_self(&replayed.ge(0), &chosen);
        }
        if let Some(recorded) = routing.recorded {
            recorded.shallow_clone().copy_(&chosen);
        }
        chosen
    }

    /// The weights [N, K] of the `chosen` experts. They come from the present logits even if the choice is replayed, so
    /// that the router still learns.
    pub fn weights(&self, logits: &Tensor, chosen: &Tensor) -> Tensor {
        if self.renormalises {
            logits.gather(1, chosen, false).softmax(1, Kind::Float)
        } else {
            logits.softmax(1, Kind::Float).gather(1, chosen, false)
        }
    }

    /// The gradient of `logits`, given that of their `weights`.
    pub fn backward(&self, logits: &Tensor, chosen: &Tensor, weights: &Tensor, d_weights: &Tensor) -> Tensor {
        let spread = |of_chosen: &Tensor| logits.zeros_like().scatter_(1, chosen, of_chosen);
        let probabilities = if self.renormalises { spread(weights) } else { logits.softmax(1, Kind::Float) };
        let products = weights * d_weights;
        spread(&products) - probabilities * products.sum_dim_intlist(1, true, Kind::Float)
    }
}

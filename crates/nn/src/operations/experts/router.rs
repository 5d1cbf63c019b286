//! Chooses each token's experts, and weighs them. It works in f32.
//!
//! Shapes: N tokens, E experts, K experts for each token.

use tch::{Kind, Tensor};

use crate::routing::{BalanceTerms, ExpertCounts, Routing};

/// Keeps a sum of sigmoids from being 0, as it does in transformers.
const LEAST_TOTAL: f64 = 1e-20;

/// A router as DeepSeek-V3's. It scores each expert by a sigmoid, and a bias affects only which are chosen.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct SigmoidRouter {
    /// The experts are this many equal groups of neighbours.
    pub groups: i64,
    /// A token's experts come from this many groups: those whose best two score highest.
    pub chosen_groups: i64,
    /// The factor on the experts' weights.
    pub scale: f64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Router {
    pub counts: ExpertCounts,
    pub renormalises: bool,
    pub sigmoid: Option<SigmoidRouter>,
}

impl Router {
    /// The experts [N, K] of tokens with these `logits` [N, E]. A sigmoid router has a `bias` \[E\].
    pub fn choose(&self, logits: &Tensor, bias: Option<&Tensor>, routing: Routing<'_>) -> Tensor {
        let scores = match self.sigmoid.zip(bias) {
            Some((sigmoid, bias)) => sigmoid.within_best_groups(logits.sigmoid() + bias),
            None => logits.shallow_clone(),
        };
        let (_, mut chosen) = scores.topk(self.counts.per_token, 1, true, true);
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
        match (self.sigmoid, self.renormalises) {
            (None, true) => logits.gather(1, chosen, false).softmax(1, Kind::Float),
            (None, false) => logits.softmax(1, Kind::Float).gather(1, chosen, false),
            (Some(sigmoid), true) => shares_of_total(&logits.gather(1, chosen, false).sigmoid()) * sigmoid.scale,
            (Some(sigmoid), false) => logits.gather(1, chosen, false).sigmoid() * sigmoid.scale,
        }
    }

    /// The gradient of `logits`, given that of their `weights`.
    pub fn backward(&self, logits: &Tensor, chosen: &Tensor, weights: &Tensor, d_weights: &Tensor) -> Tensor {
        let spread = |of_chosen: &Tensor| logits.zeros_like().scatter_(1, chosen, of_chosen);
        // The gradient of each weight's logarithm.
        let mut products = weights * d_weights;
        let Some(sigmoid) = self.sigmoid else {
            let probabilities = if self.renormalises { spread(weights) } else { logits.softmax(1, Kind::Float) };
            return spread(&products) - probabilities * row_sums(&products);
        };
        if self.renormalises {
            products = &products - weights * (row_sums(&products) / sigmoid.scale);
        }
        spread(&(products * (-logits.gather(1, chosen, false)).sigmoid()))
    }

    /// The gradient of `logits` under a balance loss. Sigmoids count as probabilities once divided by their sum.
    pub fn balance_gradient(&self, logits: &Tensor, balance: BalanceTerms<'_>) -> Tensor {
        let probabilities =
            if self.sigmoid.is_some() { shares_of_total(&logits.sigmoid()) } else { logits.softmax(1, Kind::Float) };
        let mean_weights = row_sums(&(&probabilities * balance.expert_weights));
        let d_log_scores = probabilities * (balance.expert_weights - mean_weights) * balance.token_weights;
        if self.sigmoid.is_some() { d_log_scores * (-logits).sigmoid() } else { d_log_scores }
    }
}

impl SigmoidRouter {
    /// `scores` [N, E], with minus infinity for the experts outside each token's best groups.
    fn within_best_groups(&self, scores: Tensor) -> Tensor {
        if self.chosen_groups == self.groups {
            return scores;
        }
        let by_group = scores.unflatten(1, [self.groups, -1]);
        let group_scores = by_group.topk(2, 2, true, false).0.sum_dim_intlist(2, false, Kind::Float);
        let (_, best) = group_scores.topk(self.chosen_groups, 1, true, false);
        let penalties = group_scores.full_like(f64::NEG_INFINITY).scatter_value_(1, &best, 0.0);
        (by_group + penalties.unsqueeze(2)).flatten(1, 2)
    }
}

fn row_sums(matrix: &Tensor) -> Tensor {
    matrix.sum_dim_intlist(1, true, Kind::Float)
}

fn shares_of_total(scores: &Tensor) -> Tensor {
    scores / (row_sums(scores) + LEAST_TOTAL)
}

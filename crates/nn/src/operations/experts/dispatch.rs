//! Gives each pair of a token and one of its experts a row, with each expert's rows together.
//!
//! Nothing here reads a value on the host or adds atomically, so it can be captured in a CUDA graph, and it repeats to
//! the bit.
//!
//! Shapes: N tokens, K experts for each token, M = N K rows, W any width.

use tch::{Kind, Tensor};
use tidepool_kernels::{Kernels, RowGroups};

pub(super) struct Dispatch {
    pub groups: RowGroups,
    /// \[M\] Each row's place among the pairs, which are in the order of their tokens.
    pair_of_row: Tensor,
    /// \[M\]
    row_of_pair: Tensor,
    /// \[M\]
    token_of_row: Tensor,
    per_token: i64,
}

impl Dispatch {
    /// For tokens that go to their `chosen` [N, K] among `num_experts`.
    pub fn new(chosen: &Tensor, num_experts: i64, is_decoding: bool) -> Self {
        let per_token = chosen.size()[1];
        let count_to = |end: i64| Tensor::arange(end, (Kind::Int64, chosen.device()));
        let (expert_of_row, pair_of_row) = chosen.view(-1).sort_stable(true, 0, false);
        let ends = count_to(num_experts).bucketize(&expert_of_row, true, true);
        Self {
            groups: RowGroups::new(ends, is_decoding),
            row_of_pair: pair_of_row.empty_like().scatter_(0, &pair_of_row, &count_to(chosen.numel() as i64)),
            token_of_row: pair_of_row.divide_scalar_mode(per_token, "floor"),
            pair_of_row,
            per_token,
        }
    }

    /// [M, W] A copy of each token's vector in `tokens` [N, W] for each of its rows.
    pub fn copy_to_rows(&self, tokens: &Tensor) -> Tensor {
        tokens.index_select(0, &self.token_of_row)
    }

    /// [N, W] The sum of each token's `rows` [M, W].
    pub fn sum_by_token(&self, kernels: Kernels, rows: Tensor) -> Tensor {
        kernels.sum_rows(rows, &self.row_of_pair.view([-1, self.per_token]))
    }

    /// [M, 1] Each row's number in `pairs` [N, K].
    pub fn pairs_to_rows(&self, pairs: &Tensor) -> Tensor {
        pairs.view([-1, 1]).index_select(0, &self.pair_of_row)
    }

    /// [N, K] Each pair's number in `rows` \[M\].
    pub fn rows_to_pairs(&self, rows: &Tensor) -> Tensor {
        rows.index_select(0, &self.row_of_pair).view([-1, self.per_token])
    }
}

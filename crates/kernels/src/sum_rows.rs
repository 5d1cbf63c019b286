//! Adds up what a token's experts have made of it.
//!
//! Shapes: N tokens, K rows for each token, M rows, W any width.

use tch::{Kind, Tensor};

use crate::cuda::{Launch, Program, num_runs, pack_for, threads_for};
use crate::kernel::{Kernel, Kernels};

impl Kernels {
    /// [N, W] For each token, the sum of those of `rows` [M, W] that `chosen` [N, K] names.
    pub fn sum_rows(self, rows: Tensor, chosen: &Tensor) -> Tensor {
        let (num_tokens, per_token) = chosen.size2().expect("each token has its rows");
        let width = rows.size()[1];
        let kind = rows.kind();
        if !self.has(Kernel::SumRows) {
            let by_token = rows.index_select(0, &chosen.view(-1)).view([num_tokens, per_token, width]);
            drop(rows);
            return by_token.sum_dim_intlist(1, false, kind);
        }
        let sums = Tensor::empty([num_tokens, width], (kind, rows.device()));
        let pack = pack_for(width, [&rows, &sums]);
        let threads = threads_for(width / pack);
        Launch::new(Program::new("sum_rows", kind, pack), [num_tokens, num_runs(width / pack, threads)], threads)
            .tensor(kind, &rows)
            .tensor(Kind::Int64, chosen)
            .tensor(kind, &sums)
            .integers([width, per_token])
            .run();
        sums
    }
}

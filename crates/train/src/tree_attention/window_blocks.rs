//! Attention over a tree with a sliding window, for kernels that take one piece at a time.
//!
//! Neighbouring nodes form a block, which attends under a mask to a copy of the keys that any of them sees. So each
//! query is in one call, and there is nothing to merge.
//!
//! Shapes: N nodes, Q query heads, D head size.

use std::ops::Range;

use tch::{Device, Kind, Tensor};
use tidepool_model::Heads;
use tidepool_torch::indices;

use super::kernel::{AttentionKernel, by_head, zero_gradients};

const BLOCK_NODES: usize = 128;
/// A block may see every node, and its mask is built from booleans, in f32, and once more with aligned rows.
pub(crate) const MASK_BYTES_PER_NODE: u64 = (BLOCK_NODES * (4 + 2 * size_of::<f32>())) as u64;

pub(super) struct WindowBlocks<'a> {
    pub subtree_ends: &'a [usize],
    pub positions: &'a [usize],
    /// How many nodes a node sees, itself included.
    pub window: usize,
}

struct Block {
    queries: Range<usize>,
    /// The nodes whose keys and values it takes.
    keys: Tensor,
    /// Additive, and [queries, keys].
    mask: Tensor,
}

impl WindowBlocks<'_> {
    /// The output [N, Q, D], and each query's log-sum-exp [N, Q].
    pub fn forward(&self, kernel: AttentionKernel, heads: &Heads) -> (Tensor, Tensor) {
        let output = Tensor::empty(heads.queries.size(), (heads.queries.kind(), heads.queries.device()));
        let log_totals = Tensor::empty(&heads.queries.size()[..2], (Kind::Float, heads.queries.device()));
        for block in self.blocks(heads) {
            let (own_output, own_totals) = kernel.forward(&block.inputs(heads), Some(&block.mask));
            by_head(&output, block.queries.clone()).copy_(&own_output);
            by_head(&log_totals, block.queries.clone()).copy_(&own_totals);
        }
        (output, log_totals)
    }

    /// The gradients of `heads`, given the `results`: the output, its log-sum-exps and its gradient.
    pub fn backward(&self, kernel: AttentionKernel, heads: &Heads, results: [&Tensor; 3]) -> Heads {
        let mut gradient = zero_gradients(heads);
        let by_node = |heads: Tensor| heads.squeeze_dim(0).transpose(0, 1).to_kind(Kind::Float);
        for block in self.blocks(heads) {
            let own_results = results.map(|all| by_head(all, block.queries.clone()));
            let [d_queries, d_keys, d_values] = kernel.backward(&block.inputs(heads), Some(&block.mask), &own_results);
            by_head(&gradient.queries, block.queries.clone()).copy_(&d_queries);
            let _ = gradient.keys.index_add_(0, &block.keys, &by_node(d_keys));
            let _ = gradient.values.index_add_(0, &block.keys, &by_node(d_values));
        }
        gradient
    }

    /// Each block is made only as it is used, so that one mask exists at a time.
    fn blocks(&self, heads: &Heads) -> impl Iterator<Item = Block> {
        let num_nodes = self.positions.len();
        let options = (heads.queries.kind(), heads.queries.device());
        (0..num_nodes)
            .step_by(BLOCK_NODES)
            .map(move |first| self.block(first..num_nodes.min(first + BLOCK_NODES), options))
    }

    fn block(&self, queries: Range<usize>, (kind, device): (Kind, Device)) -> Block {
        let lowest_position = self.positions[queries.clone()].iter().min().expect("a block has nodes");
        let may_be_seen = |&key: &usize| {
            self.subtree_ends[key] > queries.start && self.positions[key] + self.window > *lowest_position
        };
        let key_nodes = Vec::from_iter((0..queries.end).filter(may_be_seen));

        let of_keys = |table: &[usize]| indices(key_nodes.iter().map(|&key| table[key]), device);
        let keys = indices(key_nodes.iter().copied(), device);
        let query_nodes = indices(queries.clone(), device).unsqueeze(1);
        let query_positions = indices(self.positions[queries.clone()].iter().copied(), device).unsqueeze(1);
        let is_unrelated = query_nodes.lt_tensor(&keys).logical_or(&query_nodes.ge_tensor(&of_keys(self.subtree_ends)));
        let is_hidden =
            is_unrelated.logical_or(&query_positions.ge_tensor(&(of_keys(self.positions) + self.window as i64)));
        let mask = Tensor::zeros(is_hidden.size(), (kind, device)).masked_fill_(&is_hidden, f64::NEG_INFINITY);
        Block { queries, keys, mask }
    }
}

impl Block {
    fn inputs(&self, heads: &Heads) -> [Tensor; 3] {
        let copied = |all: &Tensor| by_head(&all.index_select(0, &self.keys), 0..self.keys.numel());
        [by_head(&heads.queries, self.queries.clone()), copied(&heads.keys), copied(&heads.values)]
    }
}

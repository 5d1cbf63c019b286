//! Attention over a whole tree of tokens on a CPU, in one call and with no mask.
//!
//! Queries are taken in blocks, one to a lane, so a softmax needs no sum across lanes. A block meets only its own nodes
//! and the first one's ancestors, and the heads that share a key meet it together.
//!
//! Shapes: N nodes, Q query heads, K key-value heads, D head size, W the lanes of a block, C a chunk of its keys.

mod backward;
mod block;
mod forward;

use tch::{Kind, Tensor};

use self::backward::attend_backward;
use self::block::{Block, Window};
use self::forward::attend;
use crate::CpuKernels;
use crate::host::{pieces_for_balance, share_tasks, with_workspace};
use crate::matrix::Matrix;
use crate::rows::with_contiguous_rows;
use crate::simd::vectorised;

/// Threads that share a key-value head each sum its gradient apart, so this bounds the scratch.
const MOST_GRADIENT_COPIES: usize = 4;

/// Attention in which node `i` sees node `j` exactly when `j <= i < subtree_ends[j]`.
#[derive(Debug, Clone, Copy)]
pub struct CpuTreeAttention<'a> {
    kernels: CpuKernels,
    subtree_ends: &'a [usize],
    window: Option<Window<'a>>,
    kv_heads: usize,
    /// How many query heads share a key.
    group: usize,
    head_dim: usize,
}

impl<'a> CpuTreeAttention<'a> {
    /// For queries [N, Q, D], keys and values [N, K, D] of these shapes. None unless they are f32 on a CPU.
    pub fn new(subtree_ends: &'a [usize], inputs: [&Tensor; 3]) -> Option<Self> {
        let kernels = CpuKernels::for_tensors(inputs)?;
        let [(_, heads, head_dim), (_, kv_heads, _), _] =
            inputs.map(|input| input.size3().expect("heads have three axes"));
        assert!(heads % kv_heads == 0 && subtree_ends.iter().enumerate().all(|(node, &end)| node < end));
        let [kv_heads, group, head_dim] = [kv_heads, heads / kv_heads, head_dim].map(|count| count as usize);
        Some(Self { kernels, subtree_ends, window: None, kv_heads, group, head_dim })
    }

    /// Lets each node see only `length` nodes: itself and its nearest ancestors. `positions` has each node's depth.
    #[must_use]
    pub fn with_window(self, length: usize, positions: &'a [usize]) -> Self {
        assert!(length > 0 && positions.len() == self.subtree_ends.len());
        Self { window: Some(Window { length, positions }), ..self }
    }

    /// The output [N, Q, D], and each query's log-sum-exp [N, Q].
    pub fn forward(&self, inputs: [&Tensor; 3]) -> (Tensor, Tensor) {
        let options = (Kind::Float, inputs[0].device());
        let output = Tensor::empty(inputs[0].size(), options);
        let log_totals = Tensor::empty(&inputs[0].size()[..2], options);
        let tensors = [inputs[0], inputs[1], inputs[2], &output, &log_totals].map(with_contiguous_rows);
        let (query_width, key_width) = self.widths();
        let matrices =
            self.matrices(&tensors, [query_width, key_width, key_width, query_width, self.kv_heads * self.group]);
        share_tasks(self.num_blocks() * self.kv_heads, |tasks| {
            with_workspace(self.workspace_len(), |workspace| {
                for task in tasks {
                    let block = self.block(task / self.num_blocks(), task % self.num_blocks());
                    // SAFETY: the shapes were checked, and each block writes only its own queries' parts of new
                    // tensors.
                    unsafe { vectorised!(self.kernels, attend(&block, matrices, workspace)) };
                }
            });
        });
        (output, log_totals)
    }

    /// The gradients of `inputs`, given what [`forward`](Self::forward) returned and the gradient of its output.
    pub fn backward(&self, inputs: [&Tensor; 3], [output, log_totals, d_output]: [&Tensor; 3]) -> [Tensor; 3] {
        let options = (Kind::Float, output.device());
        let copies = pieces_for_balance(self.kv_heads).min(MOST_GRADIENT_COPIES);
        let d_queries = Tensor::empty(inputs[0].size(), options);
        let by_copy = Vec::from_iter((0..copies).map(|_| [(); 2].map(|()| Tensor::zeros(inputs[1].size(), options))));
        let tensors =
            [inputs[0], inputs[1], inputs[2], output, log_totals, d_output, &d_queries].map(with_contiguous_rows);
        let (query_width, key_width) = self.widths();
        let heads = self.kv_heads * self.group;
        let matrices =
            self.matrices(&tensors, [query_width, key_width, key_width, query_width, heads, query_width, query_width]);
        let sums = Vec::from_iter(
            by_copy.iter().map(|pair| self.matrices(&pair.each_ref().map(with_contiguous_rows), [key_width; 2])),
        );
        share_tasks(self.kv_heads * copies, |tasks| {
            with_workspace(self.workspace_len(), |workspace| {
                for task in tasks {
                    for index in (task % copies..self.num_blocks()).step_by(copies) {
                        let block = self.block(task / copies, index);
                        let sums = sums[task % copies];
                        // SAFETY: the shapes were checked. Each block writes its own queries' gradients, and each task
                        // its own head of its own copy of the others.
                        unsafe { vectorised!(self.kernels, attend_backward(&block, matrices, sums, workspace)) };
                    }
                }
            });
        });
        let add = |[keys, values]: [Tensor; 2], [more_keys, more_values]: [Tensor; 2]| {
            [keys + more_keys, values + more_values]
        };
        let [d_keys, d_values] = by_copy.into_iter().reduce(add).expect("there is a copy");
        [d_queries, d_keys, d_values]
    }

    /// The width of a node's queries, and of its keys.
    fn widths(&self) -> (usize, usize) {
        (self.kv_heads * self.group * self.head_dim, self.kv_heads * self.head_dim)
    }

    fn matrices<const N: usize>(&self, tensors: &[Tensor; N], widths: [usize; N]) -> [Matrix; N] {
        let matrices = tensors.each_ref().map(Matrix::of);
        let fits =
            |(matrix, width): (&Matrix, usize)| (matrix.rows, matrix.columns) == (self.subtree_ends.len(), width);
        assert!(matrices.iter().zip(widths).all(fits), "these do not fit the tree and its heads: {tensors:?}");
        matrices
    }

    fn block_width(&self) -> usize {
        self.kernels.tile().1
    }

    fn num_blocks(&self) -> usize {
        (self.subtree_ends.len() * self.group).div_ceil(self.block_width())
    }

    fn block(&self, kv_head: usize, index: usize) -> Block<'a> {
        let first = index * self.block_width();
        let queries = first..(first + self.block_width()).min(self.subtree_ends.len() * self.group);
        let Self { subtree_ends, window, group, head_dim, .. } = *self;
        Block { subtree_ends, window, kv_head, group, head_dim, queries }
    }

    /// The backward pass's, which is the larger: five [W, D], three [C, D] and two [C, W].
    fn workspace_len(&self) -> usize {
        let width = self.block_width();
        let padded_dim = self.head_dim.next_multiple_of(self.kernels.lanes());
        (5 * width + 3 * block::CHUNK_KEYS) * padded_dim + 2 * block::CHUNK_KEYS * width
    }
}

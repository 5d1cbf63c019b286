//! Attention over a token tree, in which a node sees itself and its ancestors, or the nearest of them.
//!
//! A CPU's own kernel takes the whole tree at once, and flash attention on a GPU takes it in a few calls. Every other
//! kernel takes one piece at a time. In each case the cost is that of the pairs that are visible, and not the square of
//! the batch.
//!
//! Shapes: N nodes, Q query heads, D head size.

mod flash;
mod flash_plan;
mod kernel;
mod parts;
mod window_blocks;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use tch::{Device, Kind, Tensor};
use tidepool_model::Heads;
use tidepool_torch::CpuTreeAttention;

pub(crate) use flash::scratch_bytes as flash_scratch_bytes;
use flash_plan::FlashPlan;
pub use kernel::AttentionKernel;
pub(crate) use parts::MOST_MASKED_NODES;
use parts::Parts;
pub(crate) use window_blocks::MASK_BYTES_PER_NODE as WINDOW_MASK_BYTES_PER_NODE;
use window_blocks::WindowBlocks;

use crate::token_tree::TokenTree;

/// How the nodes of one tree attend to each other, in every layer.
#[derive(Debug)]
pub struct TreeAttention {
    parts: Parts,
    subtree_ends: Vec<usize>,
    positions: Vec<usize>,
    /// The tokens of its longest sequence.
    depth: usize,
    /// By window. Each is made at its first use, since a plan or a CPU has none.
    flash_plans: Mutex<HashMap<Option<usize>, Arc<FlashPlan>>>,
}

/// One layer's attention over a tree.
#[derive(Debug)]
pub struct LayerAttention<'a> {
    tree: &'a TreeAttention,
    kernel: AttentionKernel,
    /// None also if no sequence is longer than the layer's window.
    window: Option<usize>,
    masks: Vec<Tensor>,
}

impl TreeAttention {
    /// Prepares attention over `tree`.
    pub fn new(tree: &TokenTree) -> Self {
        Self {
            parts: Parts::new(tree),
            subtree_ends: tree.subtree_ends.clone(),
            positions: tree.positions.clone(),
            depth: tree.positions.iter().max().map_or(0, |deepest| deepest + 1),
            flash_plans: Mutex::default(),
        }
    }

    /// About how many query-key pairs a layer with this `window` computes, visible or not.
    pub fn pairs(&self, window: Option<usize>) -> usize {
        self.parts.pairs().min(window.map_or(usize::MAX, |window| window * self.positions.len()))
    }

    /// How many elements the [masks](Self::masks) have.
    pub fn mask_elements(&self) -> usize {
        self.parts.mask_elements()
    }

    /// The additive masks that kernels other than flash attention need. They serve every layer.
    pub fn masks(&self, kind: Kind, device: Device) -> Vec<Tensor> {
        self.parts.masks(&self.subtree_ends, kind, device)
    }

    /// The attention of a layer that runs `kernel`, and has a sliding `window` or none.
    pub fn of_layer(&self, kernel: AttentionKernel, window: Option<usize>, masks: Vec<Tensor>) -> LayerAttention<'_> {
        LayerAttention { tree: self, kernel, window: window.filter(|&window| window < self.depth), masks }
    }

    /// How many calls flash attention takes for it with no window, in each direction.
    pub fn flash_calls(&self) -> usize {
        let plan = self.flash_plan(None);
        plan.causal.len() + plan.shared.len()
    }

    fn flash_plan(&self, window: Option<usize>) -> Arc<FlashPlan> {
        let mut plans = self.flash_plans.lock().unwrap_or_else(PoisonError::into_inner);
        plans.entry(window).or_insert_with(|| Arc::new(FlashPlan::new(&self.subtree_ends, window))).clone()
    }
}

impl LayerAttention<'_> {
    /// The output [N, Q, D], and each query's log-sum-exp in the kernel's own layout.
    pub fn forward(&self, heads: &Heads) -> (Tensor, Tensor) {
        if self.kernel.is_flash() {
            self.tree.flash_plan(self.window).forward(heads)
        } else if let Some(whole) = self.on_cpu(heads) {
            whole.forward(tensors(heads))
        } else if let Some(blocks) = self.window_blocks() {
            blocks.forward(self.kernel, heads)
        } else {
            self.tree.parts.forward(self.kernel, &self.masks, heads)
        }
    }

    /// Those log-sum-exps as [N, Q].
    pub fn by_query(&self, log_totals: &Tensor) -> Tensor {
        if self.kernel.is_flash() { log_totals.tr() } else { log_totals.shallow_clone() }
    }

    /// The gradients of `heads`, given the two results of [`forward`](Self::forward) and the gradient of the first.
    pub fn backward(&self, heads: &Heads, output: &Tensor, log_totals: &Tensor, d_output: &Tensor) -> Heads {
        let results = [output, log_totals, d_output];
        if self.kernel.is_flash() {
            self.tree.flash_plan(self.window).backward(heads, output, log_totals, d_output)
        } else if let Some(whole) = self.on_cpu(heads) {
            let [queries, keys, values] = whole.backward(tensors(heads), results);
            Heads { queries, keys, values }
        } else if let Some(blocks) = self.window_blocks() {
            blocks.backward(self.kernel, heads, results)
        } else {
            self.tree.parts.backward(self.kernel, &self.masks, heads, results)
        }
    }

    /// The CPU's own kernel, if it is asked for and takes these heads.
    fn on_cpu(&self, heads: &Heads) -> Option<CpuTreeAttention<'_>> {
        let is_wanted = matches!(self.kernel, AttentionKernel::CpuTree);
        let kernel = is_wanted.then(|| CpuTreeAttention::new(&self.tree.subtree_ends, tensors(heads)))??;
        Some(self.window.map_or(kernel, |window| kernel.with_window(window, &self.tree.positions)))
    }

    fn window_blocks(&self) -> Option<WindowBlocks<'_>> {
        Some(WindowBlocks {
            subtree_ends: &self.tree.subtree_ends,
            positions: &self.tree.positions,
            window: self.window?,
        })
    }
}

fn tensors(heads: &Heads) -> [&Tensor; 3] {
    [&heads.queries, &heads.keys, &heads.values]
}

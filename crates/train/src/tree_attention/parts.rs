//! Attention over a tree with no window, for kernels that take one piece at a time.
//!
//! The keys are divided into parts. Each is attended to by the nodes at and below it, and the results are merged by
//! their log-sum-exp.
//!
//! Shapes: N nodes, Q query heads, D head size.

use std::ops::Range;

use tch::{Device, Kind, Tensor};
use tidepool_model::Heads;
use tidepool_torch::indices;

use super::kernel::{AttentionKernel, by_head, zero_gradients};
use crate::token_tree::TokenTree;

/// Neighbouring subtrees up to this size are one masked part, because a call for each branch would cost more.
pub(crate) const MOST_MASKED_NODES: usize = 128;

/// The parts of one tree's attention.
#[derive(Debug, Clone)]
pub(super) struct Parts(Vec<Part>);

#[derive(Debug, Clone)]
struct Part {
    keys: Range<usize>,
    /// The queries are the nodes from the first key up to this one.
    query_end: usize,
    /// Whether the keys have ancestors, whose parts have then been attended to already.
    has_ancestors: bool,
    /// Whether the keys are whole subtrees, which need a mask. Otherwise they are an unbranched chain, and causal.
    is_masked: bool,
}

impl Parts {
    /// Divides `tree` into parts.
    pub fn new(tree: &TokenTree) -> Self {
        let ends = &tree.subtree_ends;
        let positions = &tree.positions;
        let mut parts = Vec::new();
        let mut start = 0;
        while start < ends.len() {
            let has_ancestors = positions[start] > 0;
            let mut end = start;
            while end < ends.len() && positions[end] == positions[start] && ends[end] - start <= MOST_MASKED_NODES {
                end = ends[end];
            }
            let is_masked = end > start;
            if !is_masked {
                end += ends[start..].iter().take_while(|&&other| other == ends[start]).count();
            }
            parts.push(Part { keys: start..end, query_end: end.max(ends[start]), has_ancestors, is_masked });
            start = end;
        }
        Self(parts)
    }

    /// How many query-key pairs the parts span, visible or not.
    pub fn pairs(&self) -> usize {
        self.0.iter().map(|part| part.keys.len() * (part.query_end - part.keys.start)).sum()
    }

    /// How many elements the masks have.
    pub fn mask_elements(&self) -> usize {
        self.0.iter().filter(|part| part.is_masked).map(|part| part.keys.len().pow(2)).sum()
    }

    /// The additive masks of the parts that need one. They serve every layer.
    pub fn masks(&self, subtree_ends: &[usize], kind: Kind, device: Device) -> Vec<Tensor> {
        let mask = |Part { keys, .. }: &Part| {
            let nodes = indices(keys.clone(), device);
            let ends = indices(subtree_ends[keys.clone()].iter().copied(), device);
            let queries = nodes.unsqueeze(1);
            let hidden = queries.lt_tensor(&nodes).logical_or(&queries.ge_tensor(&ends));
            Tensor::zeros(hidden.size(), (kind, device)).masked_fill(&hidden, f64::NEG_INFINITY)
        };
        self.0.iter().filter(|part| part.is_masked).map(mask).collect()
    }

    /// The output [N, Q, D], and each query's log-sum-exp [N, Q].
    pub fn forward(&self, kernel: AttentionKernel, masks: &[Tensor], heads: &Heads) -> (Tensor, Tensor) {
        let options = (Kind::Float, heads.queries.device());
        let output = Tensor::empty(heads.queries.size(), options);
        let log_totals = Tensor::empty(&heads.queries.size()[..2], options);
        for (part, mask) in self.with_masks(masks) {
            let (part_output, part_totals) = kernel.forward(&part.inputs(heads), mask);
            let mut merged = part.queries_of(&output);
            let mut merged_totals = part.queries_of(&log_totals);
            if part.has_ancestors {
                let share = (&part_totals - &merged_totals).sigmoid().unsqueeze(-1);
                let _ = merged.lerp_tensor_(&part_output.to_kind(Kind::Float), &share);
                merged_totals.copy_(&merged_totals.logaddexp(&part_totals));
            } else {
                merged.copy_(&part_output);
                merged_totals.copy_(&part_totals);
            }
        }
        (output.to_kind(heads.queries.kind()), log_totals)
    }

    /// The gradients of `heads`, given the `results`: the output, its log-sum-exps and its gradient.
    pub fn backward(&self, kernel: AttentionKernel, masks: &[Tensor], heads: &Heads, results: [&Tensor; 3]) -> Heads {
        let gradient = zero_gradients(heads);
        for (part, mask) in self.with_masks(masks) {
            // Given the merged output and totals, a part's own backward pass is its exact share of the whole.
            let merged = results.map(|tensor| part.queries_of(tensor));
            let shares = kernel.backward(&part.inputs(heads), mask, &merged);
            for (mut total, share) in part.inputs(&gradient).into_iter().zip(shares) {
                total += share;
            }
        }
        gradient
    }

    fn with_masks<'a>(&'a self, masks: &'a [Tensor]) -> impl Iterator<Item = (&'a Part, Option<&'a Tensor>)> {
        let mut masks = masks.iter();
        self.0.iter().map(move |part| (part, part.is_masked.then(|| masks.next().expect("one for each masked part"))))
    }
}

impl Part {
    fn queries_of(&self, nodes: &Tensor) -> Tensor {
        by_head(nodes, self.keys.start..self.query_end)
    }

    fn inputs(&self, heads: &Heads) -> [Tensor; 3] {
        [
            self.queries_of(&heads.queries),
            by_head(&heads.keys, self.keys.clone()),
            by_head(&heads.values, self.keys.clone()),
        ]
    }
}

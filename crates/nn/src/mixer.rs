//! Where a layer meets the rest of its sequence.
//!
//! Every other operation takes each token alone. A mixer looks across tokens, and so it needs what only its caller has:
//! the tree of tokens in training, and the KV cache or the recurrent state in generation.
//!
//! Shapes: N tokens, Q query heads, D head size, X channels, W the width of a convolution.

use anyhow::Result;
use tch::Tensor;
use tidepool_kernels::{CachePages, Heads, RecurrenceRule, ScanInputs, TokenRuns};

use crate::encoder::PatchContext;
use crate::rope::{Rope, Rotary};

/// The sizes of one layer's attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct AttentionShape {
    /// The number of query heads.
    pub heads: i64,
    /// The number of key-value heads.
    pub kv_heads: i64,
    /// The size of a head.
    pub head_dim: i64,
    /// With a sliding window, how many tokens a token sees, itself included.
    pub window: Option<usize>,
    /// In latent attention, the width of the one vector that is cached for each token.
    pub cached_width: Option<i64>,
}

impl AttentionShape {
    /// The heads that each of `ranks` computes.
    pub(crate) fn split_among(self, ranks: usize) -> Self {
        Self { heads: self.heads / ranks as i64, kv_heads: self.kv_heads / ranks as i64, ..self }
    }

    /// The attention that generation computes. In latent attention, every query head attends to the one cached vector.
    #[must_use]
    pub fn as_cached(self) -> Self {
        self.cached_width.map_or(self, |head_dim| Self { kv_heads: 1, head_dim, ..self })
    }

    /// How many tensors its cache has: keys and values, or one that is both.
    pub fn cached_parts(&self) -> i64 {
        if self.cached_width.is_some() { 1 } else { 2 }
    }

    /// How many keys the token at `position` sees.
    pub fn keys_seen_at(&self, position: usize) -> usize {
        (position + 1).min(self.window.unwrap_or(usize::MAX))
    }

    /// The arithmetic of a forward pass, for `pairs` of a query and a key that it sees.
    pub fn flops(&self, pairs: usize) -> u64 {
        4 * (self.heads * self.head_dim) as u64 * pairs as u64
    }
}

/// What the callers of a layer must know of its attention.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Mixer {
    /// Its heads on all ranks together, and its window. They decide its cache.
    pub shape: AttentionShape,
    /// How it rotates queries and keys.
    pub rope: Rope,
}

/// What a caller gives a layer's mixer.
#[derive(Clone, Copy, Default)]
pub enum Mixing<'a> {
    /// Nothing, for a graph that has no mixer.
    #[default]
    None,
    /// The tokens are a tree, in which each sees its ancestors.
    Tree(&'a Rotary, &'a dyn TreeMixer),
    /// The tokens continue sequences whose keys and values are cached.
    Cache(&'a Rotary, LayerCache<'a>),
    /// The tokens are a tree, and the layer is recurrent.
    RecurrentTree(&'a dyn TreeRecurrence),
    /// The tokens continue sequences whose recurrent states are cached.
    States(LayerStates<'a>),
    /// The rows are the patches of images, in an encoder.
    Patches(&'a PatchContext),
}

/// Attention over a tree of tokens, in both directions.
pub trait TreeMixer {
    /// The output [N, Q, D], and each query's log-sum-exp in any layout.
    fn forward(&self, heads: &Heads) -> Result<(Tensor, Tensor)>;

    /// Those log-sum-exps as [N, Q].
    fn by_query(&self, log_totals: &Tensor) -> Result<Tensor>;

    /// The gradients of `heads`, given the two results of [`forward`](Self::forward) and the gradient of the first.
    fn backward(&self, heads: &Heads, output: &Tensor, log_totals: &Tensor, d_output: &Tensor) -> Result<Heads>;
}

/// One layer's KV cache in one pass of generation.
#[derive(Clone, Copy)]
pub struct LayerCache<'a> {
    /// Where the pass's keys and values are to be written.
    pub pages: CachePages<'a>,
    /// Attends queries [N, Q, D] to the cache, once they have been. It also takes any f32 sinks \[Q\].
    pub attend: &'a dyn Fn(&Tensor, Option<&Tensor>) -> Tensor,
}

/// The two parts of a recurrent layer that look across a tree of tokens, in both directions. Every result is f32.
pub trait TreeRecurrence {
    /// The causal convolution of `input` [N, X] with `taps` [X, W].
    fn convolve(&self, input: &Tensor, taps: &Tensor) -> Result<Tensor>;

    /// The gradients of `input` and of `taps`, given that of their convolution.
    fn convolve_backward(&self, input: &Tensor, taps: &Tensor, d_output: &Tensor) -> Result<(Tensor, Tensor)>;

    /// The output of the recurrence, which has the shape of its values.
    fn scan(&self, rule: RecurrenceRule, inputs: &ScanInputs) -> Result<Tensor>;

    /// The gradients of `inputs`, given that of the output.
    fn scan_backward(&self, rule: RecurrenceRule, inputs: &ScanInputs, d_output: &Tensor) -> Result<ScanInputs>;
}

/// One recurrent layer's cache in one pass of generation.
///
/// The pass's first rows are each the one new token of a sequence. Any others are longer runs.
#[derive(Clone, Copy)]
pub struct LayerStates<'a> {
    /// For each slot, the last inputs of the convolution.
    pub histories: &'a Tensor,
    /// For each slot, the state of every head.
    pub states: &'a Tensor,
    /// The slot of each of the first rows.
    pub step_slots: &'a Tensor,
    /// The other rows.
    pub runs: Option<&'a TokenRuns>,
}

impl LayerStates<'_> {
    /// Joins what `of_steps` and `of_runs` make of their rows of `inputs`.
    pub(crate) fn map_rows<const COUNT: usize>(
        &self,
        inputs: [&Tensor; COUNT],
        of_steps: impl FnOnce([Tensor; COUNT]) -> Tensor,
        of_runs: impl FnOnce([Tensor; COUNT], &TokenRuns) -> Tensor,
    ) -> Tensor {
        let num_steps = self.step_slots.size()[0];
        let stepped = (num_steps > 0).then(|| of_steps(inputs.map(|input| input.narrow(0, 0, num_steps))));
        let scanned = self.runs.map(|runs| of_runs(inputs.map(|input| input.slice(0, num_steps, None, 1)), runs));
        let mut parts = Vec::from_iter(stepped.into_iter().chain(scanned));
        if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 0) }
    }
}

//! libtorch's flash attention over segments of different lengths, which lie end to end.
//!
//! Its twin is whatever the caller does without it, since the ways of cutting attention into segments differ.
//!
//! Shapes: M queries, N keys, B segments, Q query heads, K key-value heads, D head size.

use std::ops::RangeInclusive;

use tch::{Device, Kind, Tensor};
use tidepool_torch::upload;

use crate::cuda::FlashCall;
use crate::kernel::{Kernel, Kernels};
use crate::rotate::Heads;

const MOST_HEAD_DIM: i64 = 256;
/// Cards of compute capability 8.6 to 8.9, 12.0 and 12.1 have no backward pass for heads of these sizes.
const HEAD_DIMS_WITHOUT_BACKWARD: RangeInclusive<i64> = 193..=224;

/// Which of its segment's keys a query sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    /// Every key.
    Full,
    /// The keys up to its own, where the last query is level with the last key.
    Causal,
    /// As for `Causal`, but only this many keys: its own and the nearest before it.
    Window(usize),
}

impl Visibility {
    /// Causal attention, with a sliding `window` if there is one.
    pub fn causal_within(window: Option<usize>) -> Self {
        window.map_or(Self::Causal, Self::Window)
    }

    /// How many keys before its own a query sees, if that is limited.
    pub(crate) fn keys_before(self) -> Option<i64> {
        match self {
            Self::Window(length) => Some(length as i64 - 1),
            Self::Full | Self::Causal => None,
        }
    }
}

/// How the queries and keys of one call are divided.
#[derive(Debug)]
pub struct FlashSegments {
    /// \[B + 1\] Where each segment's queries start, in i32.
    pub query_starts: Tensor,
    /// \[B + 1\] Where each segment's keys start, in i32.
    pub key_starts: Tensor,
    /// No segment has more queries than this.
    pub most_queries: i64,
    /// No segment has more keys than this.
    pub most_keys: i64,
    /// What a query sees.
    pub visibility: Visibility,
}

/// Whether flash attention may be used for heads of this type and size.
pub fn flash_takes(kernels: Kernels, kind: Kind, head_dim: i64) -> bool {
    let takes_size = head_dim % 8 == 0 && head_dim <= MOST_HEAD_DIM && !HEAD_DIMS_WITHOUT_BACKWARD.contains(&head_dim);
    kernels.has(Kernel::FlashAttention) && kind != Kind::Float && takes_size
}

impl FlashSegments {
    /// From each segment's numbers of queries and of keys, neither of which is 0.
    pub fn new(lengths: &[(usize, usize)], visibility: Visibility, device: Device) -> Self {
        let starts = |length: fn(&(usize, usize)) -> usize| {
            let ends = lengths.iter().scan(0, |end, segment| {
                *end += length(segment) as i32;
                Some(*end)
            });
            upload(&Tensor::from_slice(&Vec::from_iter([0].into_iter().chain(ends))), device)
        };
        Self::with_starts(lengths, visibility, starts(|segment| segment.0), starts(|segment| segment.1))
    }

    /// From the segments' lengths, and from tables of their starts that are already on the device.
    pub fn with_starts(
        lengths: &[(usize, usize)],
        visibility: Visibility,
        query_starts: Tensor,
        key_starts: Tensor,
    ) -> Self {
        // Told that no segment has more than one query, flash attention lays its results out differently.
        let most_queries = lengths.iter().map(|&(queries, _)| queries).fold(2, usize::max) as i64;
        let most_keys = lengths.iter().map(|&(_, keys)| keys).max().unwrap_or(0) as i64;
        Self { query_starts, key_starts, most_queries, most_keys, visibility }
    }

    /// The output [M, Q, D] and the f32 log-sum-exps [Q, M], of queries [M, Q, D] and keys and values [N, K, D].
    pub fn forward(&self, heads: &Heads) -> (Tensor, Tensor) {
        let call = FlashCall {
            queries: &heads.queries,
            keys: &heads.keys,
            values: &heads.values,
            query_starts: &self.query_starts,
            key_starts: &self.key_starts,
            most_queries: self.most_queries,
            most_keys: self.most_keys,
            is_causal: self.visibility != Visibility::Full,
            keys_before: self.visibility.keys_before(),
        };
        call.forward()
    }

    /// The gradients of `heads`, given an output, its log-sum-exps and its gradient.
    pub fn backward(&self, heads: &Heads, output: &Tensor, log_totals: &Tensor, d_output: &Tensor) -> Heads {
        // These two are read only for dropout.
        let random_state = Tensor::empty([2], (Kind::Int64, output.device()));
        let unused = Tensor::empty([], (Kind::Int64, output.device()));
        let dropout = 0.0;
        let scale = None;
        let keys_before = self.visibility.keys_before();
        let keys_after = keys_before.map(|_| 0);
        let (queries, keys, values) = Tensor::internal_flash_attention_backward(
            &d_output.contiguous(),
            &heads.queries,
            &heads.keys,
            &heads.values,
            &output.contiguous(),
            &log_totals.contiguous(),
            &self.query_starts,
            &self.key_starts,
            self.most_queries,
            self.most_keys,
            dropout,
            self.visibility != Visibility::Full,
            &random_state,
            &unused,
            scale,
            keys_before,
            keys_after,
        );
        Heads { queries, keys, values }
    }
}

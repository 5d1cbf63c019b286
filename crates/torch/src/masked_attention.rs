//! Forward-only attention under one mask, which serves every layer.
//!
//! Shapes: B batch, M queries, N keys, Q query heads, K key-value heads, D head size.

use std::cell::OnceCell;

use tch::Tensor;

use crate::efficient_attention::{EfficientAttention, full_with_aligned_rows};

/// Attention of queries to the keys that a mask shows them.
#[derive(Debug)]
pub struct MaskedAttention {
    visible: Tensor,
    /// The mask as the CUDA kernel takes it, made at its first use.
    additive: OnceCell<Tensor>,
}

impl MaskedAttention {
    /// `visible` is boolean, broadcasts to [B, Q, M, N], and shows each query at least one key.
    pub fn new(visible: Tensor) -> Self {
        Self { visible, additive: OnceCell::new() }
    }

    /// Attends `queries` [B, Q, M, D] to `keys` and `values` [B, K, N, D], giving [B, Q, M, D].
    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
        // Left to choose on CUDA, libtorch takes either its unfused kernel, for a mask with grouped heads, or cuDNN,
        // which would build a plan for every length of context.
        if queries.device().is_cuda() && EfficientAttention::takes(queries) {
            return self.attend_with(EfficientAttention::CUDA, queries, keys, values);
        }
        let is_grouped = queries.size()[1] != keys.size()[1];
        Tensor::scaled_dot_product_attention(queries, keys, values, Some(&self.visible), 0.0, false, None, is_grouped)
    }

    /// What [`attend`](Self::attend) does on CUDA, with the given `kernel`.
    pub fn attend_with(&self, kernel: EfficientAttention, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
        let mask = self.additive.get_or_init(|| {
            let mut hidden =
                full_with_aligned_rows(&self.visible.size(), f64::NEG_INFINITY, queries.kind(), queries.device());
            hidden.masked_fill_(&self.visible, 0)
        });
        kernel.forward([queries, keys, values], Some(mask)).0
    }
}

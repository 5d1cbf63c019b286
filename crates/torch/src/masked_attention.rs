//! Forward-only attention under one mask, which serves every layer.
//!
//! Shapes: B batch, M queries, N keys, Q query heads, K key-value heads, D head size.

use std::cell::OnceCell;

use tch::{Kind, Tensor};

use crate::efficient_attention::{EfficientAttention, full_with_aligned_rows};
use crate::sinks::with_sinks;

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
    ///
    /// Any `sinks` broadcast to [B, Q, M].
    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, sinks: Option<&Tensor>) -> Tensor {
        let is_on_gpu = queries.device().is_cuda();
        // Left to choose on CUDA, libtorch takes either its unfused kernel, for a mask with grouped heads, or cuDNN,
        // which would build a plan for every length of context.
        if is_on_gpu && EfficientAttention::takes(queries) {
            return self.attend_with(EfficientAttention::CUDA, [queries, keys, values], sinks);
        }
        if sinks.is_some() && !is_on_gpu {
            let mask = Some(self.additive_mask(queries));
            let (output, log_totals) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu(
                queries, keys, values, 0.0, false, mask, None,
            );
            return with_sinks(output, &log_totals, sinks);
        }
        let is_grouped = queries.size()[1] != keys.size()[1];
        let visible = Some(&self.visible);
        let output = Tensor::scaled_dot_product_attention(queries, keys, values, visible, 0.0, false, None, is_grouped);
        if sinks.is_some() { with_sinks(output, &self.log_totals(queries, keys), sinks) } else { output }
    }

    /// What [`attend`](Self::attend) does on CUDA, with the given `kernel`. `inputs` are the queries, keys and values.
    pub fn attend_with(&self, kernel: EfficientAttention, inputs: [&Tensor; 3], sinks: Option<&Tensor>) -> Tensor {
        let mask = self.additive.get_or_init(|| self.additive_mask(inputs[0]));
        let (output, log_totals) = kernel.forward(inputs, Some(mask));
        with_sinks(output, &log_totals, sinks)
    }

    fn additive_mask(&self, queries: &Tensor) -> Tensor {
        full_with_aligned_rows(&self.visible.size(), f64::NEG_INFINITY, queries.kind(), queries.device())
            .masked_fill_(&self.visible, 0)
    }

    /// Each query's log-sum-exp [B, Q, M], where no fused kernel gives it.
    fn log_totals(&self, queries: &Tensor, keys: &Tensor) -> Tensor {
        let by_group = queries.to_kind(Kind::Float).unflatten(1, [keys.size()[1], -1]);
        let products = by_group.matmul(&keys.to_kind(Kind::Float).unsqueeze(2).mt()).flatten(1, 2);
        let scores = products / (queries.size()[3] as f64).sqrt();
        scores.masked_fill(&self.visible.logical_not(), f64::NEG_INFINITY).logsumexp(-1, false)
    }
}

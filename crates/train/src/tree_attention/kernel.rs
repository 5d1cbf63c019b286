//! The attention of one part of a tree, forward and backward.
//!
//! Inputs are queries, keys and values, each [1, heads, nodes, head size], with K key-value heads. With no mask,
//! attention is causal, with the first query level with the first key.

use std::ops::Range;

use tch::{Kind, Tensor};
use tidepool_kernels::flash_takes;
use tidepool_model::{AttentionShape, Heads, Network};
use tidepool_torch::EfficientAttention;

/// An implementation of attention that also gives each query's log-sum-exp.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum AttentionKernel {
    /// Ours for CPUs, which takes the whole tree at once. What is not f32 goes to [`CpuFlash`](Self::CpuFlash).
    CpuTree,
    /// libtorch's flash attention for CPUs.
    CpuFlash,
    /// libtorch's flash attention for CUDA, which takes the whole tree in a few calls, and needs no masks.
    Flash,
    /// libtorch's memory-efficient attention for CUDA. What it cannot take goes to [`Generic`](Self::Generic).
    Efficient(EfficientAttention),
    /// Matrix products in f32, which run anywhere and hold one part's scores.
    Generic,
}

impl AttentionKernel {
    /// The best one for a layer of `network` whose attention has `shape`.
    pub fn best_for(network: &Network, shape: AttentionShape) -> Self {
        if !network.is_on_gpu {
            Self::CpuTree
        } else if flash_takes(network.kernels, network.kind, shape.head_dim) {
            Self::Flash
        } else {
            Self::Efficient(EfficientAttention::CUDA)
        }
    }

    pub(crate) fn is_flash(self) -> bool {
        matches!(self, Self::Flash)
    }

    /// The output and the log-sum-exp.
    pub(super) fn forward(self, inputs: &[Tensor; 3], mask: Option<&Tensor>) -> (Tensor, Tensor) {
        let [queries, keys, values] = inputs;
        match self {
            Self::CpuTree | Self::CpuFlash => Tensor::internal_scaled_dot_product_flash_attention_for_cpu(
                queries,
                keys,
                values,
                0.0,
                mask.is_none(),
                mask,
                None,
            ),
            Self::Efficient(attention) if EfficientAttention::takes(queries) => {
                attention.forward(inputs.each_ref(), mask)
            }
            Self::Efficient(_) | Self::Generic => generic_forward(inputs, mask),
            Self::Flash => unreachable!("flash attention takes no parts"),
        }
    }

    /// The gradients of the inputs, given the `merged` output, log-sum-exp and gradient of the output.
    pub(super) fn backward(self, inputs: &[Tensor; 3], mask: Option<&Tensor>, merged: &[Tensor; 3]) -> [Tensor; 3] {
        let [queries, keys, values] = inputs;
        let [output, log_totals, d_output] = merged;
        match self {
            Self::CpuTree | Self::CpuFlash => Tensor::internal_scaled_dot_product_flash_attention_for_cpu_backward(
                d_output,
                queries,
                keys,
                values,
                output,
                log_totals,
                0.0,
                mask.is_none(),
                mask,
                None,
            )
            .into(),
            Self::Efficient(attention) if EfficientAttention::takes(queries) => {
                attention.backward(inputs.each_ref(), mask, merged.each_ref())
            }
            Self::Efficient(_) | Self::Generic => generic_backward(inputs, mask, merged),
            Self::Flash => unreachable!("flash attention takes no parts"),
        }
    }
}

/// Views the nodes `range` of [nodes, heads, ...] as the kernels take them, which is [1, heads, nodes, ...].
pub(super) fn by_head(nodes: &Tensor, range: Range<usize>) -> Tensor {
    nodes.narrow(0, range.start as i64, range.len() as i64).transpose(0, 1).unsqueeze(0)
}

/// The f32 gradients of `heads`, before any piece has added to them.
pub(super) fn zero_gradients(heads: &Heads) -> Heads {
    let zeros = |like: &Tensor| Tensor::zeros(like.size(), (Kind::Float, like.device()));
    Heads { queries: zeros(&heads.queries), keys: zeros(&heads.keys), values: zeros(&heads.values) }
}

fn generic_forward(inputs: &[Tensor; 3], mask: Option<&Tensor>) -> (Tensor, Tensor) {
    let [queries, keys, values] = inputs.each_ref().map(|heads| by_group(heads, inputs));
    let scores = scores(&queries, &keys, mask);
    (scores.softmax(-1, Kind::Float).matmul(&values).flatten(1, 2), scores.logsumexp(-1, false).flatten(1, 2))
}

fn generic_backward(inputs: &[Tensor; 3], mask: Option<&Tensor>, merged: &[Tensor; 3]) -> [Tensor; 3] {
    let [[queries, keys, values], [output, log_totals, d_output]] =
        [inputs, merged].map(|tensors| tensors.each_ref().map(|heads| by_group(heads, inputs)));
    let weights = (scores(&queries, &keys, mask) - log_totals.unsqueeze(-1)).exp();
    let d_weights = d_output.matmul(&values.mt()) - (&d_output * output).sum_dim_intlist(-1, true, Kind::Float);
    let d_scores = &weights * d_weights * scale(&queries);
    let over_group = |heads: Tensor| heads.sum_dim_intlist(2, false, Kind::Float);
    [
        d_scores.matmul(&keys).flatten(1, 2),
        over_group(d_scores.mt().matmul(&queries)),
        over_group(weights.mt().matmul(&d_output)),
    ]
}

/// Splits the head axis into [K, heads that share a key], in f32.
fn by_group(heads: &Tensor, [_, keys, _]: &[Tensor; 3]) -> Tensor {
    heads.unflatten(1, [keys.size()[1], -1]).to_kind(Kind::Float)
}

fn scores(queries: &Tensor, keys: &Tensor, mask: Option<&Tensor>) -> Tensor {
    let scores = queries.matmul(&keys.mt()) * scale(queries);
    match mask {
        Some(mask) => scores + mask,
        None => Tensor::full(&scores.size()[3..], f64::NEG_INFINITY, (Kind::Float, scores.device())).triu(1) + scores,
    }
}

fn scale(queries: &Tensor) -> f64 {
    (queries.size()[4] as f64).powf(-0.5)
}

//! libtorch's memory-efficient attention for CUDA, and the layouts that it needs.
//!
//! It is the one fused kernel that takes f32 and a bias. Unlike cuDNN's, it builds no plan for each new shape.
//!
//! Shapes: B batch, M queries, N keys, Q query heads, K key-value heads, D head size.

use std::fmt::Debug;

use tch::{Device, Kind, Tensor};

use crate::hardware::has_fast_bf16;

/// Every row that the operators read starts at a multiple of this.
const ALIGNMENT_BYTES: usize = 16;
/// Each head's log-sum-exps are padded with infinity to a multiple of this, and are read in whole blocks.
const LOG_TOTALS_BLOCK: i64 = 32;
/// libtorch's `custom_mask_type`s.
const NOT_CAUSAL: i64 = 0;
const CAUSAL_FROM_TOP_LEFT: i64 = 1;

/// The bare operators. They are a trait so that all around them can be tested without a GPU.
///
/// `inputs` are queries [B, M, Q, D], and keys and values [B, N, Q, D]. `bias` is [B, Q, M, N], of the same type.
/// All have aligned rows. With no bias, attention is causal, with the first query level with the first key.
pub trait EfficientOperators: Debug + Sync {
    /// The output [B, M, Q, D], and the f32 log-sum-exps [B, Q, M padded].
    fn forward(&self, inputs: &[Tensor; 3], bias: Option<&Tensor>) -> (Tensor, Tensor);

    /// The gradients of `inputs`. `results` are the two of `forward`, both contiguous, then the output's gradient.
    fn backward(&self, inputs: &[Tensor; 3], bias: Option<&Tensor>, results: [&Tensor; 3]) -> [Tensor; 3];
}

/// Grouped-query attention through [`EfficientOperators`]. It never waits for the device or copies from the host.
///
/// `inputs` are queries [B, Q, M, D], and keys and values [B, K, N, D]. `mask` is additive and broadcasts to
/// [B, Q, M, N]. With none, attention is causal, with the first query level with the first key.
#[derive(Debug, Clone, Copy)]
pub struct EfficientAttention(pub &'static dyn EfficientOperators);

impl EfficientAttention {
    /// Attention through libtorch's CUDA operators.
    pub const CUDA: Self = Self(&CudaOperators);

    /// Whether there is a kernel for the head size and type of `queries`.
    pub fn takes(queries: &Tensor) -> bool {
        let kind = queries.kind();
        let device = queries.device();
        let lacks_type = kind == Kind::BFloat16 && device.is_cuda() && !has_fast_bf16(device);
        queries.size()[3] % alignment(queries) == 0 && !lacks_type
    }

    /// The output [B, Q, M, D] and the log-sum-exps [B, Q, M].
    pub fn forward(self, inputs: [&Tensor; 3], mask: Option<&Tensor>) -> (Tensor, Tensor) {
        let (output, log_totals) = self.0.forward(&by_token(inputs), mask.map(|mask| bias(mask, inputs)).as_ref());
        (output.transpose(1, 2), log_totals.narrow(2, 0, inputs[0].size()[2]))
    }

    /// The gradients of `inputs`, given an output, its log-sum-exps and its gradient.
    pub fn backward(
        self,
        inputs: [&Tensor; 3],
        mask: Option<&Tensor>,
        [output, log_totals, d_output]: [&Tensor; 3],
    ) -> [Tensor; 3] {
        // The operator assumes this layout of the output, and does not check it.
        let [output, d_output] = [output, d_output].map(|heads| heads.transpose(1, 2).contiguous());
        let log_totals = pad_rows(log_totals, LOG_TOTALS_BLOCK, f64::INFINITY);
        let bias = mask.map(|mask| bias(mask, inputs));
        let [d_queries, d_keys, d_values] =
            self.0.backward(&by_token(inputs), bias.as_ref(), [&output, &log_totals, &d_output]);
        let over_group =
            |heads: Tensor| heads.unflatten(2, [inputs[1].size()[1], -1]).sum_dim_intlist(3, false, Kind::Float);
        [d_queries, over_group(d_keys), over_group(d_values)].map(|gradient| gradient.transpose(1, 2))
    }
}

/// Puts tokens before heads, and gives each query head its own key and value.
fn by_token(inputs: [&Tensor; 3]) -> [Tensor; 3] {
    inputs.map(|heads| {
        let group = inputs[0].size()[1] / heads.size()[1];
        let heads = heads.transpose(1, 2);
        let heads = if group == 1 {
            heads
        } else {
            heads.unsqueeze(3).expand([-1, -1, -1, group, -1], false).contiguous().flatten(2, 3)
        };
        with_aligned_rows(&heads)
    })
}

fn bias(mask: &Tensor, [queries, keys, _]: [&Tensor; 3]) -> Tensor {
    let mut shape = queries.size();
    shape[3] = keys.size()[2];
    with_aligned_rows(mask).expand(shape, false)
}

/// `tensor` itself if the operators can read it, or else a copy with gaps between its rows.
fn with_aligned_rows(tensor: &Tensor) -> Tensor {
    let strides = tensor.stride();
    let last = tensor.dim() - 1;
    let is_aligned = strides[last] == 1
        && strides[..last].iter().all(|stride| stride % alignment(tensor) == 0)
        && tensor.data_ptr().addr().is_multiple_of(ALIGNMENT_BYTES);
    if is_aligned {
        return tensor.shallow_clone();
    }
    pad_rows(tensor, alignment(tensor), 0.0).narrow(-1, 0, tensor.size()[last])
}

/// A new tensor full of `value`, with gaps between its rows so that the operators can read it without a copy.
pub(crate) fn full_with_aligned_rows(shape: &[i64], value: f64, kind: Kind, device: Device) -> Tensor {
    let (&width, outer) = shape.split_last().expect("it has rows");
    let stride = (width as usize).next_multiple_of(ALIGNMENT_BYTES / kind.elt_size_in_bytes()) as i64;
    Tensor::full([outer, &[stride]].concat(), value, (kind, device)).narrow(-1, 0, width)
}

/// The alignment that the rows of `tensor` need, in elements.
fn alignment(tensor: &Tensor) -> i64 {
    (ALIGNMENT_BYTES / tensor.kind().elt_size_in_bytes()) as i64
}

/// A contiguous copy, whose last axis is filled up to a multiple of `block`.
fn pad_rows(tensor: &Tensor, block: i64, filler: f64) -> Tensor {
    let mut shape = tensor.size();
    let last = tensor.dim() - 1;
    let width = shape[last];
    shape[last] += (-width).rem_euclid(block);
    let padded = Tensor::full(shape, filler, (tensor.kind(), tensor.device()));
    padded.narrow(-1, 0, width).copy_(tensor);
    padded
}

#[derive(Debug)]
struct CudaOperators;

impl EfficientOperators for CudaOperators {
    fn forward(&self, inputs: &[Tensor; 3], bias: Option<&Tensor>) -> (Tensor, Tensor) {
        // tch binds only the wrapper that takes heads before tokens.
        let [queries, keys, values] = inputs.each_ref().map(|heads| heads.transpose(1, 2));
        let with_log_totals = true;
        let dropout = 0.0;
        let is_causal = bias.is_none();
        let (output, log_totals, ..) = Tensor::internal_scaled_dot_product_efficient_attention(
            &queries,
            &keys,
            &values,
            bias,
            with_log_totals,
            dropout,
            is_causal,
            None,
        );
        (output.transpose(1, 2), log_totals)
    }

    fn backward(&self, inputs: &[Tensor; 3], bias: Option<&Tensor>, results: [&Tensor; 3]) -> [Tensor; 3] {
        let [queries, keys, values] = inputs;
        let [output, log_totals, d_output] = results;
        // The random state is read only for dropout.
        let random_state = Tensor::empty([], (Kind::Int64, queries.device()));
        let dropout = 0.0;
        let with_d_bias = false;
        let shares_storage = false;
        let (d_queries, d_keys, d_values, _) = Tensor::internal_efficient_attention_backward(
            d_output,
            queries,
            keys,
            values,
            bias,
            output,
            None,
            None,
            queries.size()[1],
            keys.size()[1],
            log_totals,
            dropout,
            &random_state,
            &random_state,
            if bias.is_some() { NOT_CAUSAL } else { CAUSAL_FROM_TOP_LEFT },
            with_d_bias,
            None,
            None,
            None,
            shares_storage,
        );
        [d_queries, d_keys, d_values]
    }
}

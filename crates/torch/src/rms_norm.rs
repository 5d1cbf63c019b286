//! RMS normalisation of the last axis, in f32.

use tch::{Kind, Tensor};

use crate::host::{Elements, parallel_for};
use crate::rows::for_each_row;
use crate::simd::{CpuKernels, Vector, dot, starts, vectorised};

/// The weight's gradient is summed over runs of this many rows, and then across them, whatever the threads.
const RUN_ROWS: usize = 64;

/// Normalises `input` and scales it by `weight`, whose type the output has.
pub fn rms_norm(input: &Tensor, weight: &Tensor, eps: f64) -> Tensor {
    let Some(kernels) = CpuKernels::for_tensors([input, weight]) else {
        let mut output = input * inverse_rms_generic(input, eps);
        output *= weight;
        return output.to_kind(weight.kind());
    };
    let rows = input.flatten(0, -2);
    let mut output = Tensor::empty(rows.size(), (Kind::Float, input.device()));
    for_each_row(&mut output, [&rows, &weight.expand_as(&rows)], |output, [input, weight]| {
        vectorised!(kernels, forward_row(output, input, weight, eps as f32));
    });
    output.view_as(input)
}

/// The f32 gradient of the input. That of the weight is added to `d_weight`.
pub fn rms_norm_backward(
    input: &Tensor,
    weight: &Tensor,
    eps: f64,
    d_output: &Tensor,
    d_weight: Option<Tensor>,
) -> Tensor {
    let Some(kernels) = CpuKernels::for_tensors([input, weight, d_output]) else {
        return backward_generic(input, weight, eps, d_output, d_weight);
    };
    assert!(input.size() == d_output.size() && input.size().last() == Some(&(weight.numel() as i64)));
    let width = weight.numel();
    let operands = [input, weight, d_output].map(Tensor::contiguous);
    let len = input.numel();
    let num_runs = input.numel().div_ceil(RUN_ROWS * width);
    let d_input = operands[0].empty_like();
    let by_run = Tensor::zeros([num_runs as i64, width as i64], (Kind::Float, input.device()));
    let [inputs, weights, d_outputs] = operands.each_ref().map(Elements::<f32>::of);
    let [d_inputs, d_weights] = [&d_input, &by_run].map(Elements::<f32>::of);
    parallel_for(num_runs, 1, |runs| {
        for run in runs {
            for start in (run * RUN_ROWS * width..len).step_by(width).take(RUN_ROWS) {
                let row = start..start + width;
                // SAFETY: the tensors outlive the loop, and each run writes only its own rows of the two new ones.
                let (given, d_input, d_weight) = unsafe {
                    let given = [&inputs.all()[row.clone()], weights.all(), &d_outputs.all()[row.clone()]];
                    (given, d_inputs.part(row), d_weights.part(run * width..(run + 1) * width))
                };
                vectorised!(kernels, backward_row(d_input, d_weight, given, eps as f32));
            }
        }
    });
    if let Some(mut d_weight) = d_weight {
        d_weight += by_run.sum_dim_intlist(0, false, Kind::Float);
    }
    d_input
}

#[inline(always)]
fn inverse_rms<V: Vector>(input: &[f32], eps: f32) -> f32 {
    (dot::<V>(input, input) / input.len() as f32 + eps).sqrt().recip()
}

#[inline(always)]
fn forward_row<V: Vector>(output: &mut [f32], input: &[f32], weight: &[f32], eps: f32) {
    let scale = V::splat(inverse_rms::<V>(input, eps));
    for at in starts::<V>(input.len()) {
        (V::load(&input[at..]) * scale * V::load(&weight[at..])).store(&mut output[at..]);
    }
}

#[inline(always)]
fn backward_row<V: Vector>(
    d_input: &mut [f32],
    d_weight: &mut [f32],
    [input, weight, d_output]: [&[f32]; 3],
    eps: f32,
) {
    let scale = V::splat(inverse_rms::<V>(input, eps));
    let mut along_input = V::zero();
    for at in starts::<V>(input.len()) {
        let product = V::load(&d_output[at..]) * (V::load(&input[at..]) * scale);
        (V::load(&d_weight[at..]) + product).store(&mut d_weight[at..]);
        along_input = product.mul_add(V::load(&weight[at..]), along_input);
    }
    let along_input = V::splat(along_input.sum() / input.len() as f32);
    for at in starts::<V>(input.len()) {
        let d_normalised = V::load(&d_output[at..]) * V::load(&weight[at..]);
        ((d_normalised - V::load(&input[at..]) * scale * along_input) * scale).store(&mut d_input[at..]);
    }
}

fn inverse_rms_generic(input: &Tensor, eps: f64) -> Tensor {
    (input.to_kind(Kind::Float).square().mean_dim(-1, true, Kind::Float) + eps).rsqrt()
}

fn backward_generic(input: &Tensor, weight: &Tensor, eps: f64, d_output: &Tensor, d_weight: Option<Tensor>) -> Tensor {
    let inverse_rms = inverse_rms_generic(input, eps);
    let normalised = input * &inverse_rms;
    let products = d_output * &normalised;
    if let Some(mut d_weight) = d_weight {
        d_weight += products.flatten(0, -2).sum_dim_intlist(0, false, Kind::Float);
    }
    let along_input = (products * weight).mean_dim(-1, true, Kind::Float);
    let mut d_input = d_output.to_kind(Kind::Float) * weight;
    let _ = d_input.addcmul_(&normalised, &-along_input);
    d_input *= inverse_rms;
    d_input
}

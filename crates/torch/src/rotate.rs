//! Rotary position embedding.
//!
//! Shapes: N tokens, D head size, R the first dimensions of a head, which are rotated.

use tch::{Kind, Tensor};

use crate::CpuKernels;
use crate::rows::for_each_row;
use crate::simd::{Vector, starts, vectorised};

/// Rotates `heads` [N, heads, D], giving f32. `cos` and `sin` are [N, 1, R], and `sin` is negated in its first half.
pub fn rotate(heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Tensor {
    let head_dim = heads.size()[2];
    let rotary_dim = cos.size()[2];
    assert!(rotary_dim <= head_dim && rotary_dim % 2 == 0);
    let Some(kernels) = CpuKernels::for_tensors([heads, cos, sin]) else {
        let rotating = heads.narrow(2, 0, rotary_dim);
        let rotated = (&rotating * cos).addcmul_(&rotating.roll(rotary_dim / 2, 2), sin);
        if rotary_dim == head_dim {
            return rotated;
        }
        return Tensor::cat(&[rotated, heads.narrow(2, rotary_dim, head_dim - rotary_dim).to_kind(Kind::Float)], 2);
    };
    let mut output = Tensor::empty(heads.size(), (Kind::Float, heads.device()));
    for_each_row(&mut output, [heads, cos, sin], |output, inputs| {
        vectorised!(kernels, rotate_token(output, inputs, head_dim as usize))
    });
    output
}

#[inline(always)]
fn rotate_token<V: Vector>(output: &mut [f32], [heads, cos, sin]: [&[f32]; 3], head_dim: usize) {
    let half = cos.len() / 2;
    for (output, head) in output.chunks_exact_mut(head_dim).zip(heads.chunks_exact(head_dim)) {
        for (own, other) in [(0, half), (half, 0)] {
            for at in starts::<V>(half) {
                let straight = V::load(&head[own + at..]) * V::load(&cos[own + at..]);
                let rotated = V::load(&head[other + at..]).mul_add(V::load(&sin[own + at..]), straight);
                rotated.store(&mut output[own + at..own + half]);
            }
        }
        output[cos.len()..].copy_from_slice(&head[cos.len()..]);
    }
}

//! Rotary position embedding.
//!
//! Shapes: N tokens, D head size.

use tch::{Kind, Tensor};

use crate::CpuKernels;
use crate::rows::for_each_row;
use crate::simd::{Vector, starts, vectorised};

/// Rotates `heads` [N, heads, D], giving f32. `cos` and `sin` are [N, 1, D], and `sin` is negated in its first half.
pub fn rotate(heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Tensor {
    let Some(kernels) = CpuKernels::for_tensors([heads, cos, sin]) else {
        return (heads * cos).addcmul_(&heads.roll(cos.size()[2] / 2, 2), sin);
    };
    assert!(heads.size()[2] == cos.size()[2] && cos.size()[2] % 2 == 0);
    let mut output = Tensor::empty(heads.size(), (Kind::Float, heads.device()));
    for_each_row(&mut output, [heads, cos, sin], |output, inputs| vectorised!(kernels, rotate_token(output, inputs)));
    output
}

#[inline(always)]
fn rotate_token<V: Vector>(output: &mut [f32], [heads, cos, sin]: [&[f32]; 3]) {
    let half = cos.len() / 2;
    for (output, head) in output.chunks_exact_mut(cos.len()).zip(heads.chunks_exact(cos.len())) {
        for (own, other) in [(0, half), (half, 0)] {
            for at in starts::<V>(half) {
                let straight = V::load(&head[own + at..]) * V::load(&cos[own + at..]);
                let rotated = V::load(&head[other + at..]).mul_add(V::load(&sin[own + at..]), straight);
                rotated.store(&mut output[own + at..own + half]);
            }
        }
    }
}

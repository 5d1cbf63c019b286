//! The gate of an MLP.
//!
//! Shapes: N tokens, I intermediate size.

use tch::{Kind, Tensor};

use crate::CpuKernels;
use crate::rows::for_each_row;
use crate::simd::{Vector, starts, vectorised};

/// `silu(gate) * up`, of the two halves of `gate_up` [N, 2I].
pub fn swiglu(gate_up: &Tensor) -> Tensor {
    let Some(kernels) = CpuKernels::for_tensors([gate_up]) else {
        let [gate, up] = halves(gate_up);
        let mut output = gate.silu();
        output *= up;
        return output;
    };
    let mut output = Tensor::empty([gate_up.size()[0], gate_up.size()[1] / 2], (Kind::Float, gate_up.device()));
    for_each_row(&mut output, [gate_up], |output, [gate_up]| vectorised!(kernels, forward_row(output, gate_up)));
    output
}

/// The gradient of `gate_up`.
pub fn swiglu_backward(gate_up: &Tensor, d_output: &Tensor) -> Tensor {
    let mut d_input = Tensor::empty(gate_up.size(), (gate_up.kind(), gate_up.device()));
    if let Some(kernels) = CpuKernels::for_tensors([gate_up, d_output]) {
        for_each_row(&mut d_input, [gate_up, d_output], |d_input, given| {
            vectorised!(kernels, backward_row(d_input, given))
        });
    } else {
        let ([gate, up], [d_gate, d_up]) = (halves(gate_up), halves(&d_input));
        let _ = gate.silu_backward_grad_input(&d_gate, &(d_output * up));
        let _ = gate.silu().mul_out(&d_up, d_output);
    }
    d_input
}

fn halves(matrix: &Tensor) -> [Tensor; 2] {
    let width = matrix.size()[1] / 2;
    [0, width].map(|start| matrix.narrow(1, start, width))
}

#[inline(always)]
fn sigmoid<V: Vector>(gate: V) -> V {
    // The bound keeps the exponential finite.
    V::splat(1.0) / (V::splat(1.0) + (V::zero() - V::splat(-80.0).max(gate)).exp())
}

#[inline(always)]
fn forward_row<V: Vector>(output: &mut [f32], gate_up: &[f32]) {
    let (gate, up) = gate_up.split_at(output.len());
    for at in starts::<V>(output.len()) {
        let gate = V::load(&gate[at..]);
        (gate * sigmoid(gate) * V::load(&up[at..])).store(&mut output[at..]);
    }
}

#[inline(always)]
fn backward_row<V: Vector>(d_input: &mut [f32], [gate_up, d_output]: [&[f32]; 2]) {
    let ((gate, up), (d_gate, d_up)) = (gate_up.split_at(d_output.len()), d_input.split_at_mut(d_output.len()));
    for at in starts::<V>(d_output.len()) {
        let (gate, one) = (V::load(&gate[at..]), V::splat(1.0));
        let share = sigmoid(gate);
        let passed = V::load(&d_output[at..]) * share;
        (passed * V::load(&up[at..]) * gate.mul_add(one - share, one)).store(&mut d_gate[at..]);
        (passed * gate).store(&mut d_up[at..]);
    }
}

//! The gate of an MLP: SwiGLU or GeGLU.
//!
//! Shapes: N tokens, I intermediate size.

use tch::{Kind, Tensor};

use crate::CpuKernels;
use crate::rows::for_each_row;
use crate::simd::{Vector, starts, vectorised};

/// GELU's approximation is `x sigmoid(GELU_LINEAR x + GELU_CUBIC x³)`, because `1 + tanh(u)` is `2 sigmoid(2u)`.
const GELU_LINEAR: f32 = 1.595_769;
const GELU_CUBIC: f32 = 0.044_715 * GELU_LINEAR;

/// The function that an MLP applies to its gate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    /// `x sigmoid(x)`.
    Silu,
    /// GELU, in its approximation by tanh.
    GeluTanh,
}

/// `activation(gate) * up`, of the two halves of `gate_up` [N, 2I].
pub fn gate(gate_up: &Tensor, activation: Activation) -> Tensor {
    let Some(kernels) = CpuKernels::for_tensors([gate_up]) else {
        let [gate, up] = halves(gate_up);
        let mut output = activation.apply(&gate);
        output *= up;
        return output;
    };
    let mut output = Tensor::empty([gate_up.size()[0], gate_up.size()[1] / 2], (Kind::Float, gate_up.device()));
    for_each_row(&mut output, [gate_up], |output, [gate_up]| {
        vectorised!(kernels, forward_row(output, gate_up, activation))
    });
    output
}

/// The gradient of `gate_up`, given that of the output of [`gate`].
pub fn gate_backward(gate_up: &Tensor, d_output: &Tensor, activation: Activation) -> Tensor {
    let mut d_input = Tensor::empty(gate_up.size(), (gate_up.kind(), gate_up.device()));
    if let Some(kernels) = CpuKernels::for_tensors([gate_up, d_output]) {
        for_each_row(&mut d_input, [gate_up, d_output], |d_input, given| {
            vectorised!(kernels, backward_row(d_input, given, activation))
        });
        return d_input;
    }
    let [gate, up] = halves(gate_up);
    let [d_gate, d_up] = halves(&d_input);
    let _ = match activation {
        Activation::Silu => gate.silu_backward_grad_input(&d_gate, &(d_output * up)),
        Activation::GeluTanh => gate.gelu_backward_grad_input(&d_gate, &(d_output * up), "tanh"),
    };
    let _ = activation.apply(&gate).mul_out(&d_up, d_output);
    d_input
}

impl Activation {
    fn apply(self, input: &Tensor) -> Tensor {
        match self {
            Self::Silu => input.silu(),
            Self::GeluTanh => input.gelu("tanh"),
        }
    }

    /// Each activation is `x sigmoid(f(x))`. This gives `f(x)`, and `x` times the slope of `f`.
    #[inline(always)]
    fn inner<V: Vector>(self, input: V) -> (V, V) {
        match self {
            Self::Silu => (input, input),
            Self::GeluTanh => {
                let square = input * input;
                let value = input * square.mul_add(V::splat(GELU_CUBIC), V::splat(GELU_LINEAR));
                let scaled_slope = input * square.mul_add(V::splat(3.0 * GELU_CUBIC), V::splat(GELU_LINEAR));
                (value, scaled_slope)
            }
        }
    }
}

fn halves(matrix: &Tensor) -> [Tensor; 2] {
    let width = matrix.size()[1] / 2;
    [0, width].map(|start| matrix.narrow(1, start, width))
}

#[inline(always)]
fn sigmoid<V: Vector>(input: V) -> V {
    // The bound keeps the exponential finite.
    V::splat(1.0) / (V::splat(1.0) + (V::zero() - V::splat(-80.0).max(input)).exp())
}

#[inline(always)]
fn forward_row<V: Vector>(output: &mut [f32], gate_up: &[f32], activation: Activation) {
    let (gate, up) = gate_up.split_at(output.len());
    for at in starts::<V>(output.len()) {
        let gate = V::load(&gate[at..]);
        let (inner, _) = activation.inner(gate);
        (gate * sigmoid(inner) * V::load(&up[at..])).store(&mut output[at..]);
    }
}

#[inline(always)]
fn backward_row<V: Vector>(d_input: &mut [f32], [gate_up, d_output]: [&[f32]; 2], activation: Activation) {
    let (gate, up) = gate_up.split_at(d_output.len());
    let (d_gate, d_up) = d_input.split_at_mut(d_output.len());
    let one = V::splat(1.0);
    for at in starts::<V>(d_output.len()) {
        let gate = V::load(&gate[at..]);
        let (inner, scaled_slope) = activation.inner(gate);
        let share = sigmoid(inner);
        let passed = V::load(&d_output[at..]) * share;
        (passed * V::load(&up[at..]) * scaled_slope.mul_add(one - share, one)).store(&mut d_gate[at..]);
        (passed * gate).store(&mut d_up[at..]);
    }
}

//! The gate of an MLP.
//!
//! Shapes: N tokens, I intermediate size.

use tch::Tensor;
use tidepool_torch::Activation;

use crate::cuda::{Launch, Program, num_runs, pack_for, threads_for};
use crate::kernel::{Kernel, Kernels};

impl Kernels {
    /// `activation(gate) * up`, of the two halves of `gate_up` [N, 2I].
    pub fn gate(self, gate_up: &Tensor, activation: Activation) -> Tensor {
        if !self.has(Kernel::Gate) {
            return tidepool_torch::gate(gate_up, activation);
        }
        let (num_rows, both_widths) = gate_up.size2().expect("the projection has two axes");
        let gated = Tensor::empty([num_rows, both_widths / 2], (gate_up.kind(), gate_up.device()));
        launch("gate", &[gate_up, &gated], activation);
        gated
    }

    /// The gradient of `gate_up`, given `d_gated` [N, I].
    pub fn gate_backward(self, gate_up: &Tensor, d_gated: &Tensor, activation: Activation) -> Tensor {
        if !self.has(Kernel::GateBackward) {
            return tidepool_torch::gate_backward(gate_up, d_gated, activation);
        }
        assert_eq!(gate_up.numel(), 2 * d_gated.numel());
        let d_gate_up = gate_up.empty_like();
        launch("gate_backward", &[gate_up, d_gated, &d_gate_up], activation);
        d_gate_up
    }
}

/// Both kernels take some tensors, of which the second is [N, I]. Then they take I, and whether the gate is a GELU.
fn launch(name: &str, tensors: &[&Tensor], activation: Activation) {
    let (num_rows, width) = tensors[1].size2().expect("the gate has two axes");
    let kind = tensors[0].kind();
    let pack = pack_for(width, tensors.iter().copied());
    let threads = threads_for(width / pack);
    let is_gelu = match activation {
        Activation::Silu => 0,
        Activation::GeluTanh => 1,
    };
    let launch = Launch::new(Program::new(name, kind, pack), [num_rows, num_runs(width / pack, threads)], threads);
    tensors.iter().fold(launch, |launch, &tensor| launch.tensor(kind, tensor)).integers([width, is_gelu]).run();
}

//! What the low-rank adapter of a stack of experts computes. Each expert has two factors of its own.
//!
//! Shapes: M rows sorted by expert, E experts, R rank, I inputs, O outputs.

use std::cell::OnceCell;
use std::ops::Range;

use tch::{Kind, Tensor};
use tidepool_kernels::{Kernels, RowGroups};

/// The f32 factors of a stack's adapter, or their gradients.
#[derive(Debug)]
pub(crate) struct StackAdapter {
    /// [E, R, I]
    down: Tensor,
    /// [E, O, R], which is not contiguous.
    up: Tensor,
    scale: f64,
    /// Both factors as products take them: contiguous, rounded, and with the scale in the second.
    prepared: OnceCell<[Tensor; 2]>,
}

impl StackAdapter {
    /// Views factors as PEFT stores them: `down` [E R, I], and `up` [O, R E].
    pub fn new(num_experts: i64, down: &Tensor, up: &Tensor, scale: f64) -> Self {
        Self {
            down: down.view([num_experts, -1, down.size()[1]]),
            up: up.view([up.size()[0], -1, num_experts]).permute([2, 0, 1]),
            scale,
            prepared: OnceCell::new(),
        }
    }

    /// A view of the factors of some `experts`.
    pub fn of_experts(&self, experts: &Range<i64>) -> Self {
        let own = |factor: &Tensor| factor.slice(0, experts.start, experts.end, 1);
        Self { down: own(&self.down), up: own(&self.up), scale: self.scale, prepared: OnceCell::new() }
    }

    /// What it adds to the weights of all experts [E, O, I].
    pub fn change(&self) -> Tensor {
        (&self.up * self.scale).bmm(&self.down)
    }

    /// What it adds to one of the equal sections of one expert's weights.
    pub fn change_of_section(&self, expert: i64, section: usize, num_sections: usize) -> Tensor {
        let up = &self.up.get(expert).chunk(num_sections as i64, 0)[section];
        (up * self.scale).mm(&self.down.get(expert))
    }

    /// Adds what it makes of `input` [M, I] to `output` [M, O].
    pub fn forward(&self, kernels: Kernels, groups: &RowGroups, input: &Tensor, output: &mut Tensor) {
        let [down, up] = self.prepared(input.kind());
        *output += kernels.grouped_linear(&kernels.grouped_linear(input, down, groups), up, groups);
    }

    /// Adds to any `gradient` of its own, and returns its part of the gradient of `input`.
    pub fn backward(
        &self,
        kernels: Kernels,
        groups: &RowGroups,
        input: &Tensor,
        d_output: &Tensor,
        gradient: Option<&mut Self>,
    ) -> Tensor {
        let [down, up] = self.prepared(input.kind());
        let d_inner = kernels.grouped_matmul(d_output, up, groups);
        if let Some(gradient) = gradient {
            kernels.add_grouped_products(&mut gradient.down, &d_inner, input, groups);
            let inner = kernels.grouped_linear(input, down, groups);
            let mut d_up = Tensor::zeros(up.size(), (Kind::Float, up.device()));
            kernels.add_grouped_products(&mut d_up, d_output, &inner, groups);
            d_up *= self.scale;
            gradient.up += d_up;
        }
        kernels.grouped_matmul(&d_inner, down, groups)
    }

    fn prepared(&self, kind: Kind) -> &[Tensor; 2] {
        self.prepared.get_or_init(|| [self.down.to_kind(kind), (&self.up * self.scale).to_kind(kind).contiguous()])
    }
}

//! What low-rank adapters compute.
//!
//! Shapes: N tokens, R rank, I inputs, O outputs, A adapters of one fused projection.

use tch::{Kind, Tensor};
use tidepool_kernels::Kernels;

use crate::stack_adapter::StackAdapter;

/// The adapter of one part of a fused projection, or its gradient. It is f32, and computes in the type of its input.
#[derive(Debug)]
pub(crate) struct Adapter {
    /// Where the part starts among the fused outputs.
    pub first_column: i64,
    /// [R, I]
    pub down: Tensor,
    /// [O, R]
    pub up: Tensor,
    pub scale: f64,
}

/// The adapters of one fused projection, or of one stack of experts.
#[derive(Debug, Default)]
pub(crate) struct Adapters {
    separate: Vec<Adapter>,
    /// What takes their place after [`join`](Self::join).
    joined: Option<JoinedAdapters>,
    pub of_stack: Option<StackAdapter>,
}

/// A copy of the adapters, already rounded and scaled, so that together they are two products.
#[derive(Debug)]
struct JoinedAdapters {
    /// [A R, I]
    down: Tensor,
    /// [all outputs, A R], with zeros wherever an adapter meets another's outputs.
    up: Tensor,
}

impl Adapters {
    pub fn new(separate: Vec<Adapter>) -> Self {
        Self { separate, ..Self::default() }
    }

    pub fn of_stack(adapter: StackAdapter) -> Self {
        Self { of_stack: Some(adapter), ..Self::default() }
    }

    /// Makes them two products in `kind`, for a projection with this `weight`. No backward pass or update may follow.
    pub fn join(&mut self, weight: &Tensor, kind: Kind) {
        let adapters = std::mem::take(&mut self.separate);
        let Some(rank) = adapters.first().map(|adapter| adapter.down.size()[0]) else { return };
        let downs = Vec::from_iter(adapters.iter().map(|adapter| &adapter.down));
        let down = Tensor::cat(&downs, 0).to_kind(kind);
        let up = Tensor::zeros([weight.size()[0], down.size()[0]], (Kind::Float, weight.device()));
        for (adapter, own_ranks) in adapters.iter().zip(up.split(rank, 1)) {
            own_ranks.narrow(0, adapter.first_column, adapter.up.size()[0]).copy_(&(&adapter.up * adapter.scale));
        }
        self.joined = Some(JoinedAdapters { down, up: up.to_kind(kind) });
    }

    /// Adds what they make of `input` to the projection's `output`.
    pub fn forward(&self, input: &Tensor, output: &mut Tensor) {
        for adapter in &self.separate {
            let _ = adapter.own_columns(output).addmm_(&adapter.inner(input), &adapter.up.to_kind(input.kind()).tr());
        }
        if let Some(JoinedAdapters { down, up }) = &self.joined {
            let _ = output.addmm_(&input.mm(&down.tr()), &up.tr());
        }
    }

    /// The rounded factors [R, I] and [O, R] of the adapter of a projection that is not fused. The second has the scale.
    pub fn factors(&self, kind: Kind) -> Option<[Tensor; 2]> {
        if let Some(JoinedAdapters { down, up }) = &self.joined {
            return Some([down, up].map(Tensor::shallow_clone));
        }
        let Adapter { down, up, scale, .. } = self.separate.first()?;
        Some([down.to_kind(kind), (up * *scale).to_kind(kind)])
    }

    /// Adds to `d_input`, and to their own `gradients` unless those are empty.
    pub fn backward(
        &self,
        kernels: Kernels,
        gradients: &mut Self,
        input: &Tensor,
        d_output: &Tensor,
        d_input: &mut Tensor,
    ) {
        for (index, adapter) in self.separate.iter().enumerate() {
            let d_output = adapter.own_columns(d_output);
            let d_inner = d_output.mm(&adapter.up.to_kind(input.kind())) * adapter.scale;
            if let Some(gradient) = gradients.separate.get_mut(index) {
                kernels.add_product(&mut gradient.up, &d_output.tr(), &adapter.inner(input));
                kernels.add_product(&mut gradient.down, &d_inner.tr(), input);
            }
            let _ = d_input.addmm_(&d_inner, &adapter.down.to_kind(input.kind()));
        }
    }
}

impl Adapter {
    /// The scaled output [N, R] of its first product.
    fn inner(&self, input: &Tensor) -> Tensor {
        let mut inner = input.mm(&self.down.to_kind(input.kind()).tr());
        inner *= self.scale;
        inner
    }

    fn own_columns(&self, fused: &Tensor) -> Tensor {
        fused.narrow(1, self.first_column, self.up.size()[0])
    }
}

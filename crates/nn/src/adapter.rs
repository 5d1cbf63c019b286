//! What low-rank adapters compute.
//!
//! An adapter has little arithmetic, so its time goes to reading and writing activations. The adapters of a fused
//! projection therefore share one product with their input, and one with its gradient.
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
}

/// The adapters of one fused projection, or of one stack of experts.
#[derive(Debug, Default)]
pub(crate) struct Adapters {
    separate: Vec<Adapter>,
    scale: f64,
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
    pub fn new(separate: Vec<Adapter>, scale: f64) -> Self {
        Self { separate, scale, ..Self::default() }
    }

    pub fn of_stack(adapter: StackAdapter) -> Self {
        Self { of_stack: Some(adapter), ..Self::default() }
    }

    /// Makes them two products in `kind`, for a projection with this `weight`. No backward pass or update may follow.
    pub fn join(&mut self, weight: &Tensor, kind: Kind) {
        let Some(down) = self.stacked_downs(kind) else { return };
        let adapters = std::mem::take(&mut self.separate);
        let up = Tensor::zeros([weight.size()[0], down.size()[0]], (Kind::Float, weight.device()));
        for (adapter, own_ranks) in adapters.iter().zip(up.chunk(adapters.len() as i64, 1)) {
            own_ranks.narrow(0, adapter.first_column, adapter.width()).copy_(&(&adapter.up * self.scale));
        }
        self.joined = Some(JoinedAdapters { down, up: up.to_kind(kind) });
    }

    /// Adds what they make of `input` to the projection's `output`.
    pub fn add_output(&self, input: &Tensor, output: &mut Tensor) {
        if let Some(JoinedAdapters { down, up }) = &self.joined {
            let _ = output.addmm_(&input.mm(&down.tr()), &up.tr());
        } else if let Some(down) = self.stacked_downs(input.kind()) {
            for (adapter, inner) in self.separate.iter().zip(self.inners(input, &down)) {
                let _ = adapter.own_columns(output).addmm_(&inner, &adapter.up.to_kind(input.kind()).tr());
            }
        }
    }

    /// What they make of `input`, as a new tensor. None unless each of the projection's `num_outputs` has an adapter.
    pub fn output(&self, input: &Tensor, num_outputs: i64) -> Option<Tensor> {
        if let Some(JoinedAdapters { down, up }) = &self.joined {
            return Some(input.mm(&down.tr()).mm(&up.tr()));
        }
        if self.separate.iter().map(Adapter::width).sum::<i64>() != num_outputs {
            return None;
        }
        let down = self.stacked_downs(input.kind())?;
        let output = Tensor::empty([input.size()[0], num_outputs], (input.kind(), input.device()));
        for (adapter, inner) in self.separate.iter().zip(self.inners(input, &down)) {
            let _ = inner.mm_out(&adapter.own_columns(&output), &adapter.up.to_kind(input.kind()).tr());
        }
        Some(output)
    }

    /// The rounded factors [R, I] and [O, R] of the adapter of a projection that is not fused. The second has the scale.
    pub fn factors(&self, kind: Kind) -> Option<[Tensor; 2]> {
        if let Some(JoinedAdapters { down, up }) = &self.joined {
            return Some([down, up].map(Tensor::shallow_clone));
        }
        let Adapter { down, up, .. } = self.separate.first()?;
        Some([down.to_kind(kind), (up * self.scale).to_kind(kind)])
    }

    /// Adds to their own `gradients`, unless those are empty.
    ///
    /// It returns their part of the gradient of `input` as two factors, [N, A R] and [A R, I]. None if there are none.
    pub fn backward(
        &self,
        kernels: Kernels,
        gradients: &mut Self,
        input: &Tensor,
        d_output: &Tensor,
    ) -> Option<[Tensor; 2]> {
        let kind = input.kind();
        let down = self.stacked_downs(kind)?;
        let num_adapters = self.separate.len() as i64;
        let mut d_inner = Tensor::empty([input.size()[0], down.size()[0]], (kind, input.device()));
        for (adapter, own_ranks) in self.separate.iter().zip(d_inner.chunk(num_adapters, 1)) {
            let _ = adapter.own_columns(d_output).mm_out(&own_ranks, &adapter.up.to_kind(kind));
        }
        d_inner *= self.scale;
        if gradients.separate.is_empty() {
            return Some([d_inner, down]);
        }

        for (gradient, inner) in gradients.separate.iter_mut().zip(self.inners(input, &down)) {
            let own_d_output = gradient.own_columns(d_output);
            kernels.add_product(&mut gradient.up, &own_d_output.tr(), &inner);
        }
        if let [only] = &mut gradients.separate[..] {
            kernels.add_product(&mut only.down, &d_inner.tr(), input);
        } else {
            let mut d_down = Tensor::zeros(down.size(), (Kind::Float, down.device()));
            kernels.add_product(&mut d_down, &d_inner.tr(), input);
            for (gradient, own_ranks) in gradients.separate.iter_mut().zip(d_down.chunk(num_adapters, 0)) {
                gradient.down += own_ranks;
            }
        }
        Some([d_inner, down])
    }

    /// [A R, I] Their first factors, rounded. None if there are none.
    fn stacked_downs(&self, kind: Kind) -> Option<Tensor> {
        match &self.separate[..] {
            [] => None,
            [only] => Some(only.down.to_kind(kind)),
            all => Some(Tensor::cat(&Vec::from_iter(all.iter().map(|adapter| &adapter.down)), 0).to_kind(kind)),
        }
    }

    /// For each adapter, the scaled output [N, R] of its first product.
    fn inners(&self, input: &Tensor, stacked_downs: &Tensor) -> Vec<Tensor> {
        let mut inner = input.mm(&stacked_downs.tr());
        inner *= self.scale;
        inner.chunk(self.separate.len() as i64, 1)
    }
}

impl Adapter {
    fn width(&self) -> i64 {
        self.up.size()[0]
    }

    fn own_columns(&self, fused: &Tensor) -> Tensor {
        fused.narrow(1, self.first_column, self.width())
    }
}

//! Matrix products whose result is f32, whatever their operands are.

use tch::{Kind, Tensor};

use crate::kernel::{Kernel, Kernels};

impl Kernels {
    /// Whether products of `kind` go straight to f32, with no rounded result in between.
    pub fn widens(self, kind: Kind) -> bool {
        kind != Kind::Float && self.has(Kernel::WideProducts)
    }

    /// `input [rows, in] x weight [out, in]ᵀ`, in f32.
    pub fn wide_linear(self, input: &Tensor, weight: &Tensor) -> Tensor {
        if self.widens(input.kind()) {
            input.mm_dtype(&weight.tr(), Kind::Float)
        } else {
            tidepool_torch::linear(input, weight).to_kind(Kind::Float)
        }
    }

    /// `total += left x right`, where `total` is contiguous f32 and shares no memory with the others.
    pub fn add_product(self, total: &mut Tensor, left: &Tensor, right: &Tensor) {
        if self.widens(left.kind()) {
            let _ = total.addmm_dtype_out(total, left, right, Kind::Float);
        } else {
            tidepool_torch::add_matmul(total, left, right);
        }
    }
}

//! Matrix products, through the fastest library for the device. None records a gradient.

use tch::{Device, Kind, Tensor};

use crate::{hardware, shim};

/// With no more rows than this, repacking a weight costs oneDNN more than multiplying by it.
const FEW_ROWS: i64 = 128;

/// `input [rows, in] x weight [out, in]ᵀ`.
pub fn linear(input: &Tensor, weight: &Tensor) -> Tensor {
    if uses_onednn(input) && input.size()[0] <= FEW_ROWS {
        // Only the right operand is repacked.
        return matmul(weight, &input.tr()).tr().contiguous();
    }
    matmul(input, &weight.tr())
}

/// `left x right`.
pub fn matmul(left: &Tensor, right: &Tensor) -> Tensor {
    if !uses_onednn(left) {
        return left.mm(right);
    }
    let result = Tensor::empty([left.size()[0], right.size()[1]], (left.kind(), left.device()));
    onednn(left, right, &result, 0.0);
    result
}

/// `total += left x right`, where `total` is contiguous and may be of a wider type.
pub fn add_matmul(total: &mut Tensor, left: &Tensor, right: &Tensor) {
    if total.kind() != left.kind() {
        *total += left.mm(right);
    } else if uses_onednn(left) {
        onednn(left, right, total, 1.0);
    } else {
        let _ = total.addmm_(left, right);
    }
}

fn uses_onednn(operand: &Tensor) -> bool {
    hardware::prefers_onednn() && operand.device() == Device::Cpu && operand.kind() == Kind::Float
}

fn onednn(left: &Tensor, right: &Tensor, result: &Tensor, beta: f32) {
    // SAFETY: the three pointers are live tensors, whose shapes and types libtorch checks.
    let status = unsafe { shim::tidepool_onednn_matmul(left.as_ptr(), right.as_ptr(), result.as_ptr(), beta) };
    status.into_result().expect("libtorch errors are panics, as in tch");
}

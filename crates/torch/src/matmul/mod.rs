//! Matrix products. On a CPU ours take f32, and the few rows of decoding in bf16. libtorch takes the rest. None records
//! a gradient.
//!
//! Ours read the weights where they lie, so there is no packed copy to keep or to bring up to date.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod dots;
mod grouped;
mod operands;
mod thin;
mod tile;
mod upcoming;
mod wide;

use tch::Tensor;

pub use grouped::grouped_matmul;
pub(crate) use tile::{MOST_TILE_VECTORS, Mode, multiply_block};

use self::operands::Arithmetic;
use crate::host::CACHE_LINE;
use crate::matrix::Matrix;
use crate::simd::{CpuKernels, Instructions};

/// `input [rows, in] x weight [out, in]ᵀ`.
pub fn linear(input: &Tensor, weight: &Tensor) -> Tensor {
    #[cfg(target_arch = "x86_64")]
    if let Some(result) = bf16::linear(input, weight) {
        return result;
    }
    matmul(input, &weight.tr())
}

/// `left x right`.
pub fn matmul(left: &Tensor, right: &Tensor) -> Tensor {
    let Some(kernels) = kernels_for([left, right]) else { return left.mm(right) };
    let result = Tensor::empty([left.size()[0], right.size()[1]], (left.kind(), left.device()));
    multiply(kernels, [&result, left, right], Mode::Replace);
    result
}

/// `total += left x right`, where `total` is contiguous, shares no memory with the others and may be of a wider type.
pub fn add_matmul(total: &mut Tensor, left: &Tensor, right: &Tensor) {
    if total.kind() != left.kind() {
        *total += left.mm(right);
    } else if let Some(kernels) = kernels_for([total, left, right]) {
        multiply(kernels, [total, left, right], Mode::Add);
    } else {
        let _ = total.addmm_(left, right);
    }
}

/// The most that a thread packs for products of at most this `depth`.
pub fn product_workspace_bytes(depth: u64) -> u64 {
    ((thin::most_workspace_len(depth as usize).max(wide::WORKSPACE_LEN) + CACHE_LINE) * size_of::<f32>()) as u64
}

fn kernels_for<const N: usize>(operands: [&Tensor; N]) -> Option<CpuKernels> {
    let kernels = CpuKernels::for_tensors(operands)?;
    // An x86 processor without AVX2 may still have AVX, which libtorch uses and our portable code does not.
    let is_outdone = cfg!(target_arch = "x86_64") && CpuKernels::available()[0].0 == Instructions::Portable;
    (!is_outdone && operands.iter().all(|operand| operand.stride().contains(&1))).then_some(kernels)
}

fn multiply(kernels: CpuKernels, operands: [&Tensor; 3], mode: Mode) {
    assert!(operands[0].is_contiguous(), "a product's result is contiguous");
    // SAFETY: the tensors outlive the call.
    unsafe { multiply_matrices(kernels, operands.map(Matrix::of), mode) };
}

/// # Safety
/// The operands can be read, and the result written.
unsafe fn multiply_matrices(kernels: CpuKernels, operands: [Matrix; 3], mode: Mode) {
    let [result, left, right] = operands;
    assert!(
        (result.rows, left.columns, result.columns) == (left.rows, right.rows, right.columns),
        "cannot multiply these shapes: {operands:?}"
    );
    assert!(!result.overlaps(left) && !result.overlaps(right), "a product's result is apart from its operands");
    // SAFETY: the caller's promise. The shapes agree, and the result is apart from the operands.
    unsafe {
        if mode == Mode::Replace && thin::suits(left, right) {
            multiply_thin(Arithmetic::Floats(kernels), result, left, right);
        } else {
            wide::multiply(kernels, result, left, right, mode);
        }
    }
}

/// For operands that [`thin::suits`].
///
/// # Safety
/// The operands can be read and `result` written, their shapes agree, and nothing else uses `result`.
unsafe fn multiply_thin(arithmetic: Arithmetic, result: Matrix, left: Matrix, right: Matrix) {
    // SAFETY: the caller's promise.
    unsafe {
        if dots::suits(arithmetic.kernels(), left.rows) {
            dots::multiply(arithmetic, result, left, right);
        } else {
            thin::multiply(arithmetic, result, left, right);
        }
    }
}

//! The types of number that the kernels for decoding multiply.

use crate::matrix::Matrix;
use crate::simd::{CpuKernels, Vector};

/// What the 32 bits of a [`Matrix`]'s element hold, in both operands and in the result. Sums are always f32.
pub(super) trait Operands<V: Vector> {
    /// `sum`, plus the product of `left` and `right` in each lane.
    fn mul_add(left: V, right: V, sum: V) -> V;

    /// Stores `sums` [outputs, rows] as the outputs from `first_output` on of `result`'s rows.
    ///
    /// # Safety
    /// `sums` can be read, and that part of `result` written.
    unsafe fn store(result: Matrix, first_output: usize, sums: Matrix);

    /// Stores `sums` as the outputs from `first_output` on of one `row` of `result`.
    ///
    /// # Safety
    /// That part of `result` can be written.
    unsafe fn store_row(result: Matrix, row: usize, first_output: usize, sums: &[f32]);
}

/// One f32 in each element.
pub(super) struct Floats;

impl<V: Vector> Operands<V> for Floats {
    #[inline(always)]
    fn mul_add(left: V, right: V, sum: V) -> V {
        left.mul_add(right, sum)
    }

    #[inline(always)]
    unsafe fn store(result: Matrix, first_output: usize, sums: Matrix) {
        let target = result.part(0..sums.columns, first_output..first_output + sums.rows);
        // SAFETY: the caller's promise.
        unsafe { target.fill_from::<V>(sums.transposed()) };
    }

    #[inline(always)]
    unsafe fn store_row(result: Matrix, row: usize, first_output: usize, sums: &[f32]) {
        let target = result.part(row..row + 1, first_output..first_output + sums.len());
        // SAFETY: the caller's promise.
        let target = unsafe { target.row_mut(0) };
        // A constant length is copied without a call.
        match (target.as_mut_array::<4>(), sums.as_array()) {
            (Some(target), Some(sums)) => *target = *sums,
            _ => target.copy_from_slice(sums),
        }
    }
}

/// The kernels for a product, and the [`Operands`] that they take.
#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Floats(CpuKernels),
    #[cfg(target_arch = "x86_64")]
    Bf16Pairs(super::bf16::Bf16Pairs),
}

impl Arithmetic {
    pub fn kernels(self) -> CpuKernels {
        match self {
            Self::Floats(kernels) => kernels,
            #[cfg(target_arch = "x86_64")]
            Self::Bf16Pairs(pairs) => pairs.kernels(),
        }
    }
}

/// Calls `function::<V, O>(arguments)`, compiled for the instructions and the [`Operands`] of an [`Arithmetic`].
macro_rules! with_arithmetic {
    ($arithmetic:expr, $function:ident($($argument:expr),*)) => {
        match $arithmetic {
            $crate::matmul::operands::Arithmetic::Floats(kernels) => {
                $crate::simd::vectorised!(kernels, $function::<$crate::matmul::operands::Floats>($($argument),*))
            }
            #[cfg(target_arch = "x86_64")]
            $crate::matmul::operands::Arithmetic::Bf16Pairs(pairs) => pairs.enable(
                #[inline(always)]
                || $function::<$crate::simd::Avx512, $crate::matmul::bf16::Bf16Pairs>($($argument),*),
            ),
        }
    };
}
pub(super) use with_arithmetic;

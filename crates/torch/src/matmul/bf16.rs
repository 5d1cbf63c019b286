//! Decoding's products in bf16, on processors with AVX512-BF16.
//!
//! The instruction multiplies two pairs of bf16 in each 32-bit lane, and adds both products to an f32. So a matrix whose
//! rows are read as pairs goes through the kernels for f32, at half the depth.

use tch::{Device, Kind, Tensor};

use super::operands::{Arithmetic, Operands};
use super::{multiply_thin, thin};
use crate::hardware::has_fast_bf16;
use crate::matrix::Matrix;
use crate::simd::{Avx512, CpuKernels, Instructions};

/// Two bf16 in each element. A value of this type shows that the processor has the instructions.
#[derive(Clone, Copy)]
pub(super) struct Bf16Pairs(CpuKernels);

/// `input [rows, in] x weight [out, in]ᵀ`, or None if libtorch should compute it.
pub(super) fn linear(input: &Tensor, weight: &Tensor) -> Option<Tensor> {
    let pairs = Bf16Pairs::chosen()?;
    let left = as_pairs(input)?;
    let right = as_pairs(weight)?.transposed();
    if !thin::suits(left, right) || left.columns != right.rows || right.columns % 2 != 0 {
        return None;
    }
    let result = Tensor::empty([left.rows as i64, right.columns as i64], (Kind::BFloat16, Device::Cpu));
    // SAFETY: the tensors outlive the call, their shapes agree, and the result is new.
    unsafe { multiply_thin(Arithmetic::Bf16Pairs(pairs), as_pairs(&result)?, left, right) };
    Some(result)
}

/// A bf16 matrix on the CPU, if each of its rows is whole and aligned pairs.
fn as_pairs(tensor: &Tensor) -> Option<Matrix> {
    if tensor.kind() != Kind::BFloat16 || tensor.device() != Device::Cpu || tensor.numel() == 0 {
        return None;
    }
    let (&[rows, columns], &[row_stride, 1]) = (&tensor.size()[..], &tensor.stride()[..]) else { return None };
    let start = tensor.data_ptr().cast::<f32>();
    let [rows, columns, row_stride] = [rows, columns, row_stride].map(|length| length as usize);
    let is_in_pairs = start.is_aligned() && columns % 2 == 0 && row_stride % 2 == 0;
    is_in_pairs.then_some(Matrix { start, rows, columns: columns / 2, row_stride: row_stride / 2, column_stride: 1 })
}

impl Bf16Pairs {
    fn chosen() -> Option<Self> {
        let kernels = CpuKernels::chosen().filter(|kernels| kernels.0 == Instructions::Avx512)?;
        // On a processor with matrix units, libtorch uses those.
        (is_x86_feature_detected!("avx512bf16") && !has_fast_bf16(Device::Cpu)).then_some(Self(kernels))
    }

    pub fn kernels(self) -> CpuKernels {
        self.0
    }

    /// Runs `body`, which is inlined and so compiled for these instructions.
    #[inline(always)]
    pub fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bf16")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` is made only on a processor that has both.
        unsafe { enabled(body) }
    }
}

impl Operands<Avx512> for Bf16Pairs {
    #[inline(always)]
    fn mul_add(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: kernels for these operands run only within `enable`.
        unsafe { left.mul_add_bf16_pairs(right, sum) }
    }

    #[inline(always)]
    unsafe fn store(result: Matrix, first_output: usize, sums: Matrix) {
        assert!(first_output.is_multiple_of(2) && sums.rows.is_multiple_of(2));
        let target = result.part(0..sums.columns, first_output / 2..(first_output + sums.rows) / 2);
        for pair in 0..target.columns {
            for row in 0..target.rows {
                // SAFETY: the caller's promise.
                unsafe { *target.at(row, pair) = as_pair(*sums.at(2 * pair, row), *sums.at(2 * pair + 1, row)) };
            }
        }
    }

    #[inline(always)]
    unsafe fn store_row(result: Matrix, row: usize, first_output: usize, sums: &[f32]) {
        assert!(first_output.is_multiple_of(2) && sums.len().is_multiple_of(2));
        let target = result.part(row..row + 1, first_output / 2..(first_output + sums.len()) / 2);
        // SAFETY: the caller's promise.
        for (target, &[first, second]) in unsafe { target.row_mut(0) }.iter_mut().zip(sums.as_chunks().0) {
            *target = as_pair(first, second);
        }
    }
}

/// An element that holds both values, rounded.
#[inline(always)]
fn as_pair(first: f32, second: f32) -> f32 {
    f32::from_bits(rounded(first) | rounded(second) << 16)
}

/// The bits of the nearest bf16, with ties to even.
#[inline(always)]
fn rounded(value: f32) -> u32 {
    const NAN: u32 = 0x7fc0;
    let bits = value.to_bits();
    if value.is_nan() { NAN } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
}

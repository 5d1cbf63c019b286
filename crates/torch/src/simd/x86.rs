//! AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::cpu_kernels::{CpuKernels, Instructions};
use super::vector::Vector;

/// Calls intrinsics that touch no memory.
macro_rules! intrinsic {
    ($call:expr) => {
        // SAFETY: a vector type is used only within its `enable`, which checks for its instructions.
        unsafe { $call }
    };
}

macro_rules! vector_type {
    ($name:ident($register:ty, $class:ident), $features:literal, $($operator:ident::$method:ident = $intrinsic:ident),*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name($register);

        impl $name {
            /// Runs `body`, which is inlined and so compiled for these instructions.
            #[inline(always)]
            pub fn enable<T>(kernels: CpuKernels, body: impl FnOnce() -> T) -> T {
                #[target_feature(enable = $features)]
                fn enabled<T>(body: impl FnOnce() -> T) -> T {
                    body()
                }
                assert_eq!(kernels.0, Instructions::$name);
                // SAFETY: `CpuKernels` are made only for instructions that the processor has.
                unsafe { enabled(body) }
            }

            #[inline]
            #[target_feature(enable = $features)]
            fn pin(mut register: $register) -> $register {
                // SAFETY: it has no instructions.
                unsafe { asm!("/* {} */", inout($class) register, options(nostack, preserves_flags)) };
                register
            }
        }

        $(impl $operator for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(intrinsic!($intrinsic(self.0, other.0)))
            }
        })*
    };
}

vector_type! {
    Avx2(__m256, ymm_reg), "avx2,fma",
    Add::add = _mm256_add_ps, Sub::sub = _mm256_sub_ps, Mul::mul = _mm256_mul_ps, Div::div = _mm256_div_ps
}
vector_type! {
    Avx512(__m512, zmm_reg), "avx512f",
    Add::add = _mm512_add_ps, Sub::sub = _mm512_sub_ps, Mul::mul = _mm512_mul_ps, Div::div = _mm512_div_ps
}

impl Avx2 {
    /// The sum of its two halves.
    #[inline(always)]
    fn folded(self) -> [f32; 4] {
        intrinsic!(std::mem::transmute::<__m128, [f32; 4]>(_mm_add_ps(
            _mm256_castps256_ps128(self.0),
            _mm256_extractf128_ps::<1>(self.0)
        )))
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const TILE_ROWS: usize = 6;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(intrinsic!(_mm256_set1_ps(value)))
    }

    #[inline(always)]
    unsafe fn read(source: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm256_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn write(self, target: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_ps(target, self.0) }
    }

    #[inline(always)]
    unsafe fn read_i8(source: *const i8) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source.cast()))) })
    }

    #[inline(always)]
    unsafe fn look_up_nibbles(table: &[f32; 16], source: *const u8, is_high: bool) -> Self {
        // SAFETY: the caller's promise, and the table has two vectors.
        unsafe {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(source.cast()));
            let places = if is_high { _mm256_srli_epi32::<4>(bytes) } else { bytes };
            // A permutation reads three bits of a place. The fourth, moved to the sign, chooses the table's half.
            let lower = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), places);
            let upper = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr().add(8)), places);
            Self(_mm256_blendv_ps(lower, upper, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(places))))
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(intrinsic!(_mm256_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(intrinsic!(_mm256_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn pinned(self) -> Self {
        Self(intrinsic!(Self::pin(self.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(intrinsic!(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0)))))
    }

    #[inline(always)]
    fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        Self(intrinsic!(_mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0)))).folded()
    }

    #[inline(always)]
    unsafe fn transpose(source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize) {
        for first_column in [0, 4] {
            // SAFETY: the caller's promise.
            unsafe {
                // Each holds four columns of a row, and the same of the row four below.
                let mut rows = [_mm256_setzero_ps(); 4];
                for (index, row) in rows.iter_mut().enumerate() {
                    let upper = source.add(index * source_stride + first_column);
                    *row = _mm256_loadu2_m128(upper.add(4 * source_stride), upper);
                }
                let [a, b, c, d] = rows;
                let ab_low = _mm256_unpacklo_ps(a, b);
                let ab_high = _mm256_unpackhi_ps(a, b);
                let cd_low = _mm256_unpacklo_ps(c, d);
                let cd_high = _mm256_unpackhi_ps(c, d);
                let first = target.add(first_column * target_stride);
                _mm256_storeu_ps(first, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                _mm256_storeu_ps(first.add(target_stride), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                _mm256_storeu_ps(first.add(2 * target_stride), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                _mm256_storeu_ps(first.add(3 * target_stride), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
            }
        }
    }
}

impl Avx512 {
    /// Reads each lane of `self` and `factor` as two bf16, and adds both their products to `addend`.
    ///
    /// # Safety
    /// The processor has AVX512-BF16.
    #[inline(always)]
    pub unsafe fn mul_add_bf16_pairs(self, factor: Self, addend: Self) -> Self {
        // SAFETY: the caller's promise, and both vector types are 512 bits of plain data.
        unsafe {
            let left = std::mem::transmute::<__m512, __m512bh>(self.0);
            let right = std::mem::transmute::<__m512, __m512bh>(factor.0);
            Self(_mm512_dpbf16_ps(addend.0, left, right))
        }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const TILE_ROWS: usize = 8;
    const TILE_VECTORS: usize = 3;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(intrinsic!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    unsafe fn read(source: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm512_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn write(self, target: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_storeu_ps(target, self.0) }
    }

    #[inline(always)]
    unsafe fn read_i8(source: *const i8) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(source.cast()))) })
    }

    #[inline(always)]
    unsafe fn look_up_nibbles(table: &[f32; 16], source: *const u8, is_high: bool) -> Self {
        // SAFETY: the caller's promise, and the table is one vector.
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(source.cast()));
            // The permutation reads only the low four bits of a place.
            let places = if is_high { _mm512_srli_epi32::<4>(bytes) } else { bytes };
            Self(_mm512_permutexvar_ps(places, _mm512_loadu_ps(table.as_ptr())))
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(intrinsic!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(intrinsic!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn pinned(self) -> Self {
        Self(intrinsic!(Self::pin(self.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(intrinsic!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0)))))
    }

    #[inline(always)]
    fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        intrinsic!({
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
            let quarters = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(quarters)));
            Avx2(_mm256_add_ps(_mm512_castps512_ps256(quarters), upper)).folded()
        })
    }

    #[inline(always)]
    unsafe fn transpose(source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize) {
        // SAFETY: the caller's promise, and AVX-512 includes AVX2.
        unsafe { Avx2::transpose(source, source_stride, target, target_stride) }
    }
}

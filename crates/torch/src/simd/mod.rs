//! Vectors of f32, so that a kernel is written once and compiled for each instruction set.
//!
//! A kernel is a function that is generic over [`Vector`] and is called through [`vectorised!`]. It and all that it
//! calls with vectors are `#[inline(always)]`, because only inlined code is compiled for the chosen instructions.

mod cpu_kernels;
mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use cpu_kernels::CpuKernels;
pub(crate) use cpu_kernels::Instructions;
pub(crate) use portable::Portable;
pub(crate) use vector::{MOST_LANES, Vector, dot, highest, prefetch, starts};
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

impl CpuKernels {
    /// How many f32 elements a vector holds.
    pub(crate) fn lanes(self) -> usize {
        fn lanes<V: Vector>() -> usize {
            V::LANES
        }
        vectorised!(self, lanes())
    }

    /// The rows and columns of a product's tile.
    pub(crate) fn tile(self) -> (usize, usize) {
        fn tile<V: Vector>() -> (usize, usize) {
            (V::TILE_ROWS, V::TILE_VECTORS * V::LANES)
        }
        vectorised!(self, tile())
    }
}

/// Calls `function::<V>(arguments)`, compiled for the instructions of some [`CpuKernels`].
macro_rules! vectorised {
    ($kernels:expr, $function:ident $(::<$extra:ty>)? ($($argument:expr),*)) => {
        match $kernels.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Instructions::Avx512 => $crate::simd::Avx512::enable(
                $kernels,
                #[inline(always)]
                || $function::<$crate::simd::Avx512 $(, $extra)?>($($argument),*),
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Instructions::Avx2 => $crate::simd::Avx2::enable(
                $kernels,
                #[inline(always)]
                || $function::<$crate::simd::Avx2 $(, $extra)?>($($argument),*),
            ),
            $crate::simd::Instructions::Portable => $function::<$crate::simd::Portable $(, $extra)?>($($argument),*),
        }
    };
}
pub(crate) use vectorised;

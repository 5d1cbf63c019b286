//! Four lanes in plain Rust, which the compiler turns into NEON on Arm and SSE on x86.

use std::ops::{Add, Div, Mul, Sub};

use super::vector::Vector;

#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn by_lane(lane: impl Fn(usize) -> f32) -> Self {
        Self([lane(0), lane(1), lane(2), lane(3)])
    }
}

macro_rules! operator {
    ($name:ident, $method:ident) => {
        impl $name for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::by_lane(|lane| self.0[lane].$method(other.0[lane]))
            }
        }
    };
}
operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

impl Vector for Portable {
    const LANES: usize = 4;
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };
    const TILE_ROWS: usize = if cfg!(target_arch = "aarch64") { 8 } else { 6 };
    const TILE_VECTORS: usize = if cfg!(target_arch = "aarch64") { 3 } else { 2 };

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn read(source: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { source.cast::<[f32; 4]>().read() })
    }

    #[inline(always)]
    unsafe fn write(self, target: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { target.cast::<[f32; 4]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn read_i8(source: *const i8) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { source.cast::<[i8; 4]>().read() }.map(f32::from))
    }

    #[inline(always)]
    unsafe fn look_up_nibbles(table: &[f32; 16], source: *const u8, is_high: bool) -> Self {
        // SAFETY: the caller's promise.
        let bytes = unsafe { source.cast::<[u8; 4]>().read() };
        Self::by_lane(|lane| table[usize::from(if is_high { bytes[lane] >> 4 } else { bytes[lane] & 15 })])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // Where the instruction is not certain to exist, a fused one would be a call for each lane.
        if cfg!(target_arch = "aarch64") {
            Self::by_lane(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane]))
        } else {
            self * factor + addend
        }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::by_lane(|lane| if self.0[lane] > other.0[lane] { self.0[lane] } else { other.0[lane] })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self::by_lane(|lane| f32::from_bits(self.0[lane].to_bits() << 23))
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        vectors.map(|Self([a, b, c, d])| (a + c) + (b + d))
    }

    #[inline(always)]
    unsafe fn transpose(source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize) {
        for row in 0..8 {
            for column in 0..8 {
                // SAFETY: the caller's promise.
                unsafe { *target.add(column * target_stride + row) = *source.add(row * source_stride + column) };
            }
        }
    }
}

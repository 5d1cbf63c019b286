//! The operations that every vector type has, and the loops over a row that several kernels share.

use std::ops::{Add, Div, Mul, Sub};

/// The lanes of the widest vector.
pub(crate) const MOST_LANES: usize = 16;

/// A vector of f32 lanes.
///
/// Only `vectorised!` names an implementation, so none is used on a processor that lacks its instructions.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    const REGISTERS: usize;
    /// The tile of sums that a product keeps in registers.
    const TILE_ROWS: usize;
    const TILE_VECTORS: usize;

    fn splat(value: f32) -> Self;

    /// # Safety
    /// `LANES` elements can be read at `source`.
    unsafe fn read(source: *const f32) -> Self;

    /// # Safety
    /// `LANES` elements can be written at `target`.
    unsafe fn write(self, target: *mut f32);

    /// # Safety
    /// `LANES` bytes can be read at `source`.
    unsafe fn read_i8(source: *const i8) -> Self;

    /// The entries of `table` that four bits of each of `LANES` bytes name: the high bits, or else the low.
    ///
    /// # Safety
    /// `LANES` bytes can be read at `source`.
    unsafe fn look_up_nibbles(table: &[f32; 16], source: *const u8, is_high: bool) -> Self;

    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The larger of each pair, or `other` where either is NaN.
    fn max(self, other: Self) -> Self;

    /// Moves the low bits of each lane into its exponent.
    fn low_bits_as_exponent(self) -> Self;

    /// The sum of each vector's lanes.
    fn sums(vectors: [Self; 4]) -> [f32; 4];

    /// Copies 8 x 8 elements, turning rows into columns.
    ///
    /// # Safety
    /// Each pointer starts 8 rows of 8 elements, its stride apart, and the two blocks do not overlap.
    unsafe fn transpose(source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize);

    /// The same vector, which the compiler has to have in a register at this point.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The first elements of `source`, then `padding` if there are too few.
    #[inline(always)]
    fn load_or(source: &[f32], padding: f32) -> Self {
        if source.len() >= Self::LANES {
            // SAFETY: the length was checked.
            return unsafe { Self::read(source.as_ptr()) };
        }
        // SAFETY: no vector is wider than the array.
        unsafe { Self::read(padded(source, padding).as_ptr()) }
    }

    #[inline(always)]
    fn load(source: &[f32]) -> Self {
        Self::load_or(source, 0.0)
    }

    /// Writes as many lanes as `target` has room for.
    #[inline(always)]
    fn store(self, target: &mut [f32]) {
        if target.len() >= Self::LANES {
            // SAFETY: the length was checked.
            unsafe { self.write(target.as_mut_ptr()) }
        } else {
            target.copy_from_slice(&self.to_array()[..target.len()]);
        }
    }

    /// The lanes, then zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MOST_LANES] {
        let mut lanes = [0.0; MOST_LANES];
        // SAFETY: no vector is wider than the array.
        unsafe { self.write(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        Self::sums([self; 4])[0]
    }

    /// The largest lane that is not NaN.
    #[inline(always)]
    fn highest(self) -> f32 {
        self.to_array()[..Self::LANES].iter().copied().fold(f32::NEG_INFINITY, f32::max)
    }

    /// `e` to each lane, within 2 units in the last place. It is 0 below -88, and must not be asked above 88.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding this rounds to a whole number, and leaves that plus the exponent's bias in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let clamped = Self::splat(-88.0).max(self);
        let biased = clamped.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let doublings = biased - Self::splat(ROUNDER);
        let rest = doublings.mul_add(Self::splat(-LN_2_LOW), doublings.mul_add(Self::splat(-LN_2_HIGH), clamped));
        let mut series = Self::splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(1.0 / factorial));
        }
        series * biased.low_bits_as_exponent()
    }
}

#[cold]
fn padded(source: &[f32], padding: f32) -> [f32; MOST_LANES] {
    let mut lanes = [padding; MOST_LANES];
    lanes[..source.len()].copy_from_slice(source);
    lanes
}

/// Where each vector of a row of `len` elements starts.
#[inline(always)]
pub(crate) fn starts<V: Vector>(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(V::LANES)).map(|index| index * V::LANES)
}

/// The largest of `values`.
#[inline(always)]
pub(crate) fn highest<V: Vector>(values: &[f32]) -> f32 {
    let mut highest = V::splat(f32::NEG_INFINITY);
    for part in values.chunks(V::LANES) {
        highest = highest.max(V::load_or(part, f32::NEG_INFINITY));
    }
    highest.highest()
}

/// The sum of the products of two rows.
#[inline(always)]
pub(crate) fn dot<V: Vector>(left: &[f32], right: &[f32]) -> f32 {
    let mut sum = V::zero();
    for (left, right) in left.chunks(V::LANES).zip(right.chunks(V::LANES)) {
        sum = V::load(left).mul_add(V::load(right), sum);
    }
    sum.sum()
}

/// Starts loading the cache line at `address`, which need not be valid.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

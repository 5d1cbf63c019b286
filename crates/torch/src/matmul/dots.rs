//! A few rows times a transposed weight, as dot products, for as many rows as would not fill whole vectors.
//!
//! [`thin`](super::thin) lays the rows across the lanes, so one row costs as much as sixteen. Here the depth lies along
//! the lanes. No lane is empty, but each sum has to be added up across its lanes at the end.

use std::ops::Range;
use std::slice;

use super::operands::{Arithmetic, Operands, with_arithmetic};
use crate::host::{CACHE_LINE, num_threads, share_tasks};
use crate::matrix::{Matrix, piece};
use crate::simd::{CpuKernels, Vector, prefetch};

/// The rows of the weight whose sums are in flight together.
const OUTPUTS: usize = 4;
const MOST_TILE_ROWS: usize = 6;
/// The rows are read again for every tile of outputs, so more would have to come from a slower cache.
const MOST_ROWS: usize = 18;
const TASKS_PER_THREAD: usize = 16;

/// Whether this kernel is faster for `rows` than the one that pads them to whole vectors.
pub(super) fn suits(kernels: CpuKernels, rows: usize) -> bool {
    let padded_rows = rows.next_multiple_of(kernels.lanes());
    rows <= MOST_ROWS && 4 * rows <= 3 * padded_rows
}

/// # Safety
/// The operands can be read and `result` written, their shapes agree, and nothing else uses `result`.
pub(super) unsafe fn multiply(arithmetic: Arithmetic, result: Matrix, left: Matrix, right: Matrix) {
    let weight = right.transposed();
    let num_tasks = (TASKS_PER_THREAD * num_threads()).min(weight.rows.div_ceil(OUTPUTS));
    share_tasks(num_tasks, |tasks| {
        for task in tasks {
            let outputs = piece(weight.rows, OUTPUTS, task, num_tasks);
            // SAFETY: the caller's promise, and no other task has these outputs.
            unsafe { with_arithmetic!(arithmetic, run_task([result, left, weight], outputs)) };
        }
    });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn run_task<V: Vector, O: Operands<V>>([result, left, weight]: [Matrix; 3], outputs: Range<usize>) {
    // The registers hold the sums, a vector of each of the weight's rows, and one of `left`.
    let most_tile_rows = ((V::REGISTERS - 1) / OUTPUTS - 1).min(MOST_TILE_ROWS);
    let num_tiles = left.rows.div_ceil(most_tile_rows);
    let tile_rows = left.rows.div_ceil(num_tiles);
    let depth = left.columns;
    // The tiles ask for the weight's later rows between them, at an even pace.
    let elements_per_step = (OUTPUTS * V::LANES).div_ceil(num_tiles);
    for first in outputs.clone().step_by(OUTPUTS) {
        let strip = weight.part(first..outputs.end.min(first + OUTPUTS), 0..depth);
        let mut upcoming = Upcoming { next: weight.at(first + OUTPUTS, 0), elements_per_step };
        for top in (0..left.rows).step_by(tile_rows) {
            let height = tile_rows.min(left.rows - top);
            let rows = left.part(top..top + height, 0..depth);
            let mut sums = [[0.0; OUTPUTS]; MOST_TILE_ROWS];
            // SAFETY: these are parts of the caller's matrices.
            unsafe {
                match height {
                    1 => sum_products::<V, O, 1>(rows, strip, &mut upcoming, &mut sums),
                    2 => sum_products::<V, O, 2>(rows, strip, &mut upcoming, &mut sums),
                    3 => sum_products::<V, O, 3>(rows, strip, &mut upcoming, &mut sums),
                    4 => sum_products::<V, O, 4>(rows, strip, &mut upcoming, &mut sums),
                    5 => sum_products::<V, O, 5>(rows, strip, &mut upcoming, &mut sums),
                    _ => sum_products::<V, O, MOST_TILE_ROWS>(rows, strip, &mut upcoming, &mut sums),
                }
                for (row, sums) in (top..top + height).zip(&sums) {
                    O::store_row(result, row, first, &sums[..strip.rows]);
                }
            }
        }
    }
}

/// The part of the weight that has not been prefetched yet.
struct Upcoming {
    next: *const f32,
    elements_per_step: usize,
}

impl Upcoming {
    #[inline(always)]
    fn ask(&mut self) {
        let mut asked = 0;
        while asked < self.elements_per_step {
            prefetch(self.next.wrapping_add(asked));
            asked += CACHE_LINE;
        }
        self.next = self.next.wrapping_add(self.elements_per_step);
    }
}

/// Fills the first R of `totals` with the dot products of `left`'s R rows and the rows of `strip`.
///
/// # Safety
/// Both matrices can be read.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn sum_products<V: Vector, O: Operands<V>, const R: usize>(
    left: Matrix,
    strip: Matrix,
    upcoming: &mut Upcoming,
    totals: &mut [[f32; OUTPUTS]; MOST_TILE_ROWS],
) {
    assert!(left.rows == R && left.columns == strip.columns && left.column_stride == 1 && strip.column_stride == 1);
    let depth = left.columns;
    let whole_depth = depth / V::LANES * V::LANES;
    // A short strip repeats its last row, which is cheaper than a loop for each height.
    let mut weight_rows = [strip.start; OUTPUTS];
    for output in 0..OUTPUTS {
        weight_rows[output] = strip.at(output.min(strip.rows - 1), 0);
    }
    let mut sums = [[V::zero(); OUTPUTS]; R];
    for at in (0..whole_depth).step_by(V::LANES) {
        upcoming.ask();
        // SAFETY: the caller's promise, and these lanes are within the depth.
        unsafe { add_products::<V, O, R>(&mut sums, left, &weight_rows, at, V::LANES) };
    }
    if whole_depth < depth {
        // SAFETY: the caller's promise, and these lanes end with the depth.
        unsafe { add_products::<V, O, R>(&mut sums, left, &weight_rows, whole_depth, depth - whole_depth) };
    }
    for row in 0..R {
        totals[row] = V::sums(sums[row]);
    }
}

/// Adds the products of `len` elements of depth, from `at` on. They are at most a vector.
///
/// # Safety
/// Those elements can be read in each row of `left`, and in each of `weight_rows`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn add_products<V: Vector, O: Operands<V>, const R: usize>(
    sums: &mut [[V; OUTPUTS]; R],
    left: Matrix,
    weight_rows: &[*mut f32; OUTPUTS],
    at: usize,
    len: usize,
) {
    let mut weights = [V::zero(); OUTPUTS];
    for output in 0..OUTPUTS {
        // SAFETY: the caller's promise.
        weights[output] = V::load(unsafe { slice::from_raw_parts(weight_rows[output].add(at), len) });
    }
    for row in 0..R {
        // SAFETY: the caller's promise.
        let factors = V::load(unsafe { slice::from_raw_parts(left.at(row, 0).add(at), len) });
        for output in 0..OUTPUTS {
            sums[row][output] = O::mul_add(weights[output], factors, sums[row][output]);
        }
    }
}

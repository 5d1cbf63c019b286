//! The innermost product: a tile of sums stays in registers, while elements of the left operand are broadcast against
//! vectors of the right. Every sum runs in order of depth, so no cut into tiles or threads changes a bit.

use super::operands::{Floats, Operands};
use super::upcoming::{Nothing, Upcoming};
use crate::matrix::{Matrix, piece};
use crate::simd::Vector;

pub(crate) const MOST_TILE_VECTORS: usize = 3;
const MOST_TILE_ROWS: usize = 8;
pub(super) const MOST_WHOLE_ROWS: usize = 24;

/// The fewest rows that are whole tiles, and whole blocks for [`Vector::transpose`].
pub(super) const fn whole_rows(tile_rows: usize) -> usize {
    let mut rows = tile_rows;
    while !rows.is_multiple_of(8) {
        rows += tile_rows;
    }
    assert!(rows <= MOST_WHOLE_ROWS);
    rows
}

/// What becomes of the result's contents.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Replace,
    Add,
}

/// `left x right` for operands that are in cache already.
///
/// # Safety
/// As for [`multiply_tile`].
#[inline(always)]
pub(crate) unsafe fn multiply_block<V: Vector>(result: Matrix, left: Matrix, right: Matrix, mode: Mode) {
    let num_panels = right.columns.div_ceil(V::TILE_VECTORS * V::LANES);
    for panel in 0..num_panels {
        let columns = piece(right.columns, V::LANES, panel, num_panels);
        for first in (0..left.rows).step_by(V::TILE_ROWS) {
            let rows = first..left.rows.min(first + V::TILE_ROWS);
            let result = result.part(rows.clone(), columns.clone());
            let left = left.part(rows, 0..left.columns);
            // SAFETY: these are parts of the caller's matrices.
            unsafe {
                multiply_tile::<V, Floats, false>(
                    result,
                    left,
                    right.part(0..right.rows, columns.clone()),
                    mode,
                    Nothing,
                )
            };
        }
    }
}

/// `left x right`, of at most [`Vector::TILE_ROWS`] rows and [`Vector::TILE_VECTORS`] whole vectors. `result` may lack
/// the last columns. `IS_PACKED` says that the rows of `right` have no gaps between them, and that the column stride of
/// `left` is a constant where this is called. It unrolls the loop.
///
/// # Safety
/// The operands can be read and `result` written, and nothing else uses `result`.
#[inline(always)]
pub(super) unsafe fn multiply_tile<V: Vector, O: Operands<V>, const IS_PACKED: bool>(
    result: Matrix,
    left: Matrix,
    right: Matrix,
    mode: Mode,
    next: impl Upcoming,
) {
    // The registers hold the sums, a row of `right` and an element of `left`. With none to spare, the compiler moves
    // sums to memory, which halves the speed.
    const { assert!((V::TILE_ROWS + 1) * V::TILE_VECTORS + 1 < V::REGISTERS) };
    assert!(left.columns == right.rows && result.rows == left.rows && (1..=V::TILE_ROWS).contains(&left.rows));
    assert!(right.column_stride == 1 && result.column_stride == 1);
    assert!(right.columns == result.columns.next_multiple_of(V::LANES));
    assert!(!IS_PACKED || right.row_stride == right.columns);
    // SAFETY: the caller's promise, and the checks above.
    unsafe {
        match right.columns / V::LANES {
            1 => finish(sum_products::<V, O, _, IS_PACKED, 1>(left, right, next), result, mode),
            2 => finish(sum_products::<V, O, _, IS_PACKED, 2>(left, right, next), result, mode),
            3 if V::TILE_VECTORS == 3 => finish(sum_products::<V, O, _, IS_PACKED, 3>(left, right, next), result, mode),
            vectors => unreachable!("a tile of {vectors} vectors"),
        }
    }
}

/// # Safety
/// Both operands can be read, `left` has a row, and `right` has N vectors for each column of `left`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn sum_products<V: Vector, O: Operands<V>, U: Upcoming, const IS_PACKED: bool, const N: usize>(
    left: Matrix,
    right: Matrix,
    mut next: U,
) -> [[V; N]; MOST_TILE_ROWS] {
    let mut sums = [[V::zero(); N]; MOST_TILE_ROWS];
    // A short tile repeats its last row, which is cheaper than a loop for each height.
    let mut rows = [left.start; MOST_TILE_ROWS];
    for row in 0..V::TILE_ROWS {
        rows[row] = left.at(row.min(left.rows - 1), 0);
    }
    let right = if IS_PACKED { Matrix { row_stride: N * V::LANES, ..right } } else { right };
    macro_rules! take_steps {
        ($($step:expr),*) => {{$(
            if $step.is_multiple_of(U::STEPS) {
                next.ask();
            }
            // SAFETY: the caller's promise.
            unsafe { add_step::<V, O, IS_PACKED, N>(&mut sums, &rows, $step * left.column_stride, right.at($step, 0)) };
        )*}};
    }
    // Unrolling pays only where the strides are constants. Otherwise the addresses take more registers than there are.
    let round_len = if IS_PACKED { 4 } else { U::STEPS };
    let whole_rounds = left.columns / round_len;
    for round in 0..whole_rounds {
        let first = round * round_len;
        if IS_PACKED {
            take_steps!(first, first + 1, first + 2, first + 3);
        } else {
            for index in 0..round_len {
                take_steps!(first + index);
            }
        }
    }
    for step in whole_rounds * round_len..left.columns {
        take_steps!(step);
    }
    sums
}

/// One step of depth.
///
/// # Safety
/// An element can be read at `offset` in each of the tile's `rows`, and N vectors at `vectors`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn add_step<V: Vector, O: Operands<V>, const IS_UNROLLED: bool, const N: usize>(
    sums: &mut [[V; N]; MOST_TILE_ROWS],
    rows: &[*mut f32; MOST_TILE_ROWS],
    offset: usize,
    vectors: *const f32,
) {
    let mut factors = [V::zero(); N];
    for vector in 0..N {
        // SAFETY: the caller's promise.
        factors[vector] = unsafe { V::read(vectors.add(vector * V::LANES)) };
    }
    for row in 0..V::TILE_ROWS {
        // SAFETY: the caller's promise.
        let element = V::splat(unsafe { *rows[row].add(offset) });
        for vector in 0..N {
            let sum = O::mul_add(element, factors[vector], sums[row][vector]);
            // Left to itself, the compiler interleaves unrolled steps, and moves the sums to memory to make room.
            sums[row][vector] = if IS_UNROLLED { sum.pinned() } else { sum };
        }
    }
}

/// # Safety
/// `result` can be written, and its last column is in the last of the N vectors.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn finish<V: Vector, const N: usize>(sums: [[V; N]; MOST_TILE_ROWS], result: Matrix, mode: Mode) {
    if (result.rows, result.columns) == (V::TILE_ROWS, N * V::LANES) {
        for row in 0..V::TILE_ROWS {
            for vector in 0..N {
                let sum = sums[row][vector];
                let target = result.start.wrapping_add(row * result.row_stride + vector * V::LANES);
                // SAFETY: the result is a whole tile.
                unsafe { if mode == Mode::Add { sum + V::read(target) } else { sum }.write(target) };
            }
        }
        return;
    }
    // Only this copy is indexed by what varies, so only it has to be in memory.
    let mut spilled = [[V::zero(); N]; MOST_TILE_ROWS];
    for row in 0..V::TILE_ROWS {
        for vector in 0..N {
            spilled[row][vector] = sums[row][vector];
        }
    }
    for row in 0..result.rows {
        // SAFETY: the caller's promise.
        let target = unsafe { result.row_mut(row) };
        for (target, &sum) in target.chunks_mut(V::LANES).zip(&spilled[row]) {
            if mode == Mode::Add { sum + V::load(target) } else { sum }.store(target);
        }
    }
}

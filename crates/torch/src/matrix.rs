//! A view of f32 elements by row and column.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::simd::Vector;

/// A strided view of a matrix. It borrows nothing, so whoever reads or writes through it answers for the memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Matrix {
    pub start: *mut f32,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

// SAFETY: every access is unsafe, and its caller keeps threads apart.
unsafe impl Sync for Matrix {}

impl Matrix {
    pub fn of(tensor: &Tensor) -> Self {
        assert!(tensor.device() == Device::Cpu && tensor.kind() == Kind::Float, "not f32 on the CPU: {tensor:?}");
        let &[rows, columns] = &tensor.size()[..] else { panic!("a matrix has two axes: {tensor:?}") };
        let &[row_stride, column_stride] = &tensor.stride()[..] else { unreachable!("each axis has a stride") };
        let column_stride = if columns == 1 { 1 } else { column_stride };
        let [rows, columns, row_stride, column_stride] = [rows, columns, row_stride, column_stride].map(|n| n as usize);
        Self { start: tensor.data_ptr().cast(), rows, columns, row_stride, column_stride }
    }

    /// The first elements of `buffer`, row after row.
    pub fn within(buffer: &mut [f32], rows: usize, columns: usize) -> Self {
        Self { start: buffer[..rows * columns].as_mut_ptr(), rows, columns, row_stride: columns, column_stride: 1 }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.row_stride + column * self.column_stride)
    }

    #[inline(always)]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        Self { start: self.at(rows.start, columns.start), rows: rows.len(), columns: columns.len(), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        let Self { start, rows, columns, row_stride, column_stride } = self;
        Self { start, rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride }
    }

    /// # Safety
    /// The memory is alive, and nothing writes to the row while the slice is in use.
    #[inline(always)]
    pub unsafe fn row<'a>(self, row: usize) -> &'a [f32] {
        assert!(row < self.rows && self.column_stride == 1);
        // SAFETY: the caller's promise, and the check above.
        unsafe { std::slice::from_raw_parts(self.at(row, 0), self.columns) }
    }

    /// # Safety
    /// The memory is alive, and nothing else uses the row while the slice is in use.
    #[inline(always)]
    pub unsafe fn row_mut<'a>(self, row: usize) -> &'a mut [f32] {
        assert!(row < self.rows && self.column_stride == 1);
        // SAFETY: the caller's promise, and the check above.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0), self.columns) }
    }

    /// Fills the matrix with zeros.
    ///
    /// # Safety
    /// The matrix can be written.
    #[inline(always)]
    pub unsafe fn clear(self) {
        for row in 0..self.rows {
            // SAFETY: the caller's promise.
            unsafe { self.row_mut(row) }.fill(0.0);
        }
    }

    /// Whether the two may share memory. Neither may be empty.
    pub fn overlaps(self, other: Self) -> bool {
        let last = |matrix: Self| matrix.at(matrix.rows - 1, matrix.columns - 1);
        self.start <= last(other) && other.start <= last(self)
    }

    /// Copies `source` to the first columns, and zeroes any others.
    ///
    /// # Safety
    /// `source` can be read and `self` written, and they do not overlap.
    #[inline(always)]
    pub unsafe fn fill_from<V: Vector>(self, source: Self) {
        assert!(self.column_stride == 1 && self.rows == source.rows && self.columns >= source.columns);
        let mut done_rows = 0;
        let mut done_columns = 0;
        // SAFETY: the caller's promise, and every index is within the shapes that were just checked.
        unsafe {
            if self.columns > source.columns {
                for row in 0..self.rows {
                    self.at(row, source.columns).write_bytes(0, self.columns - source.columns);
                }
            }
            if source.column_stride == 1 {
                done_rows = source.rows;
                done_columns = source.columns / V::LANES * V::LANES;
                for row in 0..done_rows {
                    for vector in 0..done_columns / V::LANES {
                        V::read(source.at(row, vector * V::LANES)).write(self.at(row, vector * V::LANES));
                    }
                }
            } else if source.row_stride == 1 {
                done_rows = source.rows / 8 * 8;
                done_columns = source.columns / 8 * 8;
                for column in (0..done_columns).step_by(8) {
                    for row in (0..done_rows).step_by(8) {
                        V::transpose(
                            source.at(row, column),
                            source.column_stride,
                            self.at(row, column),
                            self.row_stride,
                        );
                    }
                }
            }
            for (rows, columns) in
                [(0..done_rows, done_columns..source.columns), (done_rows..self.rows, 0..source.columns)]
            {
                for column in columns {
                    for row in rows.clone() {
                        *self.at(row, column) = *source.at(row, column);
                    }
                }
            }
        }
    }
}

/// Piece `index` of `count` nearly equal ones of `0..len`, cut at multiples of `unit`.
#[inline(always)]
pub(crate) fn piece(len: usize, unit: usize, index: usize, count: usize) -> Range<usize> {
    let cut = |index: usize| (len.div_ceil(unit) * index / count * unit).min(len);
    cut(index)..cut(index + 1)
}

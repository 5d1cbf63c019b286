//! A block of queries: which keys it sees, and copying between the heads and its workspace.

use std::ops::Range;

use crate::matrix::Matrix;
use crate::simd::{Vector, starts};

/// C.
pub(super) const CHUNK_KEYS: usize = 64;

pub(super) struct Block<'a> {
    pub subtree_ends: &'a [usize],
    pub kv_head: usize,
    pub group: usize,
    pub head_dim: usize,
    /// Each is a node times `group`, plus a head's place in the group.
    pub queries: Range<usize>,
}

impl Block<'_> {
    /// The nodes that any of its queries sees.
    pub fn keys(&self) -> Vec<usize> {
        let (first, end) = (self.queries.start / self.group, self.queries.end.div_ceil(self.group));
        let (mut keys, mut node) = (Vec::new(), 0);
        while node < end {
            if self.subtree_ends[node] > first {
                keys.push(node);
                node += 1;
            } else {
                node = self.subtree_ends[node];
            }
        }
        keys
    }

    /// The node and the head of each lane.
    #[inline(always)]
    pub fn lanes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.queries.clone().map(|query| (query / self.group, self.kv_head * self.group + query % self.group))
    }

    /// The same for a chunk of `keys`.
    #[inline(always)]
    pub fn places(&self, keys: &[usize]) -> impl Iterator<Item = (usize, usize)> {
        keys.iter().map(|&node| (node, self.kv_head))
    }

    /// One head of one node, within `heads`.
    #[inline(always)]
    pub fn head(&self, heads: Matrix, (node, head): (usize, usize)) -> Matrix {
        heads.part(node..node + 1, head * self.head_dim..(head + 1) * self.head_dim)
    }

    /// Copies the heads at `places` to the first rows of `target`, times `factor` and padded with zeros.
    ///
    /// # Safety
    /// `heads` can be read and `target` written.
    #[inline(always)]
    pub unsafe fn gather<V: Vector>(
        &self,
        target: Matrix,
        heads: Matrix,
        places: impl Iterator<Item = (usize, usize)>,
        factor: f32,
    ) {
        for (row, place) in places.enumerate() {
            // SAFETY: the caller's promise.
            let (target, source) = unsafe { (target.row_mut(row), self.head(heads, place).row(0)) };
            for at in starts::<V>(source.len()) {
                (V::load(&source[at..]) * V::splat(factor)).store(&mut target[at..]);
            }
        }
    }

    /// Hides each of `keys` from the lanes that do not see it, in `scores` [C, W].
    ///
    /// # Safety
    /// `scores` can be written.
    #[inline(always)]
    pub unsafe fn mask(&self, scores: Matrix, keys: &[usize]) {
        let lane_of =
            |node: usize| (node * self.group).clamp(self.queries.start, self.queries.end) - self.queries.start;
        for (row, &key) in keys.iter().enumerate() {
            // SAFETY: the caller's promise.
            let scores = unsafe { scores.row_mut(row) };
            scores[..lane_of(key)].fill(f32::NEG_INFINITY);
            scores[lane_of(self.subtree_ends[key])..].fill(f32::NEG_INFINITY);
        }
    }

    pub fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

/// Takes a matrix from the front of `workspace`.
#[inline(always)]
pub(super) fn carve(workspace: &mut &mut [f32], rows: usize, columns: usize) -> Matrix {
    Matrix::within(workspace.split_off_mut(..rows * columns).expect("the workspace is large enough"), rows, columns)
}

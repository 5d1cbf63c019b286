//! A block of queries: which keys it sees, and copying between the heads and its workspace.

use std::ops::Range;

use crate::matrix::Matrix;
use crate::simd::{Vector, starts};

/// How many keys a block takes at a time.
pub(super) const CHUNK_KEYS: usize = 64;

/// A sliding window, in which a node sees only the `length` positions that end with its own.
#[derive(Debug, Clone, Copy)]
pub(super) struct Window<'a> {
    pub length: usize,
    /// The position of each node.
    pub positions: &'a [usize],
}

pub(super) struct Block<'a> {
    pub subtree_ends: &'a [usize],
    pub window: Option<Window<'a>>,
    pub kv_head: usize,
    pub group: usize,
    pub head_dim: usize,
    /// Each is a node times `group`, plus a head's place in the group.
    pub queries: Range<usize>,
}

impl Block<'_> {
    /// The nodes whose queries it has.
    fn nodes(&self) -> Range<usize> {
        self.queries.start / self.group..self.queries.end.div_ceil(self.group)
    }

    /// The nodes that any of its queries may see.
    pub fn keys(&self) -> Vec<usize> {
        let nodes = self.nodes();
        let mut keys = Vec::new();
        let mut node = 0;
        while node < nodes.end {
            if self.subtree_ends[node] > nodes.start {
                keys.push(node);
                node += 1;
            } else {
                node = self.subtree_ends[node];
            }
        }
        if let Some(Window { length, positions }) = self.window {
            let lowest = positions[nodes].iter().min().expect("a block has queries");
            keys.retain(|&key| positions[key] + length > *lowest);
        }
        keys
    }

    /// The node and the head of each lane.
    #[inline(always)]
    pub fn lanes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.queries.clone().map(|query| (query / self.group, self.kv_head * self.group + query % self.group))
    }

    /// The node and the head of each of `keys`.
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
            if let Some(Window { length, positions }) = self.window {
                for node in self.nodes().filter(|&node| positions[node] >= positions[key] + length) {
                    scores[lane_of(node)..lane_of(node + 1)].fill(f32::NEG_INFINITY);
                }
            }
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

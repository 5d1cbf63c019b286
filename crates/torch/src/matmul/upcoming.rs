//! Prefetching: a tile asks for memory as it works, so that it is in cache when its turn comes. Nothing here reads it.

use crate::host::CACHE_LINE;
use crate::simd::prefetch;

/// The memory that a tile prefetches.
pub(super) trait Upcoming {
    /// The steps of depth between two requests.
    const STEPS: usize;

    /// Prefetches the next lines.
    fn ask(&mut self);
}

/// Prefetches nothing, for operands that are in cache already.
pub(super) struct Nothing;

impl Upcoming for Nothing {
    const STEPS: usize = 1;

    #[inline(always)]
    fn ask(&mut self) {}
}

/// Asks for N lines, `stride` apart, and then moves on by `advance`, until it has done so `times` times.
pub(super) struct Lines<const N: usize> {
    pub start: *const f32,
    pub stride: usize,
    pub advance: usize,
    pub times: usize,
}

impl<const N: usize> Upcoming for Lines<N> {
    const STEPS: usize = CACHE_LINE;

    #[inline(always)]
    fn ask(&mut self) {
        if self.times > 0 {
            for line in 0..N {
                prefetch(self.start.wrapping_add(line * self.stride));
            }
            self.start = self.start.wrapping_add(self.advance);
            self.times -= 1;
        }
    }
}

impl<A: Upcoming, B: Upcoming> Upcoming for (A, B) {
    const STEPS: usize = A::STEPS;

    #[inline(always)]
    fn ask(&mut self) {
        const { assert!(A::STEPS == B::STEPS) };
        self.0.ask();
        self.1.ask();
    }
}

/// Contiguous memory, a line at a time. Requests that come in bursts take all of a core's fill buffers, and the tile's
/// own loads then wait behind them.
pub(super) struct Stream {
    pub start: *const f32,
    pub elements_per_step: usize,
}

impl Stream {
    /// With more elements in a step, the requests would skip cache lines.
    pub const MOST_ELEMENTS_PER_STEP: usize = CACHE_LINE / Self::STEPS;
}

impl Upcoming for Stream {
    const STEPS: usize = 2;

    #[inline(always)]
    fn ask(&mut self) {
        prefetch(self.start);
        self.start = self.start.wrapping_add(Self::STEPS * self.elements_per_step);
    }
}

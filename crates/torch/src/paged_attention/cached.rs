//! How the CPU kernels read the KV cache, in f32 or in bf16.

use crate::host::CACHE_LINE;
use crate::simd::{MOST_LANES, Vector, prefetch};

/// How far ahead the kernels ask for pages. They are scattered, so the processor cannot foresee them.
pub(super) const PREFETCH_PAGES: usize = 16;

/// One key-value head of every page.
pub(super) struct CachedHead<'a, T> {
    pub keys: &'a [T],
    pub values: &'a [T],
    pub stride: usize,
    pub offset: usize,
    pub head_dim: usize,
}

impl<T> CachedHead<'_, T> {
    #[inline(always)]
    pub fn of_page<'a>(&self, cache: &'a [T], page: u32) -> &'a [T] {
        &cache[page as usize * self.stride + self.offset..][..self.head_dim]
    }

    #[inline(always)]
    pub fn prefetch(&self, cache: &[T], page: u32) {
        self.of_page(cache, page)
            .chunks(size_of::<[f32; CACHE_LINE]>() / size_of::<T>())
            .for_each(|line| prefetch(line.as_ptr()));
    }
}

pub(super) trait Float: Copy + Send + Sync {
    /// The first `elements`, then zeros if there are too few.
    fn load<V: Vector>(elements: &[Self]) -> V;
}

impl Float for f32 {
    #[inline(always)]
    fn load<V: Vector>(elements: &[Self]) -> V {
        V::load(elements)
    }
}

/// The upper half of an f32.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Bf16(u16);

impl Float for Bf16 {
    #[inline(always)]
    fn load<V: Vector>(elements: &[Self]) -> V {
        let mut lanes = [0.0; MOST_LANES];
        for (lane, element) in lanes[..V::LANES].iter_mut().zip(elements) {
            *lane = f32::from_bits(u32::from(element.0) << 16);
        }
        V::load(&lanes)
    }
}

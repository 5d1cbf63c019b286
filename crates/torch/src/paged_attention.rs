//! Attention of single tokens to a KV cache whose pages each hold one token.
//!
//! Shapes: R rows, P pages, C the longest context, Q query heads, K key-value heads, D head size.

use std::cell::OnceCell;

use tch::{Device, Kind, Tensor};

use crate::MaskedAttention;
use crate::host::{Elements, indices, parallel_for};

/// How far ahead the CPU kernel asks for pages. They are scattered, so the processor cannot foresee them.
const PREFETCH_PAGES: usize = 16;

/// For each query row, the pages that it attends to.
#[derive(Debug)]
pub struct PagedRows<'a> {
    contexts: Vec<&'a [u32]>,
    pages_needed: usize,
    /// The contexts as a padded table [R * C] and its mask [R, 1, 1, C], made once for all layers.
    padded: OnceCell<(Tensor, MaskedAttention)>,
}

impl<'a> PagedRows<'a> {
    /// One row for each context, none of which is empty.
    pub fn new(contexts: Vec<&'a [u32]>) -> Self {
        assert!(contexts.iter().all(|pages| !pages.is_empty()));
        let pages_needed = contexts.iter().copied().flatten().max().map_or(0, |&page| page as usize + 1);
        Self { contexts, pages_needed, padded: OnceCell::new() }
    }

    /// The most new tokens of one sequence that are worth taking as separate rows on `device`.
    pub fn most_rows_per_sequence(device: Device) -> usize {
        if device == Device::Cpu { 32 } else { 1 }
    }

    /// Attends `queries` [R, Q, D] to `keys` and `values` [P, K, D], giving [R, Q, D].
    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
        match (queries.device(), keys.kind()) {
            (Device::Cpu, Kind::Float) => self.attend_in_place::<f32>(queries, keys, values),
            (Device::Cpu, Kind::BFloat16) => self.attend_in_place::<Bf16>(queries, keys, values),
            _ => self.attend_generic(queries, keys, values),
        }
    }

    /// The device-generic twin of [`attend`](Self::attend), which copies each row's context.
    pub fn attend_generic(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
        let (table, attention) = self.padded.get_or_init(|| self.pad(queries.device()));
        let (rows, (_, kv_heads, head_dim)) =
            (self.contexts.len() as i64, keys.size3().expect("pages have three axes"));
        let gather = |cache: &Tensor| cache.index_select(0, table).view([rows, -1, kv_heads, head_dim]).transpose(1, 2);
        // The heads that share a key stand in for query positions, so no kernel has to know about groups.
        let grouped = queries.reshape([rows, kv_heads, -1, head_dim]);
        attention.attend(&grouped, &gather(keys), &gather(values)).reshape(queries.size())
    }

    fn pad(&self, device: Device) -> (Tensor, MaskedAttention) {
        let longest = self.contexts.iter().map(|pages| pages.len()).max().unwrap_or(0);
        // Padding repeats a real page, because an unwritten one may hold NaN, which no mask removes.
        let table = self.contexts.iter().flat_map(|pages| (0..longest).map(|at| *pages.get(at).unwrap_or(&pages[0])));
        let lengths = indices(self.contexts.iter().map(|pages| pages.len()), device).view([-1, 1, 1, 1]);
        (indices(table, device), MaskedAttention::new(indices(0..longest, device).lt_tensor(&lengths)))
    }

    /// Reads the cache where it lies.
    fn attend_in_place<T: Float>(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
        let (&[rows, heads, head_dim], &[pages, kv_heads, _]) = (&queries.size()[..], &keys.size()[..]) else {
            panic!("queries and pages have three axes");
        };
        assert!(rows as usize == self.contexts.len() && self.pages_needed <= pages as usize && heads % kv_heads == 0);
        assert!(keys.size() == [pages, kv_heads, head_dim] && values.size() == keys.size());
        let scaled = (queries.to_kind(Kind::Float) * (head_dim as f64).powf(-0.5)).contiguous();
        let output = scaled.zeros_like();
        let (kv_heads, head_dim, group_len) =
            (kv_heads as usize, head_dim as usize, (heads / kv_heads * head_dim) as usize);
        let (query_elements, output_elements) = (Elements::<f32>::of(&scaled), Elements::<f32>::of(&output));
        let (keys, values, contexts) = (Elements::<T>::of(keys), Elements::<T>::of(values), &self.contexts);

        parallel_for(contexts.len() * kv_heads, 1, |tasks| {
            let mut scores = Vec::new();
            for task in tasks {
                // Consecutive tasks are rows, so each thread gets long and short contexts alike.
                let (kv_head, row) = (task / contexts.len(), task % contexts.len());
                let start = (row * kv_heads + kv_head) * group_len;
                // SAFETY: the tensors outlive the loop, and each task writes only its own heads of its own row.
                let (queries, output, keys, values) = unsafe {
                    (query_elements.all(), output_elements.part(start..start + group_len), keys.all(), values.all())
                };
                let head =
                    CachedHead { keys, values, stride: kv_heads * head_dim, offset: kv_head * head_dim, head_dim };
                head.attend(&queries[start..start + group_len], contexts[row], &mut scores, output);
            }
        });
        output.to_kind(queries.kind())
    }
}

/// One key-value head of every page.
struct CachedHead<'a, T> {
    keys: &'a [T],
    values: &'a [T],
    stride: usize,
    offset: usize,
    head_dim: usize,
}

impl<T: Float> CachedHead<'_, T> {
    fn attend(&self, queries: &[f32], pages: &[u32], scores: &mut Vec<f32>, output: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn widened(body: impl FnOnce()) {
                body();
            }
            // SAFETY: the processor has AVX2.
            return unsafe {
                widened(
                    #[inline(always)]
                    || self.attend_portably(queries, pages, scores, output),
                )
            };
        }
        self.attend_portably(queries, pages, scores, output);
    }

    #[inline(always)]
    fn attend_portably(&self, queries: &[f32], pages: &[u32], scores: &mut Vec<f32>, output: &mut [f32]) {
        let (context, span) = (pages.len(), |page: u32| page as usize * self.stride + self.offset);
        scores.resize(queries.len() / self.head_dim * context, 0.0);
        for (at, &page) in pages.iter().enumerate() {
            if let Some(&ahead) = pages.get(at + PREFETCH_PAGES) {
                prefetch(&self.keys[span(ahead)..][..self.head_dim]);
            }
            let key = &self.keys[span(page)..][..self.head_dim];
            for (head, query) in queries.chunks_exact(self.head_dim).enumerate() {
                scores[head * context + at] = dot(query, key);
            }
        }
        scores.chunks_exact_mut(context).for_each(softmax);
        for (at, &page) in pages.iter().enumerate() {
            if let Some(&ahead) = pages.get(at + PREFETCH_PAGES) {
                prefetch(&self.values[span(ahead)..][..self.head_dim]);
            }
            let value = &self.values[span(page)..][..self.head_dim];
            for (head, output) in output.chunks_exact_mut(self.head_dim).enumerate() {
                let weight = scores[head * context + at];
                output.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value.widen());
            }
        }
    }
}

/// Starts loading `elements` into the processor's cache.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch<T>(elements: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for cache_line in elements.chunks(64 / size_of::<T>()) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(cache_line.as_ptr().cast()) };
    }
}

#[inline(always)]
fn dot<T: Float>(left: &[f32], right: &[T]) -> f32 {
    // Separate running sums let the compiler vectorise without reordering additions.
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..8 {
            sums[lane] += left[lane] * right[lane].widen();
        }
    }
    let rest: f32 = left_rest.iter().zip(right_rest).map(|(left, right)| left * right.widen()).sum();
    sums.iter().sum::<f32>() + rest
}

fn softmax(scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}

trait Float: Copy + Send + Sync {
    fn widen(self) -> f32;
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

/// The upper half of an f32.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Bf16(u16);

impl Float for Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }
}

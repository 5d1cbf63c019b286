//! Attention of single tokens to a KV cache whose pages each hold one token.
//!
//! Shapes: R rows, P pages, C the longest context, Q query heads, K key-value heads, D head size.

use std::cell::OnceCell;

use tch::{Device, Kind, Tensor};

use crate::host::{CACHE_LINE, Elements, indices, share_tasks, to_vec};
use crate::masked_attention::MaskedAttention;
use crate::simd::{CpuKernels, MOST_LANES, Vector, highest, prefetch, starts, vectorised};

/// How far ahead the CPU kernel asks for pages. They are scattered, so the processor cannot foresee them.
const PREFETCH_PAGES: usize = 16;
/// How many keys, or vectors of a value, have sums in flight together.
const SUMS: usize = 4;
/// The query heads that take their values together. More would not fit in AVX2's registers.
const MOST_HEADS: usize = 3;
/// Neighbouring rows mostly share a prefix. One thread takes this many, and so fetches it from memory once.
const ROWS_PER_TASK: usize = 4;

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

    /// Attends `queries` [R, Q, D] to `keys` and `values` [P, K, D], giving [R, Q, D]. Any `sinks` \[Q\] are f32.
    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, sinks: Option<&Tensor>) -> Tensor {
        match (queries.device(), keys.kind(), CpuKernels::chosen()) {
            (Device::Cpu, Kind::Float, Some(kernels)) => {
                self.attend_in_place::<f32>(kernels, [queries, keys, values], sinks)
            }
            (Device::Cpu, Kind::BFloat16, Some(kernels)) => {
                self.attend_in_place::<Bf16>(kernels, [queries, keys, values], sinks)
            }
            _ => self.attend_generic(queries, keys, values, sinks),
        }
    }

    /// The device-generic twin of [`attend`](Self::attend), which copies each row's context.
    pub fn attend_generic(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, sinks: Option<&Tensor>) -> Tensor {
        let (table, attention) = self.padded.get_or_init(|| self.pad(queries.device()));
        let rows = self.contexts.len() as i64;
        let (_, kv_heads, head_dim) = keys.size3().expect("pages have three axes");
        let gather = |cache: &Tensor| cache.index_select(0, table).view([rows, -1, kv_heads, head_dim]).transpose(1, 2);
        // The heads that share a key stand in for query positions, so no kernel has to know about groups.
        let grouped = queries.reshape([rows, kv_heads, -1, head_dim]);
        let sinks = sinks.map(|sinks| sinks.view([kv_heads, -1]));
        attention.attend(&grouped, &gather(keys), &gather(values), sinks.as_ref()).reshape(queries.size())
    }

    fn pad(&self, device: Device) -> (Tensor, MaskedAttention) {
        let longest = self.contexts.iter().map(|pages| pages.len()).max().unwrap_or(0);
        // Padding repeats a real page, because an unwritten one may hold NaN, which no mask removes.
        let table = self.contexts.iter().flat_map(|pages| (0..longest).map(|at| *pages.get(at).unwrap_or(&pages[0])));
        let lengths = indices(self.contexts.iter().map(|pages| pages.len()), device).view([-1, 1, 1, 1]);
        (indices(table, device), MaskedAttention::new(indices(0..longest, device).lt_tensor(&lengths)))
    }

    /// Reads the cache where it lies.
    fn attend_in_place<T: Float>(
        &self,
        kernels: CpuKernels,
        [queries, keys, values]: [&Tensor; 3],
        sinks: Option<&Tensor>,
    ) -> Tensor {
        let &[rows, heads, head_dim] = &queries.size()[..] else { panic!("queries have three axes") };
        let &[pages, kv_heads, _] = &keys.size()[..] else { panic!("pages have three axes") };
        assert!(rows as usize == self.contexts.len() && self.pages_needed <= pages as usize && heads % kv_heads == 0);
        assert!(keys.size() == [pages, kv_heads, head_dim] && values.size() == keys.size());
        let widened = queries.to_kind(Kind::Float).contiguous();
        let output = widened.empty_like();
        let group_len = (heads / kv_heads * head_dim) as usize;
        let kv_heads = kv_heads as usize;
        let head_dim = head_dim as usize;
        let query_elements = Elements::<f32>::of(&widened);
        let output_elements = Elements::<f32>::of(&output);
        let keys = Elements::<T>::of(keys);
        let values = Elements::<T>::of(values);
        let contexts = &self.contexts;
        let sinks = sinks.map_or_else(|| vec![f32::NEG_INFINITY; heads as usize], to_vec);
        let sinks_by_group = Vec::from_iter(sinks.chunks_exact(heads as usize / kv_heads));

        let row_groups = contexts.len().div_ceil(ROWS_PER_TASK);
        share_tasks(row_groups * kv_heads, |tasks| {
            let mut scores = Vec::new();
            for task in tasks {
                let kv_head = task % kv_heads;
                let first_row = task / kv_heads * ROWS_PER_TASK;
                let sinks = sinks_by_group[kv_head];
                for (row, pages) in contexts.iter().enumerate().skip(first_row).take(ROWS_PER_TASK) {
                    let own = (row * kv_heads + kv_head) * group_len..(row * kv_heads + kv_head + 1) * group_len;
                    // SAFETY: the tensors outlive the loop, and each task writes only its own heads of its own rows.
                    let (queries, output, keys, values) = unsafe {
                        (&query_elements.all()[own.clone()], output_elements.part(own), keys.all(), values.all())
                    };
                    let head =
                        CachedHead { keys, values, stride: kv_heads * head_dim, offset: kv_head * head_dim, head_dim };
                    vectorised!(kernels, attend_group::<T>(&head, queries, sinks, pages, &mut scores, output));
                }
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

impl<T> CachedHead<'_, T> {
    #[inline(always)]
    fn of_page<'a>(&self, cache: &'a [T], page: u32) -> &'a [T] {
        &cache[page as usize * self.stride + self.offset..][..self.head_dim]
    }

    #[inline(always)]
    fn prefetch(&self, cache: &[T], page: u32) {
        self.of_page(cache, page)
            .chunks(size_of::<[f32; CACHE_LINE]>() / size_of::<T>())
            .for_each(|line| prefetch(line.as_ptr()));
    }
}

/// Attends the query heads that share `head`. A head with no sink has one of minus infinity.
#[inline(always)]
fn attend_group<V: Vector, T: Float>(
    head: &CachedHead<'_, T>,
    queries: &[f32],
    sinks: &[f32],
    pages: &[u32],
    scores: &mut Vec<f32>,
    output: &mut [f32],
) {
    let dim = head.head_dim;
    let padded_len = (pages.len() + 1).next_multiple_of(MOST_LANES);
    scores.resize(queries.len() / dim * padded_len, 0.0);
    pages.iter().take(PREFETCH_PAGES).for_each(|&page| head.prefetch(head.keys, page));
    for first in (0..pages.len()).step_by(SUMS) {
        let mut keys = [&head.keys[..0]; SUMS];
        for (index, key) in keys.iter_mut().enumerate() {
            let page = pages[(first + index).min(pages.len() - 1)];
            *key = head.of_page(head.keys, page);
            // The last keys ask for the first values.
            let ahead = first + index + PREFETCH_PAGES;
            match pages.get(ahead) {
                Some(&page) => head.prefetch(head.keys, page),
                None => head.prefetch(head.values, pages[ahead % pages.len()]),
            }
        }
        for (query, scores) in queries.chunks_exact(dim).zip(scores.chunks_exact_mut(padded_len)) {
            scores[first..first + SUMS].copy_from_slice(&dots::<V, T>(query, keys));
        }
    }
    for (scores, sink) in scores.chunks_exact_mut(padded_len).zip(sinks) {
        scores[pages.len()..].fill(f32::NEG_INFINITY);
        // The keys' scores are not scaled yet, and the sink's is scaled with them.
        scores[pages.len()] = sink * (dim as f32).sqrt();
    }
    for (output, scores) in output.chunks_mut(MOST_HEADS * dim).zip(scores.chunks_mut(MOST_HEADS * padded_len)) {
        match output.len() / dim {
            1 => mix_values::<V, T, 1>(head, pages, scores, output),
            2 => mix_values::<V, T, 2>(head, pages, scores, output),
            _ => mix_values::<V, T, MOST_HEADS>(head, pages, scores, output),
        }
    }
}

/// Weights the values by the softmax of the padded `scores` of H query heads.
#[inline(always)]
fn mix_values<V: Vector, T: Float, const H: usize>(
    head: &CachedHead<'_, T>,
    pages: &[u32],
    scores: &mut [f32],
    output: &mut [f32],
) {
    let dim = head.head_dim;
    let padded_len = scores.len() / H;
    let mut shares = [V::zero(); H];
    let mut weights = [&[][..]; H];
    for (query, scores) in scores.chunks_exact_mut(padded_len).enumerate() {
        shares[query] = V::splat(exponentiate::<V>(scores, (dim as f32).sqrt().recip()).recip());
        weights[query] = &scores[..pages.len()];
    }
    let whole = dim / (SUMS * V::LANES) * (SUMS * V::LANES);
    if whole == 0 {
        pages.iter().skip(PREFETCH_PAGES).for_each(|&page| head.prefetch(head.values, page));
    }
    for first in (0..whole).step_by(SUMS * V::LANES) {
        let mut sums = [[V::zero(); SUMS]; H];
        for at in 0..pages.len() {
            if first == 0
                && let Some(&ahead) = pages.get(at + PREFETCH_PAGES)
            {
                head.prefetch(head.values, ahead);
            }
            let value = &head.of_page(head.values, pages[at])[first..][..SUMS * V::LANES];
            for index in 0..SUMS {
                let part = T::load(&value[index * V::LANES..]);
                for query in 0..H {
                    sums[query][index] = V::splat(weights[query][at]).mul_add(part, sums[query][index]);
                }
            }
        }
        for query in 0..H {
            for index in 0..SUMS {
                (sums[query][index] * shares[query]).store(&mut output[query * dim + first + index * V::LANES..]);
            }
        }
    }
    for (query, output) in output.chunks_exact_mut(dim).enumerate() {
        for first in (whole..dim).step_by(V::LANES) {
            let mut sum = V::zero();
            for (&page, &weight) in pages.iter().zip(weights[query]) {
                sum = V::splat(weight).mul_add(T::load(&head.of_page(head.values, page)[first..]), sum);
            }
            (sum * shares[query]).store(&mut output[first..]);
        }
    }
}

#[inline(always)]
fn dots<V: Vector, T: Float>(query: &[f32], keys: [&[T]; SUMS]) -> [f32; SUMS] {
    let mut sums = [V::zero(); SUMS];
    let whole = query.len() / V::LANES * V::LANES;
    for at in starts::<V>(whole) {
        let part = V::load(&query[at..][..V::LANES]);
        for (sum, key) in sums.iter_mut().zip(keys) {
            *sum = part.mul_add(T::load(&key[at..][..V::LANES]), *sum);
        }
    }
    if whole < query.len() {
        for (sum, key) in sums.iter_mut().zip(keys) {
            *sum = V::load(&query[whole..]).mul_add(T::load(&key[whole..]), *sum);
        }
    }
    V::sums(sums)
}

/// Turns `scores` into the unnormalised softmax of `scale` times them, and gives its total.
#[inline(always)]
fn exponentiate<V: Vector>(scores: &mut [f32], scale: f32) -> f32 {
    let highest = V::splat(highest::<V>(scores));
    let mut total = V::zero();
    for part in scores.chunks_exact_mut(V::LANES) {
        let share = ((V::load(part) - highest) * V::splat(scale)).exp();
        total = total + share;
        share.store(part);
    }
    total.sum()
}

trait Float: Copy + Send + Sync {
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
struct Bf16(u16);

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

//! Attention of single tokens to a KV cache whose pages each hold one token.
//!
//! Shapes: R rows, P pages, C the longest context, Q query heads, K key-value heads, D head size.

mod cached;
mod prefix;
mod row;
mod siblings;

use std::cell::OnceCell;

use tch::{Device, Kind, Tensor};

use self::cached::{Bf16, CachedHead, Float};
use self::prefix::SharedPrefix;
use self::row::attend_row;
use self::siblings::{Siblings, find_siblings};
use crate::host::{Elements, indices, share_tasks, to_vec};
use crate::masked_attention::MaskedAttention;
use crate::simd::{CpuKernels, Vector, vectorised};

/// For each query row, the pages that it attends to.
#[derive(Debug)]
pub struct PagedRows<'a> {
    contexts: Vec<&'a [u32]>,
    pages_needed: usize,
    /// Every row, among the neighbours that share its prefix. The CPU kernel finds them once for all layers.
    siblings: OnceCell<Vec<Siblings>>,
    /// The contexts as a padded table [R * C] and its mask [R, 1, 1, C], made once for all layers.
    padded: OnceCell<(Tensor, MaskedAttention)>,
}

impl<'a> PagedRows<'a> {
    /// One row for each context, none of which is empty.
    pub fn new(contexts: Vec<&'a [u32]>) -> Self {
        assert!(contexts.iter().all(|pages| !pages.is_empty()));
        let pages_needed = contexts.iter().copied().flatten().max().map_or(0, |&page| page as usize + 1);
        Self { contexts, pages_needed, siblings: OnceCell::new(), padded: OnceCell::new() }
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

        let all_siblings = self.siblings.get_or_init(|| find_siblings(contexts));
        share_tasks(all_siblings.len() * kv_heads, |tasks| {
            let mut scratch = Scratch::default();
            for task in tasks {
                let kv_head = task % kv_heads;
                let Siblings { rows, shared_pages } = all_siblings[task / kv_heads].clone();
                let own = |row| (row * kv_heads + kv_head) * group_len..(row * kv_heads + kv_head + 1) * group_len;
                // SAFETY: the tensors outlive the loop, and each task writes only its own heads of its own rows.
                let (mut rows, keys, values) = unsafe {
                    let rows = rows.map(|row| Row {
                        queries: &query_elements.all()[own(row)],
                        pages: contexts[row],
                        output: output_elements.part(own(row)),
                    });
                    (Vec::from_iter(rows), keys.all(), values.all())
                };
                let head =
                    CachedHead { keys, values, stride: kv_heads * head_dim, offset: kv_head * head_dim, head_dim };
                let sinks = sinks_by_group[kv_head];
                vectorised!(kernels, attend_siblings::<T>(&head, &mut rows, shared_pages, sinks, &mut scratch));
            }
        });
        output.to_kind(queries.kind())
    }
}

/// One row's query heads that share a key-value head.
struct Row<'a> {
    queries: &'a [f32],
    pages: &'a [u32],
    output: &'a mut [f32],
}

/// A thread's working memory.
#[derive(Default)]
struct Scratch {
    prefix: SharedPrefix,
    scores: Vec<f32>,
    sinks: Vec<f32>,
}

/// Attends `rows` whose first `shared_pages` are the same.
///
/// To a row's own pages, the whole prefix is one more sink: its score is the prefix's log-sum-exp. The prefix's output
/// is then added with the weight that this sink has drawn.
#[inline(always)]
fn attend_siblings<V: Vector, T: Float>(
    head: &CachedHead<'_, T>,
    rows: &mut [Row<'_>],
    shared_pages: usize,
    sinks: &[f32],
    scratch: &mut Scratch,
) {
    let Scratch { prefix, scores, sinks: row_sinks } = scratch;
    if shared_pages > 0 {
        let queries = Vec::from_iter(rows.iter().flat_map(|row| row.queries.chunks_exact(head.head_dim)));
        prefix.attend::<V, T>(head, &queries, sinks, &rows[0].pages[..shared_pages]);
    }
    for (index, Row { queries, pages, output }) in rows.iter_mut().enumerate() {
        let own_queries = index * sinks.len()..(index + 1) * sinks.len();
        row_sinks.clear();
        if shared_pages == 0 {
            row_sinks.extend(sinks);
        } else {
            row_sinks.extend(own_queries.clone().map(|query| prefix.log_sum_exp(query)));
        }
        attend_row::<V, T>(head, queries, row_sinks, &pages[shared_pages..], scores, output);
        if shared_pages > 0 {
            for ((query, output), &weight) in own_queries.zip(output.chunks_exact_mut(head.head_dim)).zip(&*row_sinks) {
                prefix.add_output(query, weight, output);
            }
        }
    }
}

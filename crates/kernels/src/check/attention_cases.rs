//! The cases of the two kinds of attention. Each is compared with plain attention in f32, a sequence at a time.
//!
//! Shapes: M queries, N keys, Q query heads, K key-value heads, D head size.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};
use tidepool_torch::{indices, with_sinks};

use super::comparison::Comparison;
use crate::{
    DevicePageTable, FlashSegments, Heads, PagedAttention, PagedSequence, TileCapacity, TilePlan, TileShape, Visibility,
};

/// Query heads, key-value heads and head size: the most common, a size that is no power of two with a group that one
/// block cannot hold, and the size of small models.
const HEADS: [[i64; 3]; 3] = [[12, 2, 128], [10, 1, 80], [4, 4, 64]];
/// The widest heads that flash attention takes, as Gemma has them.
const WIDEST_HEADS: [i64; 3] = [2, 1, 256];

pub(super) fn attend_pages(comparison: &mut Comparison) -> Result<()> {
    const PADDING_ROWS: usize = 2;
    let device = comparison.device;
    // Three sequences share a prompt. Then come one of a single token, a long one, and the middle of a prompt.
    let mut next_page = (0..).map(|index: u32| index * 7 % 503);
    let prompt = Vec::from_iter(next_page.by_ref().take(41));
    let mut extend =
        |prefix: &[u32], count| Vec::from_iter(prefix.iter().copied().chain(next_page.by_ref().take(count)));
    let contexts = [
        (extend(&prompt, 1), 1),
        (extend(&prompt, 34), 1),
        (extend(&prompt, 5), 1),
        (extend(&[], 1), 1),
        (extend(&[], 270), 1),
        (extend(&prompt[..9], 25), 19),
    ];

    let mut table = DevicePageTable::new(contexts.len(), 270, device);
    let slots = table.admit(&Vec::from_iter((0..).zip(&contexts).map(|(number, (pages, _))| (number, &pages[..], 0))));
    let sequences = contexts.iter().zip(slots);
    let sequences =
        Vec::from_iter(sequences.map(|((pages, rows), slot)| PagedSequence { slot, pages, new_tokens: *rows }));
    let num_rows: usize = sequences.iter().map(|sequence| sequence.new_tokens).sum();
    let capacity = TileCapacity::new(num_rows + PADDING_ROWS, 270);

    let all_heads = match comparison.scope.heads {
        None => HEADS.to_vec(),
        Some(heads) => vec![heads],
    };
    // This window leaves the sequences that share a prompt with different parts of it.
    let windowed = (all_heads[0], Some(37));
    for ([query_heads, kv_heads, head_dim], window) in all_heads.iter().map(|&heads| (heads, None)).chain([windowed]) {
        let shape = TileShape::new(query_heads, kv_heads, head_dim).context("it does not take these heads")?;
        let mut words = Vec::new();
        TilePlan::new(&sequences, shape.most_rows(), window).write(capacity, &mut words);
        let attention = PagedAttention::view(shape, capacity, &table, &indices(words, device)).with_window(window);
        let queries = comparison.noise(&[(num_rows + PADDING_ROWS) as i64, query_heads, head_dim]) * 2.0;
        let keys = comparison.noise(&[503, kv_heads, head_dim]);
        let values = comparison.noise(&[503, kv_heads, head_dim]);
        // The case with a window has sinks too, as gpt-oss does.
        let sinks = window.map(|_| comparison.wide_noise(&[query_heads]) * 4.0);
        let output = attention.attend(&queries, &keys, &values, sinks.as_ref());

        let mut first_row = 0;
        for PagedSequence { pages, new_tokens, .. } in &sequences {
            let own = |rows: &Tensor| rows.narrow(0, first_row, *new_tokens as i64);
            let pages = indices(pages.iter().copied(), device);
            let context = Heads {
                queries: own(&queries),
                keys: keys.index_select(0, &pages),
                values: values.index_select(0, &pages),
            };
            let plain = PlainAttention::new(&context, Visibility::causal_within(window));
            let expected = with_sinks(plain.output(), &plain.log_totals().tr(), sinks.as_ref());
            comparison.expect(&own(&output), &expected)?;
            first_row += *new_tokens as i64;
        }
    }
    Ok(())
}

pub(super) fn flash_attention(comparison: &mut Comparison) -> Result<()> {
    const LENGTHS: [(usize, usize); 4] = [(131, 131), (1, 70), (37, 200), (2, 3)];
    let num_queries = LENGTHS.iter().map(|&(queries, _)| queries as i64).sum();
    let num_keys = LENGTHS.iter().map(|&(_, keys)| keys as i64).sum();

    for [query_heads, kv_heads, head_dim] in HEADS.into_iter().chain([WIDEST_HEADS]) {
        let heads = Heads {
            queries: comparison.noise(&[num_queries, query_heads, head_dim]),
            keys: comparison.noise(&[num_keys, kv_heads, head_dim]),
            // In a layer the values are a view of a wider tensor.
            values: comparison.noise(&[num_keys, 2 * kv_heads, head_dim]).narrow(1, kv_heads, kv_heads),
        };
        let d_output = comparison.noise(&heads.queries.size());
        for visibility in [Visibility::Causal, Visibility::Full, Visibility::Window(37)] {
            let segments = FlashSegments::new(&LENGTHS, visibility, comparison.device);
            let (output, log_totals) = segments.forward(&heads);
            let gradients = segments.backward(&heads, &output, &log_totals, &d_output);

            let mut first_query = 0;
            let mut first_key = 0;
            for (queries, keys) in LENGTHS.map(|(queries, keys)| (queries as i64, keys as i64)) {
                let own_queries = |all: &Tensor| all.narrow(0, first_query, queries);
                let own = |all: &Heads| Heads {
                    queries: own_queries(&all.queries),
                    keys: all.keys.narrow(0, first_key, keys),
                    values: all.values.narrow(0, first_key, keys),
                };
                let plain = PlainAttention::new(&own(&heads), visibility);
                comparison.expect(&own_queries(&output), &plain.output())?;
                comparison.expect(&log_totals.narrow(1, first_query, queries), &plain.log_totals())?;
                let actual = own(&gradients);
                let expected = plain.gradients(&own_queries(&d_output));
                comparison.expect(&actual.queries, &expected.queries)?;
                comparison.expect(&actual.keys, &expected.keys)?;
                comparison.expect(&actual.values, &expected.values)?;
                first_query += queries;
                first_key += keys;
            }
        }
    }
    Ok(())
}

/// Attention of one sequence by matrix products. Its tensors are f32 [K, heads that share a key, tokens, ...].
struct PlainAttention {
    /// Already scaled.
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scores: Tensor,
    scale: f64,
}

impl PlainAttention {
    fn new(heads: &Heads, visibility: Visibility) -> Self {
        let (num_keys, kv_heads, head_dim) = heads.keys.size3().expect("heads have three axes");
        let num_queries = heads.queries.size()[0];
        let scale = (head_dim as f64).powf(-0.5);
        let queries = by_group(&heads.queries, kv_heads) * scale;
        let keys = by_group(&heads.keys, kv_heads);
        let mut scores = queries.matmul(&keys.mt());
        if visibility != Visibility::Full {
            let hidden = Tensor::full([num_queries, num_keys], f64::NEG_INFINITY, (Kind::Float, scores.device()));
            let diagonal = num_keys - num_queries;
            scores += hidden.triu(diagonal + 1);
            if let Some(keys_before) = visibility.keys_before() {
                scores += hidden.tril(diagonal - keys_before - 1);
            }
        }
        Self { queries, keys, values: by_group(&heads.values, kv_heads), scores, scale }
    }

    /// [M, Q, D]
    fn output(&self) -> Tensor {
        by_token(&self.scores.softmax(-1, Kind::Float).matmul(&self.values))
    }

    /// [Q, M]
    fn log_totals(&self) -> Tensor {
        self.scores.logsumexp(-1, false).flatten(0, 1)
    }

    fn gradients(&self, d_output: &Tensor) -> Heads {
        let d_output = by_group(d_output, self.keys.size()[0]);
        let weights = self.scores.softmax(-1, Kind::Float);
        let d_weights = d_output.matmul(&self.values.mt());
        let d_scores = &weights * (&d_weights - (&weights * &d_weights).sum_dim_intlist(-1, true, Kind::Float));
        let over_group = |heads: Tensor| by_token(&heads.sum_dim_intlist(1, true, Kind::Float));
        Heads {
            queries: by_token(&(d_scores.matmul(&self.keys) * self.scale)),
            keys: over_group(d_scores.mt().matmul(&self.queries)),
            values: over_group(weights.mt().matmul(&d_output)),
        }
    }
}

fn by_group(heads: &Tensor, kv_heads: i64) -> Tensor {
    heads.to_kind(Kind::Float).transpose(0, 1).unflatten(0, [kv_heads, -1])
}

fn by_token(heads: &Tensor) -> Tensor {
    heads.flatten(0, 1).transpose(0, 1)
}

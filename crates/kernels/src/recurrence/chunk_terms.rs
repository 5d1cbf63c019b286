//! All that can be computed of a span's chunks before the states that they start from are known.
//!
//! For a chunk that starts from the state `S`, with a row for each token:
//!
//! ```text
//! updates  U = solution (weighted_values - weighted_keys S), or just weighted_values without the delta rule
//! outputs  O = decayed_queries S + scores U
//! exit    S' = exit_decay S + exit_keysᵀ U
//! ```
//!
//! Shapes: B chunks, V value heads, C tokens in a chunk, Dk and Dv the sizes of keys and values.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::chunks::Span;
use super::inputs::ScanInputs;
use super::shape::RecurrenceRule;

/// A decay is never taken as smaller than `e` to this power. It is 0 for all purposes, and makes no denormal number.
const LOWEST_LOG_DECAY: f64 = -40.0;

/// Every tensor has the chunks on its first axis.
pub(super) struct ChunkTerms {
    /// [B, V, C] Each token's row among the rows [N K] of queries and keys.
    pub key_rows: Tensor,
    /// [B, V, C] Its row among the rows [N V] of all else.
    pub value_rows: Tensor,
    /// The inputs, each as [B, V, C, its size].
    pub inputs: ScanInputs,
    /// [B, C, C] Which tokens each token sees.
    pub visibility: Tensor,
    /// [B, 1, 1, C] Which token the state is kept after.
    pub exit_marks: Tensor,
    /// [B, V, C, 1] The decay from the chunk's start up to each token. It is 0 for padding.
    pub entry_decays: Tensor,
    /// [B, V, C, C] The decay from each column's token to each row's, or 0 if the row does not see it.
    pub pair_decays: Tensor,
    /// [B, V, C, 1] The decay from each token to the exit.
    pub decays_to_exit: Tensor,
    /// [B, V, 1, 1]
    pub exit_decay: Tensor,
    /// [B, V, C, Dk]
    pub exit_keys: Tensor,
    /// [B, V, C, Dv]
    pub weighted_values: Tensor,
    pub delta: Option<DeltaTerms>,
}

/// What the delta rule adds: each token's update depends on those of the tokens that it sees.
pub(super) struct DeltaTerms {
    /// [B, V, C, Dk]
    pub weighted_keys: Tensor,
    /// [B, V, C, C] The decayed product of each key with each earlier one.
    pub overlaps: Tensor,
    /// [B, V, C, C] The inverse of `I + strengths * overlaps`.
    pub solution: Tensor,
}

impl ChunkTerms {
    pub fn new(rule: RecurrenceRule, all: &ScanInputs, span: &Span, block_masks: &[Tensor]) -> Self {
        let key_heads = all.keys.size()[1];
        let value_heads = all.values.size()[1];
        let heads = Tensor::arange(value_heads, (Kind::Int64, span.tokens.device())).unsqueeze(1);
        let tokens = span.tokens.unsqueeze(1);
        let key_rows = &tokens * key_heads + heads.divide_scalar_mode(value_heads / key_heads, "floor");
        let value_rows = tokens * value_heads + heads;
        let inputs = ScanInputs {
            queries: gather(&all.queries, &key_rows),
            keys: gather(&all.keys, &key_rows),
            values: gather(&all.values, &value_rows),
            log_decays: gather(&all.log_decays, &value_rows),
            strengths: gather(&all.strengths, &value_rows),
        };

        let visibility = span.visibility();
        let exit_marks = span.exit_marks().unsqueeze(1).unsqueeze(1);
        let is_token = visibility.diagonal(0, 1, 2).unsqueeze(1).unsqueeze(3);
        let total_log_decays = inputs.log_decays.squeeze_dim(3).matmul(&visibility.mt()).unsqueeze(3);
        let decay = |log_decays: Tensor| log_decays.clamp(LOWEST_LOG_DECAY, 0.0).exp_();
        let pair_decays = decay(&total_log_decays - total_log_decays.mt()).g_mul_(&visibility.unsqueeze(1));
        let entry_decays = decay(total_log_decays) * is_token;
        let decays_to_exit = exit_marks.matmul(&pair_decays).mt();

        let delta = (rule == RecurrenceRule::GatedDelta).then(|| {
            let overlaps = inputs.keys.matmul(&inputs.keys.mt()).g_mul_(&pair_decays).tril_(-1);
            DeltaTerms {
                weighted_keys: &inputs.keys * (&inputs.strengths * &entry_decays),
                solution: invert_unit_triangle(&(&overlaps * &inputs.strengths), block_masks),
                overlaps,
            }
        });
        Self {
            exit_decay: exit_marks.matmul(&entry_decays),
            exit_keys: &inputs.keys * &decays_to_exit,
            weighted_values: &inputs.values * &inputs.strengths,
            key_rows,
            value_rows,
            inputs,
            visibility,
            exit_marks,
            entry_decays,
            pair_decays,
            decays_to_exit,
            delta,
        }
    }

    /// [B, V, C, Dk]
    pub fn decayed_queries(&self) -> Tensor {
        &self.inputs.queries * &self.entry_decays
    }

    /// [B, V, C, C] The decayed product of each query with each key that it sees.
    pub fn scores(&self) -> Tensor {
        self.inputs.queries.matmul(&self.inputs.keys.mt()).g_mul_(&self.pair_decays)
    }

    /// What the tokens of the chunks `wave` write, given the states that those start from.
    pub fn updates(&self, wave: &Range<i64>, entry_states: &Tensor) -> Tensor {
        let weighted_values = of_wave(&self.weighted_values, wave);
        let Some(delta) = &self.delta else { return weighted_values };
        let recalled = of_wave(&delta.weighted_keys, wave).matmul(entry_states);
        of_wave(&delta.solution, wave).matmul(&(weighted_values - recalled))
    }

    /// The states that the chunks `wave` leave. It overwrites `entry_states`.
    pub fn exit_states(&self, wave: &Range<i64>, mut entry_states: Tensor, updates: &Tensor) -> Tensor {
        entry_states *= of_wave(&self.exit_decay, wave);
        entry_states += of_wave(&self.exit_keys, wave).mt().matmul(updates);
        entry_states
    }
}

/// The part of `by_chunk` that belongs to the chunks `wave`.
pub(super) fn of_wave(by_chunk: &Tensor, wave: &Range<i64>) -> Tensor {
    by_chunk.narrow(0, wave.start, wave.end - wave.start)
}

/// [B, V, C, D] The `rows` [B, V, C] of `by_head` [N, heads, D].
pub(super) fn gather(by_head: &Tensor, rows: &Tensor) -> Tensor {
    by_head.flatten(0, 1).index_select(0, &rows.view(-1)).unflatten(0, rows.size())
}

/// Adds `by_chunk` [B, V, C, D] to the `rows` of the contiguous `by_head`. The terms of padding must be 0.
pub(super) fn scatter_add(by_head: &Tensor, rows: &Tensor, by_chunk: &Tensor) {
    let _ = by_head.flatten(0, 1).index_add_(0, &rows.view(-1), &by_chunk.flatten(0, 2));
}

/// The inverse of `I + lower`, where `lower` has only entries below its diagonal.
///
/// It inverts the blocks on the diagonal, doubling their size each time. Unlike substitution, that is a few products.
fn invert_unit_triangle(lower: &Tensor, block_masks: &[Tensor]) -> Tensor {
    let mut inverse = (lower * &block_masks[0]).neg_();
    let _ = inverse.diagonal(0, 2, 3).fill_(1.0);
    for mask in &block_masks[1..] {
        let joining = inverse.matmul(&(lower * mask)).matmul(&inverse);
        inverse -= joining;
    }
    inverse
}

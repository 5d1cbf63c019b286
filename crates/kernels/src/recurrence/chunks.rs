//! Tokens in chunks, in the order in which a scan can take them.
//!
//! A *chunk* is some tokens that start from one state, and leave at most one state for later chunks. A *wave* is some
//! chunks of which none waits for another. A *span* is some waves, and bounds the memory of a scan.
//!
//! Shapes: B chunks of a span, C tokens in a chunk.

use std::ops::Range;

use tch::{Device, Kind, Tensor};
use tidepool_torch::{indices, upload};

/// The most tokens in a chunk.
pub(super) const CHUNK_TOKENS: usize = 64;
/// A span has one chunk for this many tokens of the scan. So about a quarter of them are in progress at once.
pub(super) const TOKENS_PER_SPAN_CHUNK: usize = 4 * CHUNK_TOKENS;
/// With more chunks in a span, its temporaries would not stay in a CPU's cache.
const MOST_CPU_SPAN_CHUNKS: usize = 4;

#[derive(Debug, Clone)]
pub(super) struct Chunk {
    /// In ascending order, so that each comes after its ancestors.
    pub tokens: Vec<usize>,
    /// The slot of the state that it starts from.
    pub entry_slot: usize,
    /// The token after which its state is kept, and the slot for that.
    pub exit: Option<(usize, usize)>,
    pub wave: usize,
}

/// The plan of a linear recurrence over a forest of tokens, on one device.
#[derive(Debug)]
pub struct ChunkedScan {
    pub(super) spans: Vec<Span>,
    /// For each doubling of the blocks on the diagonal of a matrix [C, C], a mask of the entries that join them.
    pub(super) block_masks: Vec<Tensor>,
    /// How many states its chunks name.
    pub(super) num_slots: i64,
}

#[derive(Debug)]
pub(super) struct Span {
    /// [B, C] A chunk is filled up with token 0, whose end is then 0.
    pub tokens: Tensor,
    /// [B, C] For each token, the first later one that does not descend from it.
    ends: Tensor,
    /// [B, 1] The token after which each chunk's state is kept, or -1.
    exit_tokens: Tensor,
    /// \[B\]
    pub entry_slots: Tensor,
    /// \[B\] A chunk that keeps no state leaves zeros in slot 0.
    pub exit_slots: Tensor,
    /// The chunks of each wave.
    pub waves: Vec<Range<i64>>,
}

impl ChunkedScan {
    /// For `chunks` in the order of their waves. Token `j` is an ancestor of token `i` if `j < i < subtree_ends[j]`.
    pub(super) fn new(chunks: &[Chunk], subtree_ends: &[usize], device: Device) -> Self {
        let width = chunks.iter().map(|chunk| chunk.tokens.len()).max().unwrap_or(1);
        let mut span_chunks = subtree_ends.len().div_ceil(TOKENS_PER_SPAN_CHUNK).max(1);
        if device == Device::Cpu {
            span_chunks = span_chunks.min(MOST_CPU_SPAN_CHUNKS);
        }
        let last_slot = chunks.iter().filter_map(|chunk| Some(chunk.exit?.1)).max().unwrap_or(0);
        Self {
            spans: chunks.chunks(span_chunks).map(|own| Span::new(own, subtree_ends, width, device)).collect(),
            block_masks: block_masks(width, device),
            num_slots: last_slot as i64 + 1,
        }
    }
}

impl Span {
    fn new(chunks: &[Chunk], subtree_ends: &[usize], width: usize, device: Device) -> Self {
        let mut words = Vec::new();
        for chunk in chunks {
            let padding = std::iter::repeat_n(0, width - chunk.tokens.len());
            words.extend(chunk.tokens.iter().map(|&token| token as i64).chain(padding.clone()));
            words.extend(chunk.tokens.iter().map(|&token| subtree_ends[token] as i64).chain(padding));
        }
        words.extend(chunks.iter().map(|chunk| chunk.exit.map_or(-1, |(token, _)| token as i64)));
        words.extend(chunks.iter().map(|chunk| chunk.entry_slot as i64));
        words.extend(chunks.iter().map(|chunk| chunk.exit.map_or(0, |(_, slot)| slot as i64)));

        let count = chunks.len() as i64;
        let parts = indices(words, device).split_with_sizes([2 * count * width as i64, count, count, count], 0);
        let by_token = parts[0].view([count, 2, -1]);
        let waves = chunks.chunk_by(|one, next| one.wave == next.wave).scan(0, |start, wave| {
            let range = *start..*start + wave.len() as i64;
            *start = range.end;
            Some(range)
        });
        Self {
            tokens: by_token.select(1, 0),
            ends: by_token.select(1, 1),
            exit_tokens: parts[1].unsqueeze(1),
            entry_slots: parts[2].shallow_clone(),
            exit_slots: parts[3].shallow_clone(),
            waves: waves.collect(),
        }
    }

    /// [B, C, C] It is 1 where the column's token is the row's, or an ancestor of it. Padding has only zeros.
    pub fn visibility(&self) -> Tensor {
        let rows = self.tokens.unsqueeze(2);
        let is_within = rows.ge_tensor(&self.tokens.unsqueeze(1)).logical_and(&rows.lt_tensor(&self.ends.unsqueeze(1)));
        is_within.logical_and(&self.ends.gt(0).unsqueeze(2)).to_kind(Kind::Float)
    }

    /// [B, C] It is 1 at the token after which a chunk's state is kept.
    pub fn exit_marks(&self) -> Tensor {
        self.tokens.eq_tensor(&self.exit_tokens).logical_and(&self.ends.gt(0)).to_kind(Kind::Float)
    }
}

fn block_masks(width: usize, device: Device) -> Vec<Tensor> {
    let mut entries = Vec::new();
    for level in 0..width.next_power_of_two().ilog2().max(1) {
        for row in 0..width {
            entries.extend((0..width).map(|column| f32::from(row > column && (row ^ column) >> level == 1)));
        }
    }
    upload(&Tensor::from_slice(&entries).view([-1, width as i64, width as i64]), device).unbind(0)
}

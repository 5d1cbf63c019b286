//! The sizes of one recurrent layer, and the memory and arithmetic that follow from them.

use super::chunks::{CHUNK_TOKENS, TOKENS_PER_SPAN_CHUNK};

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// What a token writes to the state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecurrenceRule {
    /// The difference between its value and what the state recalls for its key. Queries and keys have unit length.
    GatedDelta,
    /// Its value, times its step size. Mamba-2 calls values `x`, keys `B` and queries `C`.
    Mamba2,
}

/// The heads of one recurrent layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecurrentShape {
    /// What a token writes.
    pub rule: RecurrenceRule,
    /// The heads of queries and of keys. Each serves an equal number of neighbouring value heads.
    pub key_heads: i64,
    /// The size of a query or a key.
    pub key_dim: i64,
    /// The heads of values. Each has a state.
    pub value_heads: i64,
    /// The size of a value.
    pub value_dim: i64,
    /// How many tokens the convolution sees, the newest included.
    pub convolution_width: i64,
}

impl RecurrentShape {
    /// The largest `key_dim`. A GPU's thread keeps one column of a state in its registers.
    pub const MOST_KEY_DIM: i64 = 256;

    /// The heads that each of `ranks` computes.
    #[must_use]
    pub fn split_among(self, ranks: usize) -> Self {
        Self { key_heads: self.key_heads / ranks as i64, value_heads: self.value_heads / ranks as i64, ..self }
    }

    /// The numbers in all of a token's queries, or in all its keys.
    pub fn key_width(&self) -> i64 {
        self.key_heads * self.key_dim
    }

    /// The numbers in all of a token's values.
    pub fn value_width(&self) -> i64 {
        self.value_heads * self.value_dim
    }

    /// The channels of the convolution, which are the queries, keys and values.
    pub fn channels(&self) -> i64 {
        2 * self.key_width() + self.value_width()
    }

    /// The channels at which the queries, the keys and the values start.
    pub(super) fn channel_starts(&self) -> [i64; 3] {
        match self.rule {
            RecurrenceRule::GatedDelta => [0, self.key_width(), 2 * self.key_width()],
            RecurrenceRule::Mamba2 => [self.value_width() + self.key_width(), self.value_width(), 0],
        }
    }

    /// The shape of the f32 states of `slots` sequences.
    pub fn states(&self, slots: i64) -> [i64; 4] {
        [slots, self.value_heads, self.key_dim, self.value_dim]
    }

    /// The shape of the inputs that the convolution remembers for `slots` sequences, oldest first.
    pub fn histories(&self, slots: i64) -> [i64; 3] {
        [slots, self.convolution_width - 1, self.channels()]
    }

    /// The size of one sequence's state, without its history.
    pub fn state_bytes(&self) -> u64 {
        (self.value_width() * self.key_dim) as u64 * F32_BYTES
    }

    /// About the arithmetic of one token going forward. Each element of the state is decayed, written and read twice.
    pub fn flops(&self) -> u64 {
        7 * (self.value_width() * self.key_dim) as u64
    }

    /// The most that a scan holds for each token beside its inputs and output, going forward through a tree.
    pub fn forward_scan_bytes(&self) -> u64 {
        self.kept_state_bytes() + self.chunk_bytes().div_ceil(TOKENS_PER_SPAN_CHUNK as u64)
    }

    /// The same going backward, where each kept state has a gradient.
    pub fn backward_scan_bytes(&self) -> u64 {
        self.kept_state_bytes() + self.forward_scan_bytes()
    }

    /// What a scan holds however few its tokens are: one chunk, the zero state with its gradient, and its masks.
    pub fn fixed_scan_bytes(&self) -> u64 {
        const MASKS: u64 = 16;
        self.chunk_bytes() + 2 * self.state_bytes() + MASKS * CHUNK_TOKENS.pow(2) as u64 * F32_BYTES
    }

    /// A tree keeps at most two states for each chunk's worth of its nodes.
    fn kept_state_bytes(&self) -> u64 {
        (2 * self.state_bytes()).div_ceil(CHUNK_TOKENS as u64)
    }

    /// The temporaries of one chunk. They are most in the backward pass.
    fn chunk_bytes(&self) -> u64 {
        let numbers_per_token = 11 * self.key_dim + 8 * self.value_dim + 11 * CHUNK_TOKENS as i64 + 32;
        (CHUNK_TOKENS as i64 * self.value_heads * numbers_per_token) as u64 * F32_BYTES + 6 * self.state_bytes()
    }
}

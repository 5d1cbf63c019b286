//! Runs of tokens that continue sequences whose states are cached, as prompts are in generation.
//!
//! Shapes: N tokens, R runs, S slots, X channels, W the convolution's width.

use tch::{Device, Tensor};
use tidepool_torch::indices;

use super::chunks::{CHUNK_TOKENS, Chunk, ChunkedScan};
use super::convolution::Predecessors;

/// Some runs of tokens, end to end. Each continues the sequence in a slot of its own, and leaves its state there.
#[derive(Debug)]
pub struct TokenRuns {
    /// The plan of their recurrence.
    pub scan: ChunkedScan,
    predecessors: Predecessors,
    /// \[R\]
    slots: Tensor,
    /// [R (W - 1)] The rows that each run's history has afterwards, among the histories and then the tokens.
    last_rows: Tensor,
}

impl TokenRuns {
    /// For `runs`, each a slot and a number of tokens, under a convolution of `width`.
    pub fn new(runs: &[(usize, usize)], width: i64, device: Device) -> Self {
        let history = width as usize - 1;
        let mut chunks = Vec::new();
        let mut ends = Vec::new();
        let mut rows_by_distance = vec![Vec::new(); history];
        let mut last_rows = Vec::new();
        for (index, &(slot, length)) in runs.iter().enumerate() {
            let tokens = Vec::from_iter(ends.len()..ends.len() + length);
            ends.resize(ends.len() + length, ends.len() + length);
            for (wave, own) in tokens.chunks(CHUNK_TOKENS).enumerate() {
                let exit = own.last().map(|&last| (last, slot));
                chunks.push(Chunk { tokens: own.into(), entry_slot: slot, exit, wave });
            }

            let own_history = index * history..(index + 1) * history;
            let rows = Vec::from_iter(own_history.chain(tokens.iter().map(|token| runs.len() * history + token)));
            for (distance, all) in (1..).zip(&mut rows_by_distance) {
                all.extend(&rows[history - distance..][..length]);
            }
            last_rows.extend_from_slice(&rows[length..]);
        }
        chunks.sort_by_key(|chunk| chunk.wave);
        Self {
            scan: ChunkedScan::new(&chunks, &ends, device),
            predecessors: Predecessors::new(rows_by_distance.concat(), width, device),
            slots: indices(runs.iter().map(|&(slot, _)| slot), device),
            last_rows: indices(last_rows, device),
        }
    }

    /// The f32 convolution of `input` [N, X] with `taps` [X, W]. It brings `histories` [S, W - 1, X] up to date.
    pub fn convolve(&self, histories: &Tensor, input: &Tensor, taps: &Tensor) -> Tensor {
        let own = histories.index_select(0, &self.slots);
        let earlier = own.flatten(0, 1);
        let latest = Tensor::cat(&[&earlier, input], 0).index_select(0, &self.last_rows);
        let _ = histories.shallow_clone().index_copy_(0, &self.slots, &latest.view_as(&own));
        self.predecessors.convolve(&earlier, input, taps)
    }
}

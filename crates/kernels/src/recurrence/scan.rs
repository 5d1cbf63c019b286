//! A linear recurrence going forward, a span at a time.
//!
//! Shapes: N tokens, S slots, V value heads, Dk and Dv the sizes of keys and values.

use tch::{Kind, Tensor};

use super::chunk_terms::{ChunkTerms, of_wave, scatter_add};
use super::chunks::{ChunkedScan, Span};
use super::inputs::ScanInputs;
use super::shape::RecurrenceRule;

impl ChunkedScan {
    /// The f32 outputs [N, V, Dv] of sequences that start with these tokens.
    pub fn forward(&self, rule: RecurrenceRule, inputs: &ScanInputs) -> Tensor {
        self.continue_from(rule, inputs, &self.zero_states(inputs))
    }

    /// The same for tokens that continue `states` [S, V, Dk, Dv], which it brings up to date.
    pub fn continue_from(&self, rule: RecurrenceRule, inputs: &ScanInputs, states: &Tensor) -> Tensor {
        let output = inputs.values.zeros_like();
        for span in &self.spans {
            let terms = ChunkTerms::new(rule, inputs, span, &self.block_masks);
            let (entry_states, updates) = advance(&terms, span, states);
            let by_chunk = terms.decayed_queries().matmul(&entry_states).g_add_(&terms.scores().matmul(&updates));
            scatter_add(&output, &terms.value_rows, &by_chunk);
        }
        output
    }

    pub(super) fn zero_states(&self, inputs: &ScanInputs) -> Tensor {
        let (_, value_heads, value_dim) = inputs.values.size3().expect("values have three axes");
        let shape = [self.num_slots, value_heads, inputs.keys.size()[2], value_dim];
        Tensor::zeros(shape, (Kind::Float, inputs.values.device()))
    }
}

/// Takes `states` through the waves of `span`. It gives the state that each chunk started from, and its updates.
pub(super) fn advance(terms: &ChunkTerms, span: &Span, states: &Tensor) -> (Tensor, Tensor) {
    let mut state_shape = states.size();
    state_shape[0] = span.entry_slots.size()[0];
    let entry_states = Tensor::empty(state_shape, (Kind::Float, states.device()));
    let updates = terms.weighted_values.empty_like();
    for wave in &span.waves {
        let own_states = states.index_select(0, &of_wave(&span.entry_slots, wave));
        let own_updates = terms.updates(wave, &own_states);
        of_wave(&entry_states, wave).copy_(&own_states);
        of_wave(&updates, wave).copy_(&own_updates);
        let exit_states = terms.exit_states(wave, own_states, &own_updates);
        let _ = states.shallow_clone().index_copy_(0, &of_wave(&span.exit_slots, wave), &exit_states);
    }
    (entry_states, updates)
}

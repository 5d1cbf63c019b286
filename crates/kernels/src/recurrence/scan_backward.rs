//! A linear recurrence going backward. It computes the states again, since keeping them would take more memory than all
//! of a layer's other activations.
//!
//! The terms are those of [`chunk_terms`](super::chunk_terms). `d_x` is the gradient of `x`.

use tch::{Kind, Tensor};

use super::chunk_terms::{ChunkTerms, gather, of_wave, scatter_add};
use super::chunks::{ChunkedScan, Span};
use super::inputs::ScanInputs;
use super::scan::advance;
use super::shape::RecurrenceRule;

/// The backward pass of one span.
struct SpanBackward<'a> {
    terms: &'a ChunkTerms,
    entry_states: Tensor,
    updates: Tensor,
    /// Those of the span's inputs. In place of that of the log decays, it has that of their running totals.
    gradients: ScanInputs,
}

impl ChunkedScan {
    /// The gradients of `inputs`, given the contiguous f32 gradient of the output of [`forward`](Self::forward).
    pub fn backward(&self, rule: RecurrenceRule, inputs: &ScanInputs, d_output: &Tensor) -> ScanInputs {
        let terms_of = |span| ChunkTerms::new(rule, inputs, span, &self.block_masks);
        let states = self.zero_states(inputs);
        let mut last_terms = None;
        for span in &self.spans {
            drop(last_terms.take());
            drop(advance(last_terms.insert(terms_of(span)), span, &states));
        }

        let d_states = states.zeros_like();
        let totals = zeros_like(inputs);
        for span in self.spans.iter().rev() {
            let terms = last_terms.take().unwrap_or_else(|| terms_of(span));
            let d_output = gather(d_output, &terms.value_rows);
            let own = SpanBackward::new(&terms, span, &states).run(span, &d_output, &d_states);
            scatter_add(&totals.queries, &terms.key_rows, &own.queries);
            scatter_add(&totals.keys, &terms.key_rows, &own.keys);
            scatter_add(&totals.values, &terms.value_rows, &own.values);
            scatter_add(&totals.log_decays, &terms.value_rows, &own.log_decays);
            scatter_add(&totals.strengths, &terms.value_rows, &own.strengths);
        }
        totals
    }
}

impl<'a> SpanBackward<'a> {
    fn new(terms: &'a ChunkTerms, span: &Span, states: &Tensor) -> Self {
        let entry_states = states.index_select(0, &span.entry_slots);
        let updates = terms.updates(&(0..entry_states.size()[0]), &entry_states);
        Self { terms, entry_states, updates, gradients: zeros_like(&terms.inputs) }
    }

    /// Adds to `d_states` of the slots that the span starts from, and returns the gradients of its inputs.
    fn run(mut self, span: &Span, d_output: &Tensor, d_states: &Tensor) -> ScanInputs {
        let (d_entry_states, d_updates) = self.through_outputs(d_output);
        let d_weighted_values = self.through_waves(span, d_entry_states, d_updates, d_states);
        self.through_exits(&d_states.index_select(0, &span.exit_slots));
        self.through_updates(&d_weighted_values);

        let d_totals = self.gradients.log_decays.squeeze_dim(3);
        ScanInputs { log_decays: d_totals.matmul(&self.terms.visibility).unsqueeze(3), ..self.gradients }
    }

    /// It returns what the outputs give to the gradients of the entry states and of the updates.
    fn through_outputs(&mut self, d_output: &Tensor) -> (Tensor, Tensor) {
        let ScanInputs { queries, keys, .. } = &self.terms.inputs;
        let scores = self.terms.scores();
        let mut d_scores = d_output.matmul(&self.updates.mt());
        // A token does not decay on the way to itself. Its large terms would only cancel, and leave their rounding.
        self.through_pair_decays(&(&d_scores * &scores).tril_(-1));
        d_scores *= &self.terms.pair_decays;
        self.gradients.queries += d_scores.matmul(keys);
        self.gradients.keys += d_scores.mt().matmul(queries);

        let decayed_queries = self.terms.decayed_queries();
        let d_decayed_queries = d_output.matmul(&self.entry_states.mt());
        let _ = self.gradients.queries.addcmul_(&d_decayed_queries, &self.terms.entry_decays);
        self.gradients.log_decays += row_products(&d_decayed_queries, &decayed_queries);
        (decayed_queries.mt().matmul(d_output), scores.mt().matmul(d_output))
    }

    /// Hands the states' gradients from wave to wave. The branches of one state add up there.
    ///
    /// It returns the gradient of the weighted values.
    fn through_waves(&self, span: &Span, d_entry_states: Tensor, d_updates: Tensor, d_states: &Tensor) -> Tensor {
        for wave in span.waves.iter().rev() {
            let d_exit = d_states.index_select(0, &of_wave(&span.exit_slots, wave));
            let mut d_entry = of_wave(&d_entry_states, wave);
            let mut d_own = of_wave(&d_updates, wave);
            let _ = d_entry.addcmul_(&d_exit, &of_wave(&self.terms.exit_decay, wave));
            d_own += of_wave(&self.terms.exit_keys, wave).matmul(&d_exit);
            if let Some(delta) = &self.terms.delta {
                let d_unsolved = of_wave(&delta.solution, wave).mt().matmul(&d_own);
                d_entry -= of_wave(&delta.weighted_keys, wave).mt().matmul(&d_unsolved);
                d_own.copy_(&d_unsolved);
            }
            let _ = d_states.shallow_clone().index_add_(0, &of_wave(&span.entry_slots, wave), &d_entry);
        }
        d_updates
    }

    fn through_exits(&mut self, d_exit_states: &Tensor) {
        let terms = self.terms;
        let d_exit_keys = self.updates.matmul(&d_exit_states.mt());
        let _ = self.gradients.keys.addcmul_(&d_exit_keys, &terms.decays_to_exit);

        let of_tokens = row_products(&d_exit_keys, &terms.exit_keys);
        let over_tokens = |rows: &Tensor| rows.sum_dim_intlist(2, true, Kind::Float);
        let of_entry = over_tokens(&row_products(d_exit_states, &self.entry_states)) * &terms.exit_decay;
        let _ = self.gradients.log_decays.addcmul_(&terms.exit_marks.mt(), &(over_tokens(&of_tokens) + of_entry));
        self.gradients.log_decays -= of_tokens;
    }

    fn through_updates(&mut self, d_weighted_values: &Tensor) {
        let terms = self.terms;
        let ScanInputs { keys, values, strengths, .. } = &terms.inputs;
        self.gradients.values += d_weighted_values * strengths;
        self.gradients.strengths += row_products(d_weighted_values, values);
        let Some(delta) = &terms.delta else { return };

        let d_weighted_keys = d_weighted_values.matmul(&self.entry_states.mt()).neg_();
        let _ = self.gradients.keys.addcmul_(&d_weighted_keys, &(strengths * &terms.entry_decays));
        let of_strengths = row_products(&d_weighted_keys, keys) * &terms.entry_decays;
        self.gradients.log_decays += &of_strengths * strengths;
        self.gradients.strengths += of_strengths;

        let mut d_overlaps = d_weighted_values.matmul(&self.updates.mt()).neg_().tril_(-1);
        self.gradients.strengths += row_products(&d_overlaps, &delta.overlaps);
        d_overlaps *= strengths;
        self.through_pair_decays(&(&d_overlaps * &delta.overlaps));
        d_overlaps *= &terms.pair_decays;
        self.gradients.keys += (&d_overlaps + d_overlaps.mt()).matmul(keys);
    }

    /// Takes the gradient of the logarithm of each pair's decay, which is the row's running total less the column's.
    fn through_pair_decays(&mut self, d_logarithms: &Tensor) {
        self.gradients.log_decays += d_logarithms.sum_dim_intlist(3, true, Kind::Float);
        self.gradients.log_decays -= d_logarithms.sum_dim_intlist(2, true, Kind::Float).mt();
    }
}

/// The dot product of each row of `left` with the same row of `right`, as a column.
fn row_products(left: &Tensor, right: &Tensor) -> Tensor {
    (left * right).sum_dim_intlist(3, true, Kind::Float)
}

fn zeros_like(inputs: &ScanInputs) -> ScanInputs {
    ScanInputs {
        queries: inputs.queries.zeros_like(),
        keys: inputs.keys.zeros_like(),
        values: inputs.values.zeros_like(),
        log_decays: inputs.log_decays.zeros_like(),
        strengths: inputs.strengths.zeros_like(),
    }
}

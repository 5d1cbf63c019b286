//! What the decode step of recurrent layers is compared with its twin on.

use anyhow::Result;
use tidepool_torch::indices;

use super::comparison::Comparison;
use crate::recurrence::{RecurrenceInputs, RecurrenceRule, RecurrentShape};

const SLOTS: [i64; 2] = [2, 0];
const NUM_SLOTS: i64 = 3;
const NUM_TOKENS: i64 = SLOTS.len() as i64;

/// The heads of Qwen3.5, and heads whose sizes divide by nothing.
const SHAPES: [RecurrentShape; 2] = [
    RecurrentShape {
        rule: RecurrenceRule::GatedDelta,
        key_heads: 1,
        key_dim: 128,
        value_heads: 2,
        value_dim: 128,
        convolution_width: 4,
    },
    RecurrentShape {
        rule: RecurrenceRule::Mamba2,
        key_heads: 2,
        key_dim: 8,
        value_heads: 6,
        value_dim: 37,
        convolution_width: 3,
    },
];

pub(super) fn recurrent_step(comparison: &mut Comparison) -> Result<()> {
    let slots = indices(SLOTS, comparison.device);
    for shape in SHAPES {
        let is_delta = shape.rule == RecurrenceRule::GatedDelta;
        let channels = comparison.noise(&[NUM_TOKENS, shape.channels()]);
        let taps = comparison.noise(&[shape.channels(), shape.convolution_width]);
        let bias = (!is_delta).then(|| comparison.noise(&[shape.channels()]));
        let earlier_histories = comparison.noise(&shape.histories(NUM_SLOTS));
        comparison.both_ways(|kernels| {
            let histories = earlier_histories.copy();
            vec![kernels.convolution_step(&channels, &taps, bias.as_ref(), &histories, &slots), histories]
        })?;

        let [log_rates, step_biases, skips] = [(); 3].map(|()| comparison.noise(&[shape.value_heads]));
        let inputs = RecurrenceInputs {
            shape,
            channels: &channels,
            gates: &comparison.noise(&[NUM_TOKENS, shape.value_heads * (1 + i64::from(is_delta))]),
            log_rates: &log_rates,
            step_biases: &step_biases,
            skips: (!is_delta).then_some(&skips),
        };
        let earlier_states = comparison.wide_noise(&shape.states(NUM_SLOTS));
        comparison.both_ways(|kernels| {
            let states = earlier_states.copy();
            vec![kernels.recurrent_step(inputs, &states, &slots), states]
        })?;
    }
    Ok(())
}

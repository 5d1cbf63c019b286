//! The check that an engine holds the policy: both score the same tokens, and must agree.

use tidepool_rollout::updates::Probe;

/// The mean absolute difference between an engine's `logprobs` for the probe's tokens and the trainer's.
///
/// It is infinite if the engine gave too few or too many, or one that is not a number.
pub fn probe_gap(probe: &Probe, logprobs: &[f32]) -> f64 {
    if logprobs.len() != probe.logprobs.len() {
        return f64::INFINITY;
    }
    let errors = logprobs.iter().zip(&probe.logprobs).map(|(engine, trainer)| f64::from((engine - trainer).abs()));
    let mean = errors.sum::<f64>() / logprobs.len() as f64;
    if mean.is_nan() { f64::INFINITY } else { mean }
}

//! An engine in another program. It can go away, and come back with other weights.

use std::fmt;

use anyhow::Result;

use super::GenerationEngine;
use crate::completer::Completer;

/// An engine that the run asks for completions. It may restart at any time, so its weights have to be checked.
pub trait GenerationServer: GenerationEngine {
    /// Says how the weights of the next push score a sequence. Its commit fails unless every replica agrees.
    fn expect(&self, probe: Probe);

    /// Checks that every replica still holds the last push, and gives it again to any that does not.
    fn reconcile(&self) -> Result<Reconciled>;

    /// The completer for one round. Its completions count only if [`reconcile`](Self::reconcile) then reloads nothing.
    fn completer(&self) -> Box<dyn Completer>;

    /// From now on, a replica that does not answer is [`Unreachable`] at once.
    fn stop_waiting(&self);
}

/// A sequence with the trainer's scores. An engine that scores it alike has the trainer's weights.
#[derive(Debug, Clone)]
pub struct Probe {
    /// Its tokens.
    pub ids: Vec<u32>,
    /// The log-probability of each token but the first, at temperature 1.
    pub logprobs: Vec<f32>,
}

/// What a check of the replicas found.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reconciled {
    /// How many replicas had lost the weights.
    pub reloads: usize,
    /// The mean error in the probe's log-probabilities, on the replica that is now furthest off.
    pub probe_gap: f64,
}

/// The error of a server that has stayed away. The run can go on once it is back.
#[derive(Debug, Clone)]
pub struct Unreachable(pub String);

impl fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}

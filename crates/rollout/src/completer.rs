//! What a batch needs of whatever generates it.

use std::sync::Arc;

use anyhow::Result;

use crate::{Completion, Engine, Request, Sampling, TokenOutput};

/// Completes requests, which may come while others are in progress.
pub trait Completer {
    /// Queues a request under a `number` of the caller's.
    fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()>;

    /// Whether every completion has been handed over.
    fn is_idle(&self) -> bool;

    /// Works or waits for a moment, and hands over the completions that have ended.
    fn collect(&mut self) -> Result<Vec<Ended>>;
}

/// A completion, and what it answers.
#[derive(Debug)]
pub struct Ended {
    /// The number that its request was submitted with.
    pub request: usize,
    /// The index of its key.
    pub member: usize,
    /// Its tokens.
    pub completion: Completion,
}

impl Completer for Engine<'_> {
    fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()> {
        Engine::submit(self, number, request, sampling)
    }

    fn is_idle(&self) -> bool {
        Engine::is_idle(self)
    }

    fn collect(&mut self) -> Result<Vec<Ended>> {
        let whole = |TokenOutput { request, member, ended, .. }| Some(Ended { request, member, completion: ended? });
        Ok(self.advance()?.into_iter().filter_map(whole).collect())
    }
}

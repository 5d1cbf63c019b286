//! What a batch needs of whatever generates it.

use std::sync::Arc;

use anyhow::Result;

use crate::engine::Engine;
use crate::request::{Completion, Request, Sampling};
use crate::scheduler::TokenOutput;

/// Completes requests, which may come while others are in progress.
pub trait Completer {
    /// Queues a request. The caller chooses its `number`, which comes back with each of its completions.
    fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()>;

    /// Queues one of the requests of `episode`. They are likely to share a prefix, so they belong in one cache.
    fn submit_turn(
        &mut self,
        _episode: usize,
        number: usize,
        request: &Request,
        sampling: &Arc<Sampling>,
    ) -> Result<()> {
        self.submit(number, request, sampling)
    }

    /// Whether every completion has been handed over.
    fn is_idle(&self) -> bool;

    /// Works or waits for a moment, and hands over the completions that have ended.
    fn collect(&mut self) -> Result<Vec<Ended>>;

    /// Drops what is left of a request, if that saves work. Its completions may still be handed over.
    fn cancel(&mut self, _number: usize) {}
}

/// A completion that has left its engine, with the request that it answers.
#[derive(Debug)]
pub struct Ended {
    /// The number that its request was submitted with.
    pub request: usize,
    /// Which of the request's completions it is: an index into [`Request::keys`].
    pub member: usize,
    /// What was generated.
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
        let if_ended = |TokenOutput { request, member, ended, .. }| Some(Ended { request, member, completion: ended? });
        Ok(self.advance()?.into_iter().filter_map(if_ended).collect())
    }

    fn cancel(&mut self, number: usize) {
        Engine::cancel(self, number);
    }
}

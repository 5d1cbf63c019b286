//! Feeds the engine the completions that are asked for, and makes way for new weights.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use tidepool_device::StageContext;
use tidepool_endpoint::QueuedCompletion;
use tidepool_rollout::Engine;

use super::weight_update::WeightUpdate;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A completion that an engine is working on.
struct OpenCompletion {
    queued: QueuedCompletion,
    /// The tokens that have been sampled for it.
    drawn: Vec<u32>,
}

impl OpenCompletion {
    /// What is left of it, as a completion of its prompt and its tokens so far.
    fn remainder(self) -> QueuedCompletion {
        let Self { mut queued, drawn } = self;
        if drawn.is_empty() {
            return queued;
        }
        queued.request.prompt.extend(&drawn);
        // A draw is keyed by its position in the completion, which starts from 0 again.
        queued.request.keys.iter_mut().for_each(|key| *key = key.with(drawn.len() as u64));
        let sampling = Arc::make_mut(&mut queued.sampling);
        sampling.max_new_tokens -= drawn.len();
        if let Some(stop) = &mut sampling.stop_strings {
            // A stop string may have begun in the earlier tokens.
            let ends_with_any = stop.ends_with_any.clone();
            stop.ends_with_any = Arc::new(move |ids, strings| ends_with_any(&[&drawn, ids].concat(), strings));
        }
        queued
    }
}

/// Feeds an engine from the queues. There is an engine for each version of the weights, and this outlasts them.
pub(super) struct Driver {
    queue: Receiver<QueuedCompletion>,
    weight_updates: Receiver<WeightUpdate>,
    /// The completions that the last engine did not finish.
    unfinished: Mutex<Vec<QueuedCompletion>>,
}

impl Driver {
    pub fn new(queue: Receiver<QueuedCompletion>, weight_updates: Receiver<WeightUpdate>) -> Self {
        Self { queue, weight_updates, unfinished: Mutex::default() }
    }

    /// Generates until the service is dropped, or until it returns the weights that are to follow.
    pub fn drive(&self, engine: &mut Engine<'_>, context: &StageContext<'_>) -> Result<Option<WeightUpdate>> {
        let mut unfinished = self.unfinished.lock().unwrap_or_else(PoisonError::into_inner);
        let mut batch = Batch { engine, open: BTreeMap::new(), next_number: 0 };
        batch.admit(unfinished.drain(..))?;
        // Completions come first, so that one push after another cannot keep them out.
        let update = loop {
            context.keep_going()?;
            let patience = if batch.open.is_empty() { POLL_INTERVAL } else { Duration::ZERO };
            let first = match self.queue.recv_timeout(patience) {
                Err(RecvTimeoutError::Disconnected) if batch.open.is_empty() => return Ok(None),
                first => first.ok(),
            };
            batch.admit(first.into_iter().chain(self.queue.try_iter()))?;
            batch.advance()?;
            if let Ok(update) = self.weight_updates.try_recv() {
                break update;
            }
        };
        let waiting_since = Instant::now();
        while !batch.open.is_empty() && waiting_since.elapsed() < update.patience {
            context.keep_going()?;
            batch.advance()?;
        }
        unfinished.extend(batch.open.into_values().map(OpenCompletion::remainder));
        Ok(Some(update))
    }
}

/// The completions that one engine is working on.
struct Batch<'a, 'model> {
    engine: &'a mut Engine<'model>,
    /// The completions, by the engine's number for each, which is their order of arrival.
    open: BTreeMap<usize, OpenCompletion>,
    next_number: usize,
}

impl Batch<'_, '_> {
    fn admit(&mut self, completions: impl Iterator<Item = QueuedCompletion>) -> Result<()> {
        for queued in completions {
            self.engine.submit(self.next_number, &queued.request, &queued.sampling)?;
            self.open.insert(self.next_number, OpenCompletion { queued, drawn: Vec::new() });
            self.next_number += 1;
        }
        Ok(())
    }

    /// Runs one pass for those that are still wanted, and sends out its tokens.
    fn advance(&mut self) -> Result<()> {
        for (number, _) in self.open.extract_if(.., |_, open| !open.queued.is_wanted()) {
            self.engine.cancel(number);
        }
        for progress in self.engine.advance()? {
            let number = progress.request;
            let has_ended = progress.ended.is_some();
            let open = self.open.get_mut(&number).expect("the engine works only on open completions");
            open.drawn.push(progress.draw.token);
            open.queued.send(progress);
            if has_ended {
                self.open.remove(&number);
            }
        }
        Ok(())
    }
}

//! Feeds the engine the completions that are asked for, and makes way for new weights.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use tidepool_device::StageContext;
use tidepool_rollout::{Engine, Request, Sampling, TokenOutput};

use super::Reload;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// One completion to generate.
pub(super) struct Ask {
    pub request: Request,
    pub sampling: Arc<Sampling>,
    pub choice: usize,
    pub replies: tokio::sync::mpsc::UnboundedSender<(usize, TokenOutput)>,
    /// It is cancelled once this is gone.
    pub wanted: Weak<()>,
    /// The tokens that have been sampled for it.
    pub drawn: Vec<u32>,
}

impl Ask {
    /// What is left of it, as a completion of its prompt and its tokens so far.
    fn remainder(mut self) -> Self {
        let drawn = std::mem::take(&mut self.drawn);
        if drawn.is_empty() {
            return self;
        }
        self.request.prompt.extend(&drawn);
        // A draw is keyed by its position in the completion, which starts from 0 again.
        self.request.keys.iter_mut().for_each(|key| *key = key.with(drawn.len() as u64));
        let sampling = Arc::make_mut(&mut self.sampling);
        sampling.max_new_tokens -= drawn.len();
        if let Some(stop) = &mut sampling.stop_strings {
            // A stop string may have begun in the earlier tokens.
            let ends_with_any = stop.ends_with_any.clone();
            stop.ends_with_any = Arc::new(move |ids, strings| ends_with_any(&[&drawn, ids].concat(), strings));
        }
        self
    }
}

/// What outlasts each engine, of which there is one for each version of the weights.
pub(super) struct Driver {
    queue: Receiver<Ask>,
    reloads: Receiver<Reload>,
    /// The completions that the last engine did not finish.
    unfinished: Mutex<Vec<Ask>>,
}

impl Driver {
    pub fn new(queue: Receiver<Ask>, reloads: Receiver<Reload>) -> Self {
        Self { queue, reloads, unfinished: Mutex::default() }
    }

    /// Generates until the service is dropped, or until it returns the weights that are to follow.
    pub fn drive(&self, engine: &mut Engine<'_>, context: &StageContext<'_>) -> Result<Option<Reload>> {
        let mut unfinished = self.unfinished.lock().unwrap_or_else(PoisonError::into_inner);
        let mut batch = Batch { engine, open: BTreeMap::new(), next_number: 0 };
        batch.admit(unfinished.drain(..))?;
        // Asks come first, so that one push after another cannot keep them out.
        let reload = loop {
            context.keep_going()?;
            let patience = if batch.open.is_empty() { POLL_INTERVAL } else { Duration::ZERO };
            let first = match self.queue.recv_timeout(patience) {
                Err(RecvTimeoutError::Disconnected) if batch.open.is_empty() => return Ok(None),
                first => first.ok(),
            };
            batch.admit(first.into_iter().chain(self.queue.try_iter()))?;
            batch.advance()?;
            if let Ok(reload) = self.reloads.try_recv() {
                break reload;
            }
        };
        let waiting_since = Instant::now();
        while !batch.open.is_empty() && waiting_since.elapsed() < reload.patience {
            context.keep_going()?;
            batch.advance()?;
        }
        unfinished.extend(batch.open.into_values().map(Ask::remainder));
        Ok(Some(reload))
    }
}

/// The completions that one engine is working on.
struct Batch<'a, 'model> {
    engine: &'a mut Engine<'model>,
    /// By the engine's number for each, which is their order of arrival.
    open: BTreeMap<usize, Ask>,
    next_number: usize,
}

impl Batch<'_, '_> {
    fn admit(&mut self, asks: impl Iterator<Item = Ask>) -> Result<()> {
        for ask in asks {
            self.engine.submit(self.next_number, &ask.request, &ask.sampling)?;
            self.open.insert(self.next_number, ask);
            self.next_number += 1;
        }
        Ok(())
    }

    /// Runs one pass for those that are still wanted, and sends out its tokens.
    fn advance(&mut self) -> Result<()> {
        for (number, _) in self.open.extract_if(.., |_, ask| ask.wanted.strong_count() == 0) {
            self.engine.cancel(number);
        }
        for progress in self.engine.advance()? {
            let number = progress.request;
            let has_ended = progress.ended.is_some();
            let ask = self.open.get_mut(&number).expect("the engine works only on open completions");
            ask.drawn.push(progress.draw.token);
            let _ = ask.replies.send((ask.choice, progress));
            if has_ended {
                self.open.remove(&number);
            }
        }
        Ok(())
    }
}

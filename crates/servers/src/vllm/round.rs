//! The requests of one round, spread over the replicas.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use tidepool_rollout::{Completer, Completion, Ended, Request, Sampling};

use super::completions::complete;
use super::replica::Replica;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

type Ask = (usize, Request, Arc<Sampling>);
type Answer = (usize, Result<Vec<Completion>>);

/// When it is dropped, each of its threads ends with the request that it has.
pub(super) struct Round {
    queues: Vec<Queue>,
    concurrency: usize,
    vocabulary: u32,
    answers: (Sender<Answer>, Receiver<Answer>),
}

/// The requests for one replica.
struct Queue {
    replica: Arc<Replica>,
    asks: (Sender<Ask>, Receiver<Ask>),
    unanswered: usize,
    threads: usize,
}

impl Round {
    pub fn new(replicas: &[Arc<Replica>], concurrency: usize, vocabulary: u32) -> Self {
        let queue = |replica| Queue { replica, asks: crossbeam_channel::unbounded(), unanswered: 0, threads: 0 };
        let queues = replicas.iter().cloned().map(queue).collect();
        Self { queues, concurrency, vocabulary, answers: crossbeam_channel::unbounded() }
    }

    /// An episode keeps its number, so each of its turns finds the earlier ones in the same prefix cache.
    fn queue_of(&mut self, number: usize) -> &mut Queue {
        let index = number % self.queues.len();
        &mut self.queues[index]
    }
}

impl Completer for Round {
    fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()> {
        let (answers, concurrency, vocabulary) = (self.answers.0.clone(), self.concurrency, self.vocabulary);
        let queue = self.queue_of(number);
        queue.asks.0.send((number, request.clone(), sampling.clone()))?;
        queue.unanswered += 1;
        if queue.threads < queue.unanswered.min(concurrency) {
            let (replica, asks) = (queue.replica.clone(), queue.asks.1.clone());
            let serve = move || {
                asks.iter().try_for_each(|(number, request, sampling)| {
                    answers.send((number, complete(&replica, &request, &sampling, vocabulary))).ok()
                })
            };
            std::thread::Builder::new()
                .name("vllm".into())
                .spawn(serve)
                .context("cannot start a thread; lower `vllm.concurrency`")?;
            queue.threads += 1;
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.queues.iter().all(|queue| queue.unanswered == 0)
    }

    fn collect(&mut self) -> Result<Vec<Ended>> {
        let answer = (!self.is_idle()).then(|| self.answers.1.recv_timeout(POLL_INTERVAL).ok()).flatten();
        let Some((request, completions)) = answer else { return Ok(Vec::new()) };
        self.queue_of(request).unanswered -= 1;
        let ended = |(member, completion)| Ended { request, member, completion };
        Ok(completions?.into_iter().enumerate().map(ended).collect())
    }
}

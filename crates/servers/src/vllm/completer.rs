//! The requests of one round, spread over the replicas.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use tidepool_rollout::{Completer, Completion, Ended, Request, Sampling};

use super::completions::complete;
use super::replica::Replica;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Hands requests to threads that each wait for one reply at a time.
///
/// When it is dropped, each of its threads ends with the request that it has.
pub(super) struct VllmCompleter {
    queues: Vec<ReplicaQueue>,
    /// The most threads for one replica.
    concurrency: usize,
    vocabulary: u32,
    answer_sender: Sender<Answer>,
    answers: Receiver<Answer>,
}

/// The requests for one replica.
struct ReplicaQueue {
    replica: Arc<Replica>,
    request_sender: Sender<QueuedRequest>,
    requests: Receiver<QueuedRequest>,
    num_unanswered: usize,
    num_threads: usize,
}

struct QueuedRequest {
    /// The number that it was submitted with.
    number: usize,
    queue_index: usize,
    request: Request,
    sampling: Arc<Sampling>,
}

struct Answer {
    /// The number that its request was submitted with.
    number: usize,
    queue_index: usize,
    completions: Result<Vec<Completion>>,
}

impl VllmCompleter {
    pub fn new(replicas: &[Arc<Replica>], concurrency: usize, vocabulary: u32) -> Self {
        let queues = replicas.iter().cloned().map(ReplicaQueue::new).collect();
        let (answer_sender, answers) = crossbeam_channel::unbounded();
        Self { queues, concurrency, vocabulary, answer_sender, answers }
    }
}

impl ReplicaQueue {
    fn new(replica: Arc<Replica>) -> Self {
        let (request_sender, requests) = crossbeam_channel::unbounded();
        Self { replica, request_sender, requests, num_unanswered: 0, num_threads: 0 }
    }

    fn add_thread(&mut self, answers: Sender<Answer>, vocabulary: u32) -> Result<()> {
        let replica = self.replica.clone();
        let requests = self.requests.clone();
        let serve = move || {
            for QueuedRequest { number, queue_index, request, sampling } in requests {
                let completions = complete(&replica.http, &replica.info, &request, &sampling, vocabulary);
                if answers.send(Answer { number, queue_index, completions }).is_err() {
                    return;
                }
            }
        };
        let thread = std::thread::Builder::new().name("vllm".into());
        thread.spawn(serve).context("cannot start a thread; lower `vllm.concurrency`")?;
        self.num_threads += 1;
        Ok(())
    }
}

impl Completer for VllmCompleter {
    fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()> {
        // An environment's episode keeps its number from turn to turn.
        self.submit_turn(number, number, request, sampling)
    }

    /// Each turn of an episode goes to the same replica, whose prefix cache has the earlier ones.
    fn submit_turn(
        &mut self,
        episode: usize,
        number: usize,
        request: &Request,
        sampling: &Arc<Sampling>,
    ) -> Result<()> {
        let queue_index = episode % self.queues.len();
        let queue = &mut self.queues[queue_index];
        queue.request_sender.send(QueuedRequest {
            number,
            queue_index,
            request: request.clone(),
            sampling: sampling.clone(),
        })?;
        queue.num_unanswered += 1;
        if queue.num_threads < queue.num_unanswered.min(self.concurrency) {
            queue.add_thread(self.answer_sender.clone(), self.vocabulary)?;
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.queues.iter().all(|queue| queue.num_unanswered == 0)
    }

    fn collect(&mut self) -> Result<Vec<Ended>> {
        if self.is_idle() {
            return Ok(Vec::new());
        }
        let Ok(Answer { number, queue_index, completions }) = self.answers.recv_timeout(POLL_INTERVAL) else {
            return Ok(Vec::new());
        };
        self.queues[queue_index].num_unanswered -= 1;
        let ended = |(member, completion)| Ended { request: number, member, completion };
        Ok(completions?.into_iter().enumerate().map(ended).collect())
    }
}

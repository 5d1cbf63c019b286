//! An agent in Python. One worker plays all its episodes, and is replaced if it is lost.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tidepool_python::{CodeLocation, Handler, PythonCode, Stream, WorkerError};

use super::{Agent, AgentOutcome, Assignment, EpisodeTask, OnEnd};
use crate::sync::lock;

/// A worker that is silent for this share of an episode's time limit is stuck in code that holds Python's lock.
const SILENCE_SHARE: f64 = 0.1;
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
/// The number of replies that are about the worker's event loop. Episodes are numbered from 1.
const ABOUT_LOOP: u64 = 0;

pub(super) struct PythonAgent {
    code: PythonCode<Description>,
    host: Mutex<Option<Arc<Host>>>,
}

#[derive(Deserialize)]
struct Description {
    concurrency: usize,
    tasks: Option<Vec<Value>>,
}

/// A worker, and the episodes that it is playing.
struct Host {
    stream: Stream,
    episodes: Arc<Mutex<Episodes>>,
}

struct Episodes {
    open: HashMap<u64, OpenEpisode>,
    num_begun: u64,
    /// Why the worker plays no more, once it does not.
    loss: Option<WorkerError>,
    /// How long the worker's event loop has been busy in all.
    busy_time: Duration,
    last_pulse: Instant,
}

struct OpenEpisode {
    on_end: OnEnd,
    /// The part of the loop's busy time that has not held this episode up: from before it began, or its own.
    unhindered_time: Duration,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Reply {
    /// Comes many times a second, with the episode that has the event loop, if one has.
    Pulse {
        is_busy: bool,
        episode: Option<u64>,
    },
    Outcome(AgentOutcome),
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Message<'a> {
    Begin { number: u64, row: &'a RawValue, seed: u64, base_url: &'a str, api_key: &'a str, timeout_s: f64 },
    Cancel(u64),
}

/// Cancels its episode when it is dropped.
struct EpisodeHandle {
    host: Arc<Host>,
    number: u64,
}

impl PythonAgent {
    pub fn boxed(handler: Handler, location: CodeLocation, arguments: Value) -> Result<Box<dyn Agent>> {
        Ok(Box::new(Self { code: PythonCode::new(handler, location, arguments, 1)?, host: Mutex::default() }))
    }

    /// The host that is running, or else a new one for episodes that may take `timeout_s`.
    fn host(&self, timeout_s: f64) -> Result<Arc<Host>> {
        let mut current = lock(&self.host);
        if let Some(host) = current.as_ref().filter(|host| lock(&host.episodes).loss.is_none()) {
            return Ok(host.clone());
        }
        let worker = self.code.lease()?.into_worker();
        // A new process may do better, so its episodes are worth playing again. The caller would be as stuck as before.
        let stuck_error = if worker.has_process() { WorkerError::Lost } else { WorkerError::Outage };
        let episodes = Arc::new(Mutex::new(Episodes::new()));
        let on_reply = {
            let episodes = episodes.clone();
            move |number, reply: Result<Reply, WorkerError>| match reply {
                Ok(Reply::Pulse { is_busy, episode }) => lock(&episodes).take_pulse(is_busy, episode),
                Ok(Reply::Outcome(outcome)) => lock(&episodes).end(number, Ok(outcome)),
                Err(error) if number == ABOUT_LOOP => lock(&episodes).lose_worker(stuck_error(error.to_string())),
                Err(error) => lock(&episodes).end(number, Err(error.into())),
            }
        };
        let on_loss = {
            let episodes = episodes.clone();
            move |error| lock(&episodes).lose_worker(error)
        };
        let patience = Duration::from_secs_f64(SILENCE_SHARE * timeout_s).max(LEAST_PATIENCE);
        let stream = Stream::open(worker, patience, on_reply, on_loss)?;
        Ok(current.insert(Arc::new(Host { stream, episodes })).clone())
    }
}

impl Episodes {
    fn new() -> Self {
        Self { open: HashMap::new(), num_begun: 0, loss: None, busy_time: Duration::ZERO, last_pulse: Instant::now() }
    }

    /// Gives the new episode's number.
    fn begin(&mut self, on_end: OnEnd) -> Result<u64, WorkerError> {
        if let Some(loss) = &self.loss {
            return Err(loss.clone());
        }
        self.num_begun += 1;
        self.open.insert(self.num_begun, OpenEpisode { on_end, unhindered_time: self.busy_time });
        Ok(self.num_begun)
    }

    fn end(&mut self, number: u64, outcome: Result<AgentOutcome>) {
        if let Some(episode) = self.open.remove(&number) {
            (episode.on_end)(outcome);
        }
    }

    /// Takes the loop to have been as it is now ever since the last pulse.
    fn take_pulse(&mut self, is_busy: bool, holder: Option<u64>) {
        let interval = std::mem::replace(&mut self.last_pulse, Instant::now()).elapsed();
        if !is_busy {
            return;
        }
        self.busy_time += interval;
        if let Some(episode) = holder.and_then(|number| self.open.get_mut(&number)) {
            episode.unhindered_time += interval;
        }
    }

    fn lose_worker(&mut self, error: WorkerError) {
        for (_, episode) in self.open.drain() {
            (episode.on_end)(Err(error.clone().into()));
        }
        self.loss.get_or_insert(error);
    }
}

impl Agent for PythonAgent {
    fn begin(&self, assignment: Assignment<'_>, on_end: OnEnd) -> Result<Box<dyn EpisodeTask>> {
        let Assignment { example, seed, base_url, api_key, timeout_s } = assignment;
        let host = self.host(timeout_s)?;
        let number = lock(&host.episodes).begin(on_end)?;
        host.stream.send(&Message::Begin { number, row: example.columns(), seed, base_url, api_key, timeout_s })?;
        Ok(Box::new(EpisodeHandle { host, number }))
    }

    fn start(&self) -> Result<()> {
        self.code.start(&Map::new()).map(drop)
    }

    fn tasks(&self) -> Option<&[Value]> {
        self.code.description()?.tasks.as_deref()
    }

    fn concurrency(&self) -> usize {
        self.code.description().map_or(1, |description| description.concurrency)
    }

    fn checksum(&self) -> Option<String> {
        self.code.checksum()
    }
}

impl EpisodeTask for EpisodeHandle {
    /// While the worker is silent, nothing says which episode is to blame, so none is.
    fn held_up(&self) -> Duration {
        let episodes = lock(&self.host.episodes);
        // One that has ended must not run out of time while its outcome is on the way.
        let Some(episode) = episodes.open.get(&self.number) else { return Duration::MAX };
        episodes.busy_time - episode.unhindered_time + episodes.last_pulse.elapsed()
    }
}

impl Drop for EpisodeHandle {
    fn drop(&mut self) {
        if lock(&self.host.episodes).open.remove(&self.number).is_some() {
            let _ = self.host.stream.send(&Message::Cancel(self.number));
        }
    }
}

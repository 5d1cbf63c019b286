//! An agent in Python. One worker plays all its episodes, and is replaced if it is lost.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tidepool_python::{CodeLocation, Handler, PythonCode, Stream, WorkerError};

use super::{Agent, AgentOutcome, Assignment, OnEnd};
use crate::sync::lock;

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

#[derive(Default)]
struct Episodes {
    open: HashMap<u64, OnEnd>,
    num_begun: u64,
    is_worker_lost: bool,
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

    /// The host that is running, or else a new one.
    fn host(&self) -> Result<Arc<Host>> {
        let mut current = lock(&self.host);
        if let Some(host) = current.as_ref().filter(|host| !lock(&host.episodes).is_worker_lost) {
            return Ok(host.clone());
        }
        let episodes = Arc::<Mutex<Episodes>>::default();
        let on_reply = {
            let episodes = episodes.clone();
            move |number, outcome: Result<AgentOutcome, WorkerError>| {
                if let Some(on_end) = lock(&episodes).open.remove(&number) {
                    on_end(outcome.map_err(Into::into));
                }
            }
        };
        let on_loss = {
            let episodes = episodes.clone();
            move |error| lock(&episodes).lose_worker(&error)
        };
        let stream = Stream::open(self.code.lease()?.into_worker(), on_reply, on_loss)?;
        Ok(current.insert(Arc::new(Host { stream, episodes })).clone())
    }
}

impl Episodes {
    /// Which episode ended the process is not known, so none is blamed for it.
    fn lose_worker(&mut self, error: &WorkerError) {
        self.is_worker_lost = true;
        for (_, on_end) in self.open.drain() {
            on_end(Err(WorkerError::Outage(error.to_string()).into()));
        }
    }
}

impl Agent for PythonAgent {
    fn begin(&self, assignment: Assignment<'_>, on_end: OnEnd) -> Result<Box<dyn Send>> {
        let Assignment { example, seed, base_url, api_key, timeout_s } = assignment;
        let host = self.host()?;
        let number = {
            let mut episodes = lock(&host.episodes);
            anyhow::ensure!(!episodes.is_worker_lost, "its process has ended");
            episodes.num_begun += 1;
            let number = episodes.num_begun;
            episodes.open.insert(number, on_end);
            number
        };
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

impl Drop for EpisodeHandle {
    fn drop(&mut self) {
        if lock(&self.host.episodes).open.remove(&self.number).is_some() {
            let _ = self.host.stream.send(&Message::Cancel(self.number));
        }
    }
}

//! Code that a config names: where it is, and a pool of workers that all run the same.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidepool_config::{input_error, setting_error};

use crate::caller::CALLER_MODULE;
use crate::worker::START_PATIENCE;
use crate::{Handler, Lease, Pool, Worker, WorkerError};

const MAX_WORKERS: usize = 1024;

/// Where code is.
#[derive(Debug, Clone, PartialEq)]
pub enum CodeLocation {
    /// In the file at this path.
    File(String),
    /// In the installed module of this name.
    Module(String),
    /// In the Python program that has started this process.
    Caller,
    /// In the handler itself.
    BuiltIn,
}

impl CodeLocation {
    /// The place that a part's `file` and `module` name. Exactly one of them must be given.
    pub fn new(file: Option<String>, module: Option<String>) -> Result<Self> {
        match (file, module) {
            (Some(file), None) => Ok(Self::File(file)),
            (None, Some(module)) if module == CALLER_MODULE => Ok(Self::Caller),
            (None, Some(module)) => Ok(Self::Module(module)),
            _ => Err(setting_error!("file", r#"give either this or `module`, as in `args: (file: "code.py")`"#)),
        }
    }

    /// Starts a worker. It runs the sources in `frozen`, or reads them itself if that is null.
    fn start_worker(&self, handler: Handler, arguments: &Value, frozen: &Value) -> Result<Worker, WorkerError> {
        let mut arguments = arguments.clone();
        arguments["code"] = match self {
            Self::File(file) => json!({"file": file, "module": null, "frozen": frozen}),
            Self::Module(module) => json!({"file": null, "module": module, "frozen": frozen}),
            Self::Caller => json!({}),
            Self::BuiltIn => Value::Null,
        };
        if *self == Self::Caller { Worker::in_caller(handler, &arguments) } else { Worker::start(handler, &arguments) }
    }
}

/// Code with its workers. `D` is what its handler says of it.
pub struct PythonCode<D> {
    handler: Handler,
    location: CodeLocation,
    arguments: Value,
    workers: usize,
    started: OnceLock<RunningCode<D>>,
}

struct RunningCode<D> {
    pool: Arc<Pool>,
    checksum: Option<String>,
    description: D,
}

/// The setting `timeout_s`, checked.
pub fn timeout(seconds: f64) -> Result<Duration> {
    if !(1e-3..=1e6).contains(&seconds) {
        return Err(setting_error!("timeout_s", "must be from 0.001 to 1e6, not {seconds:?}"));
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// The setting `workers`, checked.
pub fn worker_count(workers: usize) -> Result<usize> {
    if !(1..=MAX_WORKERS).contains(&workers) {
        return Err(setting_error!("workers", "must be from 1 to {MAX_WORKERS}, not {workers}"));
    }
    Ok(workers)
}

impl<D: DeserializeOwned> PythonCode<D> {
    /// The code at `location`. No process is started yet. `arguments` are the handler's own.
    pub fn new(handler: Handler, location: CodeLocation, arguments: Value, workers: usize) -> Result<Self> {
        Ok(Self { handler, location, arguments, workers: worker_count(workers)?, started: OnceLock::new() })
    }

    /// Loads the code, and has its handler describe it, given `question`. Later workers get the sources that this one
    /// read. The error is the user's.
    pub fn start(&self, question: &impl Serialize) -> Result<&D> {
        let describe = |worker: &mut Worker| worker.call::<Value>("describe", question, START_PATIENCE);
        let unusable = |error: WorkerError| input_error!("{error}");
        if let Some(started) = self.started.get() {
            describe(&mut *self.lease()?).map_err(unusable)?;
            return Ok(&started.description);
        }
        let mut first = self.location.start_worker(self.handler, &self.arguments, &Value::Null).map_err(unusable)?;
        let mut described = describe(&mut first).map_err(unusable)?;

        let frozen = described["frozen"].take();
        let handler = self.handler;
        let location = self.location.clone();
        let arguments = self.arguments.clone();
        let running = RunningCode {
            pool: Pool::new(first, self.workers, move || location.start_worker(handler, &arguments, &frozen)),
            checksum: described["checksum"].as_str().map(String::from),
            description: serde_json::from_value(described)?,
        };
        Ok(&self.started.get_or_init(|| running).description)
    }

    /// The most workers that it has at once.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// Whether the two would start the same workers, and as many.
    pub fn has_same_workers(&self, other: &Self) -> bool {
        self.location == other.location && self.arguments == other.arguments && self.workers == other.workers
    }

    /// What its handler said of it, once it has started.
    pub fn description(&self) -> Option<&D> {
        self.started.get().map(|started| &started.description)
    }

    /// The checksum of the user's sources, once it has started.
    pub fn checksum(&self) -> Option<String> {
        self.started.get()?.checksum.clone()
    }

    /// Waits for a free worker.
    pub fn lease(&self) -> Result<Lease, WorkerError> {
        self.started.get().ok_or_else(|| WorkerError::Mistake("it has not been started".into()))?.pool.lease()
    }
}

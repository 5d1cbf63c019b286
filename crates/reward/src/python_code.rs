//! What Python rewards and environments share: where their code is, and a pool of workers that all run the same.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tidepool_config::{input_error, setting_error};
use tidepool_dataset::Example;
use tidepool_python::{Handler, Lease, Pool, Worker, WorkerError};
use tidepool_tokenizer::Prompt;

const MAX_WORKERS: usize = 1024;
const DESCRIBE_PATIENCE: Duration = Duration::from_secs(60);

/// The user's code. `D` is what its handler says of it.
pub(crate) struct PythonCode<D> {
    handler: Handler,
    arguments: Value,
    pub workers: usize,
    pub timeout: Duration,
    started: OnceLock<RunningCode<D>>,
}

pub(crate) struct RunningCode<D> {
    pool: Arc<Pool>,
    pub checksum: String,
    pub description: D,
}

/// A row, as the handlers get it.
#[derive(Serialize)]
pub(crate) struct PythonRow<'a> {
    /// The prompt as the row has it: a string, or a list of messages.
    prompt: Prompt,
    messages: Vec<Value>,
    is_conversation: bool,
    answer: &'a RawValue,
    source: &'a str,
    columns: &'a RawValue,
}

impl<'a> From<&'a Example> for PythonRow<'a> {
    fn from(example: &'a Example) -> Self {
        Self {
            prompt: if example.is_conversation() {
                example.prompt.clone()
            } else {
                Prompt::Text(example.prompt.text().into())
            },
            messages: example.prompt.as_messages("user"),
            is_conversation: example.is_conversation(),
            answer: example.stored_answer(),
            source: &example.source,
            columns: example.columns(),
        }
    }
}

pub(crate) fn timeout(seconds: f64) -> Result<Duration> {
    if !(1e-3..=1e6).contains(&seconds) {
        return Err(setting_error!("timeout_s", "must be from 0.001 to 1e6, not {seconds:?}"));
    }
    Ok(Duration::from_secs_f64(seconds))
}

pub(crate) fn worker_count(workers: usize) -> Result<usize> {
    if !(1..=MAX_WORKERS).contains(&workers) {
        return Err(setting_error!("workers", "must be from 1 to {MAX_WORKERS}, not {workers}"));
    }
    Ok(workers)
}

impl<D: DeserializeOwned> PythonCode<D> {
    /// The code in `file` or in `module`. No process is started yet. `arguments` are the handler's own.
    pub fn new(
        handler: Handler,
        file: Option<String>,
        module: Option<String>,
        mut arguments: Value,
        workers: usize,
        timeout_s: f64,
    ) -> Result<Self> {
        if file.is_some() == module.is_some() {
            return Err(setting_error!("file", r#"give either this or `module`, as in `args: (file: "code.py")`"#));
        }
        arguments["code"] = json!({"file": file, "module": module, "frozen": null});
        Ok(Self {
            handler,
            arguments,
            workers: worker_count(workers)?,
            timeout: timeout(timeout_s)?,
            started: OnceLock::new(),
        })
    }

    /// Loads the code, and checks it against a row. Later workers get the sources that this one read.
    pub fn start(&self, example: &Example) -> Result<()> {
        #[derive(Serialize)]
        struct Describe<'a> {
            row: PythonRow<'a>,
        }
        let describe = |worker: &mut Worker| {
            worker.call::<Value>("describe", &Describe { row: example.into() }, DESCRIBE_PATIENCE)
        };
        let unusable = |error: WorkerError| input_error!("{error}");
        if self.started.get().is_some() {
            return describe(&mut *self.lease()?).map(drop).map_err(unusable);
        }
        let mut worker = Worker::start(self.handler, &self.arguments).map_err(unusable)?;
        let mut described = describe(&mut worker).map_err(unusable)?;
        let mut arguments = self.arguments.clone();
        arguments["code"]["frozen"] = described["frozen"].take();
        let _ = self.started.set(RunningCode {
            pool: Pool::new(self.handler, arguments, worker, self.workers),
            checksum: described["checksum"].as_str().context("the worker gave no checksum")?.into(),
            description: serde_json::from_value(described)?,
        });
        Ok(())
    }

    /// Whether the two would start the same workers, and as many.
    pub fn has_same_workers(&self, other: &Self) -> bool {
        self.arguments == other.arguments && self.workers == other.workers
    }

    pub fn started(&self) -> Option<&RunningCode<D>> {
        self.started.get()
    }

    pub fn lease(&self) -> Result<Lease, WorkerError> {
        self.started().ok_or_else(|| WorkerError::Mistake("it has not been started".into()))?.pool.lease()
    }
}

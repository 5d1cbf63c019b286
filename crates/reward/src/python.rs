//! A reward function in Python.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::Result;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidepool_dataset::Example;
use tidepool_python::{CodeLocation, Handler, Lease, PythonCode, WorkerError, timeout};

use crate::python_row::{PythonRow, SampleRow};
use crate::row_keys::KeyTree;
use crate::{Attempt, Mark, RewardFunction};

/// A factory may load a model, which `timeout_s` is not meant to cover.
const LOAD_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Args {
    file: Option<String>,
    module: Option<String>,
    function: Option<String>,
    kwargs: Map<String, Value>,
    as_messages: bool,
    timeout_s: f64,
    workers: usize,
}

impl Default for Args {
    fn default() -> Self {
        Self {
            file: None,
            module: None,
            function: None,
            kwargs: Map::new(),
            as_messages: false,
            timeout_s: 30.0,
            workers: 4,
        }
    }
}

#[derive(Deserialize)]
struct Description {
    takes_groups: bool,
    /// Whether it sees a group's completions together, and so might compare them.
    sees_groups: bool,
}

/// Which function of the code is the reward, and how it is called.
#[derive(Serialize)]
struct FunctionChoice {
    function: Option<String>,
    kwargs: Map<String, Value>,
    as_messages: bool,
}

struct PythonReward {
    /// Shared among the rewards that come from one file or module.
    code: Arc<PythonCode<IgnoredAny>>,
    selection: FunctionChoice,
    timeout: Duration,
    description: OnceLock<Description>,
    keys: Mutex<KeyTree>,
}

#[derive(Serialize)]
struct Check<'a> {
    row: PythonRow<'a>,
    keys: &'a KeyTree,
}

#[derive(Serialize)]
struct Call<'a> {
    row: PythonRow<'a>,
    keys: KeyTree,
    completions: Vec<Value>,
    progress: Value,
}

pub(crate) fn build(
    Args { file, module, function, kwargs, as_messages, timeout_s, workers }: Args,
) -> Result<Box<dyn RewardFunction>> {
    let code = PythonCode::new(Handler::Reward, CodeLocation::new(file, module)?, json!({}), workers)?;
    Ok(Box::new(PythonReward {
        timeout: timeout(timeout_s)?,
        code: Arc::new(code),
        selection: FunctionChoice { function, kwargs, as_messages },
        description: OnceLock::new(),
        keys: Mutex::default(),
    }))
}

/// The mark of a completion whose call ended in `error`. Code that can never work is an error instead.
pub(crate) fn mark_of(error: WorkerError) -> Result<Mark> {
    match error {
        WorkerError::Mistake(_) => Err(error.into()),
        // A timeout or a crash is as likely to be the completion's doing as an exception is.
        WorkerError::Raised(_) | WorkerError::Lost(_) => Ok(Mark::failed(error.to_string())),
        WorkerError::Outage(_) => Ok(Mark::outage(error.to_string())),
    }
}

impl PythonReward {
    /// A worker whose next call goes to this reward's function.
    fn lease(&self) -> Result<Lease, WorkerError> {
        let mut worker = self.code.lease()?;
        match worker.call::<()>("select", &self.selection, LOAD_PATIENCE) {
            Ok(()) => Ok(worker),
            Err(error) => Err(WorkerError::Outage(error.to_string())),
        }
    }

    fn keys(&self) -> MutexGuard<'_, KeyTree> {
        crate::sync::lock(&self.keys)
    }

    fn call(&self, attempts: &[Attempt]) -> Result<Vec<Mark>, WorkerError> {
        let Attempt { example, trained_steps, total_steps, epoch, .. } = attempts[0];
        let completion = |one: &Attempt| json!({"text": one.text, "ids": one.completion_ids, "episode": one.episode});
        let call = Call {
            row: example.into(),
            keys: self.keys().clone(),
            completions: attempts.iter().map(completion).collect(),
            progress: json!({"global_step": trained_steps, "max_steps": total_steps, "epoch": epoch}),
        };
        self.lease()?.call("score", &call, self.timeout)
    }

    fn score_one_by_one(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let score = |alone| self.call(alone).map_or_else(mark_of, |mut marks| Ok(marks.pop().unwrap_or_default()));
        attempts.chunks(1).map(score).collect()
    }
}

impl RewardFunction for PythonReward {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let description = self.description.get().filter(|description| description.takes_groups && attempts.len() > 1);
        let Some(description) = description else { return self.score_one_by_one(attempts) };
        let group_fault = match self.call(attempts) {
            Ok(marks) => return Ok(marks),
            Err(error @ (WorkerError::Raised(_) | WorkerError::Lost(_))) => error,
            Err(error) => return Ok(vec![mark_of(error)?; attempts.len()]),
        };
        // One bad completion must not cost the others their scores.
        let marks = self.score_one_by_one(attempts)?;
        if description.sees_groups && marks.iter().all(|mark| mark.failure.is_none()) {
            let reason = format!("it fails on the group, though on no completion alone: {group_fault}");
            return Ok(vec![Mark::failed(reason); marks.len()]);
        }
        Ok(marks)
    }

    fn start(&self, example: &Example) -> Result<()> {
        self.start_on_rows(&mut std::iter::once(Ok(example.clone())))
    }

    fn start_on_rows(&self, rows: &mut dyn Iterator<Item = Result<Example>>) -> Result<()> {
        let Some(first) = &rows.next().transpose()? else { return Ok(()) };
        self.code.start(&SampleRow { row: first.into() })?;
        let mut keys = KeyTree::default();
        keys.add(first.columns());
        for row in rows {
            keys.add(row?.columns());
        }
        let description = self.lease()?.call("check", &Check { row: first.into(), keys: &keys }, LOAD_PATIENCE)?;
        self.description.get_or_init(|| description);
        self.keys().merge(keys);
        Ok(())
    }

    fn default_label(&self) -> Option<String> {
        self.selection.function.as_ref()?.rsplit('.').next().map(String::from)
    }

    fn share_with(&mut self, earlier: &dyn Any) {
        if let Some(earlier) = earlier.downcast_ref::<Self>()
            && earlier.code.has_same_workers(&self.code)
        {
            self.code = earlier.code.clone();
        }
    }

    fn concurrency(&self) -> usize {
        self.code.workers()
    }

    fn checksum(&self) -> Option<String> {
        self.code.checksum()
    }
}

//! A reward function in Python.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidepool_python::{Fault, Handler};

use super::{Attempt, Mark, RewardFunction};
use crate::Example;
use crate::python_code::{PythonCode, PythonRow};

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Args {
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

struct PythonReward(PythonCode<Description>);

#[derive(Serialize)]
struct Call<'a> {
    row: PythonRow<'a>,
    completions: Vec<Value>,
    progress: Value,
}

pub(super) fn build(
    Args { file, module, function, kwargs, as_messages, timeout_s, workers }: Args,
) -> Result<Box<dyn RewardFunction>> {
    let arguments = json!({"function": function, "kwargs": kwargs, "as_messages": as_messages});
    Ok(Box::new(PythonReward(PythonCode::new(Handler::Reward, [file, module], arguments, workers, timeout_s)?)))
}

impl PythonReward {
    fn call(&self, attempts: &[Attempt]) -> Result<Vec<Mark>, Fault> {
        let completions =
            attempts.iter().map(|one| json!({"text": one.text, "ids": one.completion_ids, "episode": one.episode}));
        let progress = json!({"global_step": attempts[0].trained_steps, "max_steps": attempts[0].total_steps});
        let call = Call { row: attempts[0].example.into(), completions: completions.collect(), progress };
        self.0.lease()?.call("score", &call, self.0.timeout)
    }
}

impl RewardFunction for PythonReward {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let description = self
            .0
            .started()
            .map(|started| &started.description)
            .filter(|description| description.takes_groups && attempts.len() > 1);
        let group_fault = match description.map(|_| self.call(attempts)) {
            // One bad completion must not cost the others their scores.
            Some(Err(fault @ (Fault::Raised(_) | Fault::Lost(_)))) => Some(fault),
            Some(outcome) => return Ok(outcome?),
            None => None,
        };
        let alone = |attempt| match self.call(attempt) {
            Err(fault @ (Fault::Raised(_) | Fault::Lost(_))) => Ok(Mark::failed(fault.to_string())),
            outcome => Ok(outcome?.pop().unwrap_or_default()),
        };
        let marks = attempts.chunks(1).map(alone).collect::<Result<Vec<_>>>()?;
        match group_fault.filter(|_| marks.iter().all(|mark| mark.failure.is_none())) {
            Some(fault) if description.is_some_and(|description| description.sees_groups) => {
                Ok(vec![
                    Mark::failed(format!("it fails on the group, though on no completion alone: {fault}"));
                    marks.len()
                ])
            }
            _ => Ok(marks),
        }
    }

    fn start(&self, example: &Example) -> Result<()> {
        self.0.start(example)
    }

    fn concurrency(&self) -> usize {
        self.0.workers
    }

    fn checksum(&self) -> Option<String> {
        self.0.started().map(|started| started.checksum.clone())
    }
}

//! The `math` reward, which leaves the verdict to the Python package math-verify.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tidepool_dataset::Example;
use tidepool_python::{Handler, Pool, Worker, WorkerError, timeout, worker_count};
use tidepool_quote::quote;

use crate::python::mark_of;
use crate::{Attempt, Mark, RewardFunction};

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Args {
    timeout_s: f64,
    workers: usize,
}

impl Default for Args {
    fn default() -> Self {
        Self { timeout_s: 30.0, workers: 4 }
    }
}

struct MathReward {
    timeout: Duration,
    workers: usize,
    pool: OnceLock<Arc<Pool>>,
}

pub(crate) fn build(args: Args) -> Result<Box<dyn RewardFunction>> {
    Ok(Box::new(MathReward {
        timeout: timeout(args.timeout_s)?,
        workers: worker_count(args.workers)?,
        pool: OnceLock::new(),
    }))
}

impl MathReward {
    /// Warns of each of the row's answers that math-verify cannot read.
    fn has_readable_answer(&self, pool: &Arc<Pool>, example: &Example) -> Result<bool, WorkerError> {
        let arguments = json!({"answers": example.answers});
        let unreadable: Vec<String> = pool.lease()?.call("unreadable", &arguments, self.timeout)?;
        let has_readable = unreadable.len() < example.answers.len();
        let consequence = if has_readable { "compares it only as text" } else { "gives this row no score" };
        for answer in &unreadable {
            tracing::warn!(
                "{}: math-verify cannot parse the answer {}, so the `math` reward {consequence}; correct it",
                example.origin,
                quote(answer)
            );
        }
        Ok(has_readable)
    }
}

impl RewardFunction for MathReward {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let pool = self.pool.get().context("it has not been started")?;
        let Some(Attempt { example, .. }) = attempts.first() else { return Ok(Vec::new()) };
        let is_readable = match self.has_readable_answer(pool, example) {
            Ok(is_readable) => is_readable,
            // No completion has been looked at yet, so none is to blame.
            Err(error) => {
                let mark = Mark::outage(format!("the row's answer could not be parsed: {error}"));
                return Ok(vec![mark; attempts.len()]);
            }
        };
        if !is_readable {
            return Ok(vec![Mark::default(); attempts.len()]);
        }
        let verify = |attempt: &Attempt| {
            let arguments = json!({"answers": example.answers, "text": attempt.text});
            pool.lease()?.call::<f64>("score", &arguments, self.timeout).map(Mark::from)
        };
        attempts.iter().map(|attempt| verify(attempt).or_else(mark_of)).collect()
    }

    fn start(&self, _: &Example) -> Result<()> {
        if self.pool.get().is_none() {
            let first = Worker::start(Handler::Math, &json!({}))?;
            self.pool.get_or_init(|| Pool::new(first, self.workers, || Worker::start(Handler::Math, &json!({}))));
        }
        Ok(())
    }

    fn needs_answer(&self) -> bool {
        true
    }

    fn concurrency(&self) -> usize {
        self.workers
    }
}

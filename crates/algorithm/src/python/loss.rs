//! A policy loss in Python.
//!
//! The function gives a loss for each token, sequence or pair, and the run reduces those. That reduction is a weighted
//! sum, so its weights go along with the columns, and one call brings back both the loss and its gradient.
//!
//! Shapes: B sequences, T response positions.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tch::{Kind, Tensor};
use tidepool_config::setting_error;
use tidepool_python::{CodeLocation, Handler};

use super::wire::Numbers;
use super::{PythonFunction, USUAL_TIMEOUT_S};
use crate::loss::leaf;
use crate::{Aggregator, Columns, Need, Needs, PolicyLossFn};

/// A parameter's name, what asking for it means to the run, and its values.
type Column = (&'static str, Option<Need>, fn(&Columns) -> &Tensor);

const COLUMNS: [Column; 9] = [
    ("logprobs", None, |columns| &columns.logprobs),
    ("mask", None, |columns| &columns.mask),
    ("advantages", Some(Need::Advantages), |columns| &columns.advantages),
    ("old_logprobs", Some(Need::OldLogprobs), |columns| &columns.old_logprobs),
    ("sampled_logprobs", Some(Need::SampledLogprobs), |columns| &columns.sampled_logprobs),
    ("reference_logprobs", Some(Need::ReferenceLogprobs), |columns| &columns.reference_logprobs),
    ("teacher_logprobs", Some(Need::TeacherLogprobs), |columns| &columns.teacher_logprobs),
    ("entropies", Some(Need::Entropies), |columns| &columns.entropies),
    ("is_expert", Some(Need::ExpertRows), |columns| &columns.is_expert),
];

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Args {
    file: Option<String>,
    module: Option<String>,
    function: Option<String>,
    kwargs: Map<String, Value>,
    ignores_zero_advantages: bool,
    pairs: bool,
    timeout_s: f64,
}

impl Default for Args {
    fn default() -> Self {
        Self {
            file: None,
            module: None,
            function: None,
            kwargs: Map::new(),
            ignores_zero_advantages: false,
            pairs: false,
            timeout_s: USUAL_TIMEOUT_S,
        }
    }
}

struct PythonLoss {
    function: PythonFunction,
    ignores_zero_advantages: bool,
    takes_pairs: bool,
}

#[derive(Serialize)]
struct Call {
    shape: Vec<i64>,
    columns: BTreeMap<&'static str, Numbers>,
    step: u64,
    pairs: bool,
    /// [B, T] The share of the update's loss that each token's loss has.
    token_weights: Numbers,
    /// [B, 1] The same for each sequence's.
    sequence_weights: Numbers,
}

#[derive(Deserialize)]
struct Answer {
    /// The micro-batch's share of the loss, which need not be finite.
    loss: Numbers,
    /// [B, T] The gradients of `loss`, by the name of the column.
    gradients: BTreeMap<String, Numbers>,
    /// [B, T] What the function has logged for each token, by name.
    token_metrics: BTreeMap<String, Numbers>,
    /// What it has logged in any other shape.
    other_metrics: BTreeMap<String, Sum>,
}

#[derive(Deserialize)]
struct Sum {
    total: Numbers,
    count: i64,
}

pub(crate) fn build(args: Args) -> Result<Box<dyn PolicyLossFn>> {
    let Args { file, module, function, kwargs, ignores_zero_advantages, pairs, timeout_s } = args;
    let location = CodeLocation::new(file, module)?;
    let offered = COLUMNS.map(|(name, ..)| name);
    let function = PythonFunction::start(Handler::Loss, location, function, kwargs, timeout_s, &offered)?;
    if ignores_zero_advantages && !function.takes("advantages") {
        return Err(setting_error!("ignores_zero_advantages", "`{}` takes no `advantages`; remove it", function.name));
    }
    Ok(Box::new(PythonLoss { function, ignores_zero_advantages, takes_pairs: pairs }))
}

impl PythonLoss {
    fn taken_columns(&self) -> impl Iterator<Item = Column> {
        COLUMNS.into_iter().filter(|(name, ..)| self.function.takes(name))
    }

    fn evaluate(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Result<Tensor> {
        // The slope of a weighted sum is its weights.
        let probe = leaf(&columns.logprobs.zeros_like());
        batch.aggregate(&probe).backward();
        let mut call = Call {
            shape: columns.mask.size(),
            columns: BTreeMap::new(),
            step: columns.step,
            pairs: self.takes_pairs,
            token_weights: Numbers::of_tensor(&probe.grad())?,
            sequence_weights: Numbers::of_tensor(&batch.sequence_weights())?,
        };
        for (name, _, column) in self.taken_columns() {
            call.columns.insert(name, Numbers::of_tensor(column(columns))?);
        }
        let answer: Answer = self.function.call(&call)?;

        for (name, values) in &answer.token_metrics {
            batch.log_mean(name, &values.shaped_as(&columns.mask)?);
        }
        for (name, Sum { total, count }) in &answer.other_metrics {
            batch.log_average(name, &Tensor::from(total.read(1)?[0]), &Tensor::from(*count));
        }
        // Each added term is 0, and has the gradient that Python found.
        let mut loss = Tensor::from(answer.loss.read(1)?[0]);
        for (name, _, column) in self.taken_columns() {
            if let Some(gradient) = answer.gradients.get(name) {
                let column = column(columns);
                loss += ((column - column.detach()) * gradient.shaped_as(column)?).sum(Kind::Double);
            }
        }
        Ok(batch.log_share("pg_loss", loss))
    }
}

impl PolicyLossFn for PythonLoss {
    fn needs(&self) -> Needs {
        self.taken_columns().filter_map(|(_, need, _)| need).chain(self.takes_pairs.then_some(Need::Pairs)).collect()
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        self.evaluate(columns, batch).unwrap_or_else(|error| batch.fail(error))
    }

    fn ignores_zero_advantages(&self) -> bool {
        self.ignores_zero_advantages
    }

    fn checksum(&self) -> Option<String> {
        self.function.code.checksum()
    }
}

//! An advantage function in Python. It gets the whole batch, without padding, and pads it there.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tidepool_python::{CodeLocation, Handler};

use super::wire::Numbers;
use super::{PythonFunction, USUAL_TIMEOUT_S};
use crate::{AdvantageContext, AdvantageFn, Need, Needs, Sample};

/// A parameter's name, what asking for it means to the run, and its value for one sample.
type SampleColumn = (&'static str, Option<Need>, fn(&Sample) -> f64);
/// The same for a parameter that has a value for each token.
type TokenColumn = (&'static str, Option<Need>, fn(&Sample) -> Vec<f64>);

const SAMPLE_COLUMNS: [SampleColumn; 7] = [
    ("rewards", Some(Need::Rewards), Sample::total_reward),
    ("groups", Some(Need::Groups), |sample| sample.group as f64),
    ("episodes", None, |sample| sample.run as f64),
    ("turns", Some(Need::Turns), |sample| sample.turn as f64),
    ("step_rewards", Some(Need::Turns), |sample| sample.step_reward.unwrap_or(sample.reward)),
    ("greedy_rewards", Some(Need::GreedyBaselines), |sample| sample.greedy_reward),
    ("is_truncated", None, |sample| sample.is_truncated.into()),
];

const TOKEN_COLUMNS: [TokenColumn; 10] = [
    ("mask", None, |sample| sample.mask.iter().copied().map(f64::from).collect()),
    ("token_rewards", Some(Need::Rewards), |sample| sample.token_rewards.clone()),
    ("sampled_logprobs", Some(Need::SampledLogprobs), |sample| sample.sampled_logprobs.clone()),
    ("old_logprobs", Some(Need::OldLogprobs), |sample| sample.old_logprobs.clone()),
    ("reference_logprobs", Some(Need::ReferenceLogprobs), |sample| sample.reference_logprobs.clone()),
    ("teacher_logprobs", Some(Need::TeacherLogprobs), |sample| sample.teacher_logprobs.clone()),
    ("values", Some(Need::Values), |sample| sample.values.clone()),
    ("entropies", Some(Need::Entropies), |sample| sample.entropies.clone()),
    ("sum_pi_squared", Some(Need::SumPiSquared), |sample| sample.sum_pi_squared.clone()),
    ("necs", Some(Need::Necs), |sample| sample.necs.clone()),
];

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Args {
    file: Option<String>,
    module: Option<String>,
    function: Option<String>,
    kwargs: Map<String, Value>,
    timeout_s: f64,
}

impl Default for Args {
    fn default() -> Self {
        Self { file: None, module: None, function: None, kwargs: Map::new(), timeout_s: USUAL_TIMEOUT_S }
    }
}

struct PythonAdvantage(PythonFunction);

#[derive(Serialize)]
struct Call {
    /// The length of each sample's response.
    lengths: Vec<usize>,
    by_sample: BTreeMap<&'static str, Numbers>,
    by_token: BTreeMap<&'static str, Numbers>,
    seed: usize,
}

#[derive(Deserialize)]
struct Answer {
    advantages: Numbers,
    returns: Option<Numbers>,
    metrics: BTreeMap<String, f64>,
}

/// The name and the need of every column.
fn all_columns() -> impl Iterator<Item = (&'static str, Option<Need>)> {
    let by_sample = SAMPLE_COLUMNS.into_iter().map(|(name, need, _)| (name, need));
    by_sample.chain(TOKEN_COLUMNS.map(|(name, need, _)| (name, need)))
}

pub(crate) fn build(Args { file, module, function, kwargs, timeout_s }: Args) -> Result<Option<Box<dyn AdvantageFn>>> {
    let location = CodeLocation::new(file, module)?;
    let offered = Vec::from_iter(all_columns().map(|(name, _)| name));
    let function = PythonFunction::start(Handler::Advantage, location, function, kwargs, timeout_s, &offered)?;
    Ok(Some(Box::new(PythonAdvantage(function))))
}

impl AdvantageFn for PythonAdvantage {
    fn needs(&self) -> Needs {
        all_columns().filter(|(name, _)| self.0.takes(name)).filter_map(|(_, need)| need).collect()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        let by_sample = SAMPLE_COLUMNS.into_iter().filter(|(name, ..)| self.0.takes(name));
        let by_token = TOKEN_COLUMNS.into_iter().filter(|(name, ..)| self.0.takes(name));
        let call = Call {
            lengths: samples.iter().map(|sample| sample.response.len()).collect(),
            by_sample: by_sample.map(|(name, _, value)| (name, Numbers::of(samples.iter().map(value)))).collect(),
            by_token: by_token.map(|(name, _, values)| (name, Numbers::of(samples.iter().flat_map(values)))).collect(),
            seed: context.key.below(1 << 31),
        };
        let answer: Answer = self.0.call(&call)?;

        let num_tokens = call.lengths.iter().sum();
        let mut advantages = answer.advantages.read(num_tokens)?.into_iter();
        let mut returns = answer.returns.map(|returns| returns.read(num_tokens)).transpose()?.map(Vec::into_iter);
        for (sample, length) in samples.iter_mut().zip(call.lengths) {
            sample.set_advantages(advantages.by_ref().take(length));
            ensure!(
                sample.advantages.iter().all(|advantage| advantage.is_finite()),
                "`{}` gave an advantage that is not finite, in group {}; does it divide by a deviation of 0?",
                self.0.name,
                sample.group
            );
            if let Some(returns) = &mut returns {
                sample.returns = returns.take(length).collect();
            }
        }
        for (name, value) in answer.metrics {
            context.metrics.average(name, value, 1.0);
        }
        Ok(())
    }

    fn checksum(&self) -> Option<String> {
        self.0.code.checksum()
    }
}

//! Counts an episode's calls against its limits, and keeps those that have been answered.

use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use anyhow::Result;
use tidepool_config::{RandomKey, input_error};
use tidepool_rollout::Sampling;

use super::call::Call;

/// Below this temperature or top-p, a group's replies hardly differ.
const NEARLY_GREEDY: f64 = 0.1;

/// What an episode may ask for.
#[derive(Debug, Clone, Copy)]
pub struct EpisodeRules {
    /// The most completions.
    pub max_calls: usize,
    /// No call is taken once this many tokens have been sampled.
    pub max_tokens: Option<usize>,
    /// Whether it is trained on, so that its tokens have to be sampled.
    pub is_trained: bool,
    /// Whether every call is sampled as the run says, whatever it asks for.
    pub has_fixed_sampling: bool,
}

/// The calls of one episode.
pub struct EpisodeCalls {
    /// The number by which whoever plays the episode knows it.
    pub number: usize,
    rules: EpisodeRules,
    /// The root of its draws. A client's own seed would give a whole group the same ones.
    key: RandomKey,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    num_admitted: usize,
    num_tokens: usize,
    answered: Vec<Arc<Call>>,
}

impl EpisodeCalls {
    /// An episode that has made no call. Its draws come from `key`.
    pub fn new(number: usize, rules: EpisodeRules, key: RandomKey) -> Self {
        Self { number, rules, key, state: Mutex::default() }
    }

    /// The calls that have been answered, in that order.
    pub fn answered(&self) -> Vec<Arc<Call>> {
        self.state().answered.clone()
    }

    /// Counts `count` more calls, and gives the key of each. It is an error if the episode has reached a limit.
    pub(crate) fn admit(&self, count: usize) -> Result<Vec<RandomKey>> {
        let EpisodeRules { max_calls, max_tokens, .. } = self.rules;
        let mut state = self.state();
        if state.num_admitted + count > max_calls {
            return Err(input_error!("an episode may make {max_calls} calls (`agent.max_calls`)"));
        }
        if let Some(max_tokens) = max_tokens.filter(|&most| state.num_tokens >= most) {
            return Err(input_error!("an episode may sample {max_tokens} tokens (`agent.max_tokens`)"));
        }
        let numbers = state.num_admitted..state.num_admitted + count;
        state.num_admitted = numbers.end;
        Ok(numbers.map(|number| self.key.with(number as u64)).collect())
    }

    /// Fits the `sampling` of a call to the tokens that are left, and to being trained on. `usual` is the run's.
    pub(crate) fn adjust(&self, sampling: &mut Sampling, usual: &Sampling) {
        if let Some(max_tokens) = self.rules.max_tokens {
            let tokens_left = max_tokens.saturating_sub(self.state().num_tokens).max(1);
            sampling.max_new_tokens = sampling.max_new_tokens.min(tokens_left);
        }
        let distribution = |sampling: &Sampling| (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p);
        let is_nearly_greedy =
            sampling.temperature < NEARLY_GREEDY || sampling.top_p < NEARLY_GREEDY || sampling.top_k == Some(1);
        let reason = if distribution(sampling) == distribution(usual) {
            return;
        } else if self.rules.has_fixed_sampling {
            "the generation engine's log-probabilities have been checked only for the run's sampling"
        } else if self.rules.is_trained && is_nearly_greedy {
            "replies that are nearly greedy teach nothing"
        } else {
            return;
        };
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!("the run's temperature and filters replace those that the agent asks for, since {reason}");
        });
        sampling.temperature = usual.temperature;
        sampling.top_k = usual.top_k;
        sampling.top_p = usual.top_p;
        sampling.min_p = usual.min_p;
    }

    pub(crate) fn record(&self, call: Call) {
        let mut state = self.state();
        state.num_tokens += call.completion.ids.len();
        state.answered.push(Arc::new(call));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! Makes sequences of an episode's calls. A call that goes on from another joins its sequence, and any other starts one.

use std::sync::Arc;

use anyhow::Result;
use tidepool_api::data::{AgentOutcome, Example, Prompt};
use tidepool_api::endpoint::Call;
use tidepool_api::generation::Completion;
use tidepool_api::user_code::WorkerError;

use super::AgentRunner;
use crate::pipeline::episode::{Episode, Sequence, Turn, empty_completion, state_hash};

/// The calls of one sequence, by their numbers. Each one's prompt starts with all the ids of the one before.
type Chain = Vec<usize>;

impl AgentRunner {
    /// The episode of `calls`, with the completion that stands for it: its sequence that has the last of them.
    pub(super) fn episode_of(
        &self,
        example: &Example,
        calls: &[Arc<Call>],
        outcome: Result<AgentOutcome>,
    ) -> Result<(Completion, Episode)> {
        let mut episode = Episode::default();
        for chain in chains(calls) {
            episode.sequences.push(self.sequence_of(example, calls, &chain)?);
        }
        for call in calls {
            episode.tool_calls += call.reply(&self.tokenizer)?["tool_calls"].as_array().map_or(0, Vec::len);
        }
        match outcome {
            Ok(AgentOutcome { reward: Some(reward), .. }) if !reward.is_finite() => {
                episode.failure = Some(format!("its reward is {reward}, which is not a finite number"));
            }
            Ok(AgentOutcome { reward, attributes }) => {
                episode.agent_reward = reward;
                episode.record.attributes = attributes;
            }
            Err(error) => {
                let is_beyond_policy =
                    matches!(error.downcast_ref(), Some(WorkerError::Outage(_) | WorkerError::Mistake(_)));
                episode.is_outage = calls.is_empty() || is_beyond_policy;
                episode.failure = Some(format!("{error:#}"));
            }
        }
        let Some(last) = episode.sequences.last() else { return Ok((empty_completion(), episode)) };
        episode.prompt = last.prompt.clone();
        episode.images = last.images.clone();
        episode.turns = last.turns.clone();
        episode.record.messages = last.messages.clone();
        episode.record.text = self.tokenizer.decode(&last.completion.ids)?;
        Ok((last.completion.clone(), episode))
    }

    fn sequence_of(&self, example: &Example, calls: &[Arc<Call>], chain: &Chain) -> Result<Sequence> {
        let first = &calls[chain[0]];
        let last = &calls[chain[chain.len() - 1]];
        let prompt = first.prompt.ids().to_vec();
        let mut whole = empty_completion();
        let mut turns = Vec::new();
        for &number in chain {
            let call = &calls[number];
            whole.ids.extend(&call.prompt.ids()[prompt.len() + whole.ids.len()..]);
            // A helper may get the same prompt in every task.
            let state = state_hash(call.prompt.ids(), call.prompt.images(), example.columns().get());
            turns.push(Turn::append(&mut whole, &call.completion, number, state));
        }

        let opening = first.messages(&self.tokenizer)?;
        let question = opening.last().filter(|message| !message["content"].is_null());
        let mut messages = Vec::from_iter(last.messages(&self.tokenizer)?.into_iter().skip(opening.len()));
        messages.push(last.reply(&self.tokenizer)?);
        // A greedy completion has the log-probabilities of temperature 1.
        let temperature = if first.temperature == 0.0 { 1.0 } else { first.temperature };
        Ok(Sequence {
            prompt,
            completion: whole,
            images: last.prompt.images().clone(),
            turns,
            temperature: (temperature != self.training_temperature).then_some(temperature),
            question: question.map(|message| Prompt::Messages(vec![message.clone()]).text()),
            text: Some(last.text(&self.tokenizer)?),
            messages,
        })
    }
}

/// Sorts `calls` into chains, in the order in which those ended. Each call is in one, so no token is trained on twice.
fn chains(calls: &[Arc<Call>]) -> Vec<Chain> {
    let mut chains = Vec::<Chain>::new();
    for (number, call) in calls.iter().enumerate() {
        let end_of = |chain: &Chain| &calls[chain[chain.len() - 1]];
        let continued = (0..chains.len()).filter(|&index| continues(call, end_of(&chains[index])));
        let longest = continued.max_by_key(|&index| end_of(&chains[index]).prompt.ids().len());
        let mut chain = longest.map(|index| chains.remove(index)).unwrap_or_default();
        chain.push(number);
        chains.push(chain);
    }
    chains
}

/// A sequence has one temperature, since the trainer takes all its log-probabilities at once.
fn continues(call: &Call, earlier: &Call) -> bool {
    let after_prompt = call.prompt.ids().strip_prefix(earlier.prompt.ids());
    let num_earlier = earlier.prompt.ids().len() + earlier.completion.ids.len();
    let has_same_images = call.prompt.images().common_prefix(earlier.prompt.images(), num_earlier) == num_earlier;
    call.temperature == earlier.temperature
        && has_same_images
        && after_prompt.is_some_and(|ids| ids.starts_with(&earlier.completion.ids))
}

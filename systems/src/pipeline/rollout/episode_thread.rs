//! One episode, as one sequence that only ever grows: sampled ids stay as they are, and answers are appended.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam_channel::{Receiver, Sender};
use tidepool_api::config;
use tidepool_api::data::{EncodedPrompt, Environment, Session, Tokenizer};
use tidepool_api::generation::{Completion, FinishReason};
use tidepool_api::user_code::WorkerError;
use tidepool_api::user_code::quietly;

use crate::pipeline::episode::{Episode, Turn, empty_completion, state_hash};
use crate::pipeline::experience::Prompts;

/// An environment, with the rules of its episodes.
#[derive(Clone)]
pub struct EpisodeRunner {
    /// What answers the policy.
    pub environment: Arc<dyn Environment>,
    /// The limits on turns and their tokens.
    pub settings: config::Environment,
    /// The policy's tokenizer.
    pub tokenizer: Arc<Tokenizer>,
}

/// What an episode asks of the engine's thread.
pub(super) enum EpisodeMessage {
    Turn { index: usize, prompt: Vec<u32>, max_new_tokens: usize },
    End(Box<(Completion, Episode)>),
}

pub(super) struct EpisodeThread {
    pub episode_runner: EpisodeRunner,
    pub prompts: Prompts,
    pub group: usize,
    pub seed: u64,
    /// The room for all that is added to the prompt.
    pub max_new_tokens: usize,
    pub number: usize,
    pub to_engine: Sender<(usize, EpisodeMessage)>,
    pub turns: Receiver<Completion>,
}

impl EpisodeThread {
    pub fn run(self) {
        let mut whole = empty_completion();
        let mut episode = Episode { prompt: self.prompt().ids.clone(), ..Episode::default() };
        let outcome = quietly(|| self.play(&mut whole, &mut episode))
            .unwrap_or_else(|panic| Err(anyhow!("it panicked at {}: {}", panic.location, panic.message)));
        if let Err(error) = outcome {
            episode.failure = Some(format!("{error:#}"));
            episode.is_outage =
                episode.turns.is_empty() || matches!(error.downcast_ref(), Some(WorkerError::Outage(_)));
            // The episode is still trained on, and a reward that is not finite would spoil its whole round.
            if episode.reward().is_some_and(|reward| !reward.is_finite()) {
                episode.turns.iter_mut().for_each(|turn| turn.reward = None);
            }
        }
        // The job may have been abandoned.
        let _ = self.to_engine.send((self.number, EpisodeMessage::End(Box::new((whole, episode)))));
    }

    fn prompt(&self) -> &EncodedPrompt {
        &self.prompts.0[self.group]
    }

    fn play(&self, whole: &mut Completion, episode: &mut Episode) -> Result<()> {
        let mut session = self.episode_runner.environment.reset(&self.prompt().example, self.seed)?;
        let played = self.take_turns(&mut *session, whole, episode);
        let closing = played.and(session.close())?;
        let last = episode.turns.last_mut().context("it had no turn")?;
        last.reward = last.reward.into_iter().chain(closing.reward).reduce(|a, b| a + b);
        ensure!(episode.reward().is_none_or(f64::is_finite), "it gave a reward that is not finite");
        episode.record.text = self.episode_runner.tokenizer.decode(&whole.ids)?;
        episode.record.attributes = closing.attributes;
        Ok(())
    }

    fn take_turns(&self, session: &mut dyn Session, whole: &mut Completion, episode: &mut Episode) -> Result<()> {
        let EpisodeRunner { settings, tokenizer, .. } = &self.episode_runner;
        let EncodedPrompt { example, ids, .. } = self.prompt();
        let tokenizer = example.tokenizer(tokenizer);
        let replacement = session.prompt().map(|messages| example.prompt_from(messages)).transpose();
        let replacement = replacement.map_err(|problem| anyhow!("what `reset` returned is no prompt: {problem}"))?;
        let prompt = replacement.as_ref().unwrap_or(example.prompt_for(&tokenizer));
        if let Some(opening) = session.opening() {
            episode.prompt = tokenizer.encode_opened(prompt, opening)?;
        } else if replacement.is_some() {
            episode.prompt = tokenizer.encode_prompt(prompt)?;
        }
        if session.opening().is_some() && replacement.is_none() {
            let truncated = tokenizer.encode_prompt(prompt)?.len().saturating_sub(ids.len());
            episode.prompt.drain(..truncated.min(episode.prompt.len()));
        }
        let room = (ids.len() + self.max_new_tokens).saturating_sub(episode.prompt.len()).min(self.max_new_tokens);
        ensure!(
            room > 0 && !episode.prompt.is_empty(),
            "what `reset` returned leaves no room for a turn; raise `max_new_tokens`"
        );
        let mut state = String::new();
        for index in 0..settings.max_turns {
            let max_new_tokens = (room - whole.ids.len()).min(settings.max_turn_tokens.unwrap_or(usize::MAX));
            let request =
                EpisodeMessage::Turn { index, prompt: [&episode.prompt[..], &whole.ids].concat(), max_new_tokens };
            let turn = self
                .to_engine
                .send((self.number, request))
                .ok()
                .and_then(|()| self.turns.recv().ok())
                .context("it was abandoned")?;
            let action = tokenizer.read_action(tokenizer.decode(&turn.ids)?);
            episode.turns.push(Turn::append(whole, &turn, index, state_hash(&episode.prompt, &state)));
            episode.record.messages.push(action.to_message());

            let observation = session.step(&action)?;
            episode.turns[index].reward = observation.reward;
            episode.tool_calls += action.calls.len();
            episode.failed_calls += observation.failed_calls;
            if observation.is_done || index + 1 == settings.max_turns {
                break;
            }
            let stopped_at = turn.ids.last().copied().filter(|_| turn.finish_reason == FinishReason::Stop);
            let between = tokenizer.encode_between_turns(prompt, stopped_at, &observation.messages)?;
            if whole.ids.len() + between.len() >= room {
                whole.finish_reason = FinishReason::Length;
                break;
            }
            whole.ids.extend(between);
            whole.logprobs.resize(whole.ids.len(), 0.0);
            state = observation.state.map_or_else(|| serde_json::to_string(&observation.messages), Ok)?;
            episode.record.messages.extend(observation.messages);
        }
        Ok(())
    }
}

//! One episode, as one sequence that only ever grows: sampled ids stay as they are, and answers are appended.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam_channel::{Receiver, Sender};
use tidepool_api::config;
use tidepool_api::data::{EncodedPrompt, Environment, Prompt, Session, Tokenizer};
use tidepool_api::generation::{Completion, FinishReason};
use tidepool_api::images::{PlacedImages, take_images};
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
    Turn { index: usize, prompt: Vec<u32>, images: PlacedImages, max_new_tokens: usize },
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
        let mut episode =
            Episode { prompt: self.prompt().ids.clone(), images: self.prompt().images.clone(), ..Episode::default() };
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

    /// The prompt that the episode starts from. Where `reset` has changed the row's, `episode` gets its ids and images.
    fn open(&self, session: &dyn Session, tokenizer: &Tokenizer, episode: &mut Episode) -> Result<Prompt> {
        let EncodedPrompt { example, ids, .. } = self.prompt();
        let mut prompt = example.prompt_for(tokenizer).clone();
        if session.prompt().is_none() && session.opening().is_none() {
            return Ok(prompt);
        }
        let mut images = example.images()?;
        let mut num_truncated = 0;
        if let Some(messages) = session.prompt() {
            let mut messages = messages.to_vec();
            images = take_images(&mut messages, &images).context("what `reset` returned")?;
            tokenizer.require_vision_for(&images)?;
            prompt = example
                .prompt_from(&messages)
                .map_err(|problem| anyhow!("what `reset` returned is no prompt: {problem}"))?;
        } else {
            let (whole, _) = tokenizer.place_images(tokenizer.encode_prompt(&prompt)?, &images)?;
            num_truncated = whole.len().saturating_sub(ids.len());
        }
        let opened = match session.opening() {
            Some(opening) => tokenizer.encode_opened(&prompt, opening)?,
            None => tokenizer.encode_prompt(&prompt)?,
        };
        let (opened, images) = tokenizer.place_images(opened, &images)?;
        images.check()?;
        episode.images = images.without_first(num_truncated).context("truncating the prompt would cut an image")?;
        episode.prompt = opened[num_truncated.min(opened.len())..].into();
        let said = [prompt.text(), session.opening().unwrap_or_default().into()];
        episode.question = Some(Vec::from_iter(said.into_iter().filter(|text| !text.is_empty())).join("\n\n"));
        Ok(prompt)
    }

    fn take_turns(&self, session: &mut dyn Session, whole: &mut Completion, episode: &mut Episode) -> Result<()> {
        let EpisodeRunner { settings, tokenizer, .. } = &self.episode_runner;
        let EncodedPrompt { example, ids, .. } = self.prompt();
        let tokenizer = example.tokenizer(tokenizer);
        let prompt = &self.open(session, &tokenizer, episode)?;
        let room = (ids.len() + self.max_new_tokens).saturating_sub(episode.prompt.len()).min(self.max_new_tokens);
        ensure!(
            room > 0 && !episode.prompt.is_empty(),
            "what `reset` returned leaves no room for a turn; raise `max_new_tokens`"
        );
        let opening_images = episode.images.clone();
        let mut state = String::new();
        for index in 0..settings.max_turns {
            let max_new_tokens = (room - whole.ids.len()).min(settings.max_turn_tokens.unwrap_or(usize::MAX));
            let so_far = [&episode.prompt[..], &whole.ids].concat();
            let request =
                EpisodeMessage::Turn { index, prompt: so_far, images: episode.images.clone(), max_new_tokens };
            let turn = self
                .to_engine
                .send((self.number, request))
                .ok()
                .and_then(|()| self.turns.recv().ok())
                .context("it was abandoned")?;
            let action = tokenizer.read_action(tokenizer.decode(&turn.ids)?);
            episode.turns.push(Turn::append(whole, &turn, index, state_hash(&episode.prompt, &opening_images, &state)));
            episode.record.messages.push(action.to_message());

            let mut observation = session.step(&action)?;
            episode.turns[index].reward = observation.reward;
            episode.tool_calls += action.calls.len();
            episode.failed_calls += observation.failed_calls;
            if observation.is_done || index + 1 == settings.max_turns {
                break;
            }
            let stopped_at = turn.ids.last().copied().filter(|_| turn.finish_reason == FinishReason::Stop);
            let images = take_images(&mut observation.messages, &[])?;
            tokenizer.require_vision_for(&images)?;
            let between = tokenizer.encode_between_turns(prompt, stopped_at, &observation.messages)?;
            let (between, images) = tokenizer.place_images(between, &images)?;
            if whole.ids.len() + between.len() >= room {
                whole.finish_reason = FinishReason::Length;
                break;
            }
            images.check()?;
            episode.images.append(episode.prompt.len() + whole.ids.len(), images);
            whole.ids.extend(between);
            whole.logprobs.resize(whole.ids.len(), 0.0);
            state = observation.state.map_or_else(|| serde_json::to_string(&observation.messages), Ok)?;
            episode.record.messages.extend(observation.messages);
        }
        Ok(())
    }
}

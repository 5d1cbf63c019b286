//! The completions of one request, as text that arrives piece by piece.

use std::sync::{Arc, Weak};

use anyhow::{Result, anyhow};
use tidepool_config::input_error;
use tidepool_rollout::{Draw, FinishReason, TokenOutput};
use tidepool_tokenizer::Tokenizer;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::episode::EPISODE_HAS_ENDED;

/// Completions in progress. Dropping this cancels them.
pub struct Choices {
    tokenizer: Arc<Tokenizer>,
    stop: Vec<String>,
    /// Each completion, or `None` once it has ended.
    open: Vec<Option<Choice>>,
    replies: UnboundedReceiver<(usize, TokenOutput)>,
    /// Whether they are the calls of an episode.
    is_of_episode: bool,
}

#[derive(Default)]
struct Choice {
    /// The engine cancels the completion once this is dropped.
    wanted: Arc<()>,
    /// The last ids that gave text, since how a token is spelt can depend on what precedes it, and those after them.
    window: Vec<u32>,
    /// How many ids of `window` have given their text.
    decoded: usize,
    /// Text that may be the start of a stop string.
    held: String,
}

/// One more token of a completion.
pub struct Delta {
    /// The number of its completion. Numbers count through the completions of each prompt in turn.
    pub choice: usize,
    /// The token, with its log-probability.
    pub draw: Draw,
    /// The text that has become certain with this token.
    pub text: String,
    /// Why the completion has ended, if this is its last token.
    pub finish_reason: Option<FinishReason>,
}

impl Choices {
    /// No completions yet. Their tokens will come through `replies`, and their text ends before any of `stop`.
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        stop: Vec<String>,
        replies: UnboundedReceiver<(usize, TokenOutput)>,
        is_of_episode: bool,
    ) -> Self {
        Self { tokenizer, stop, open: Vec::new(), replies, is_of_episode }
    }

    /// Expects one more completion, whose text follows that of `lead_in`.
    ///
    /// Returns its number, and what lasts for as long as it is wanted.
    pub(crate) fn add(&mut self, lead_in: &[u32]) -> (usize, Weak<()>) {
        let choice = Choice { window: lead_in.into(), decoded: lead_in.len(), ..Choice::default() };
        let wanted = Arc::downgrade(&choice.wanted);
        self.open.push(Some(choice));
        (self.open.len() - 1, wanted)
    }

    /// The next token of any completion, or None once all have ended.
    pub async fn next(&mut self) -> Result<Option<Delta>> {
        while self.open.iter().any(Option::is_some) {
            let Some((index, TokenOutput { draw, ended, .. })) = self.replies.recv().await else {
                return Err(match self.is_of_episode {
                    true => input_error!("{EPISODE_HAS_ENDED}"),
                    false => anyhow!("the engine has stopped"),
                });
            };
            let Some(choice) = &mut self.open[index] else { continue };
            let mut finish_reason = ended.map(|completion| completion.finish_reason);
            choice.decode(&self.tokenizer, draw.token, finish_reason.is_some())?;
            let held = &mut choice.held;
            let stops_at = self.stop.iter().filter_map(|stop| held.find(stop)).min();
            finish_reason = stops_at.map(|_| FinishReason::Stop).or(finish_reason);
            let may_stop =
                |&at: &usize| finish_reason.is_none() && self.stop.iter().any(|stop| stop.starts_with(&held[at..]));
            let certain = stops_at.or(held.char_indices().map(|(at, _)| at).find(may_stop)).unwrap_or(held.len());
            let text = held.drain(..certain).collect();
            self.open[index].take_if(|_| finish_reason.is_some());
            return Ok(Some(Delta { choice: index, draw, text, finish_reason }));
        }
        Ok(None)
    }
}

impl Choice {
    fn decode(&mut self, tokenizer: &Tokenizer, token: u32, is_last: bool) -> Result<()> {
        self.window.push(token);
        let before = tokenizer.decode(&self.window[..self.decoded])?;
        let after = tokenizer.decode(&self.window)?;
        // A character may take several tokens.
        if after.len() > before.len() && (is_last || !after.ends_with(char::REPLACEMENT_CHARACTER)) {
            self.held += after.get(before.len()..).unwrap_or_default();
            self.window.drain(..self.decoded);
            self.decoded = self.window.len();
        }
        Ok(())
    }
}

//! The completions of one request, as text that arrives piece by piece.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyhow::{Context, Result};
use tidepool_config::{Purpose, RandomKey, input_error};
use tidepool_rollout::{Draw, FinishReason, Request, Sampling, TokenOutput};
use tidepool_tokenizer::Tokenizer;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::driver::QueuedCompletion;
use super::handle::Service;

/// How much of a long text is tokenised at once, to count its tokens.
const PIECE_BYTES: usize = 32 << 10;
/// Cutting a text splits a word or a special token, which adds fewer tokens than this.
const MOST_TOKENS_PER_CUT: usize = 64;

/// What is asked of a [`Service`].
pub struct CompletionRequest {
    /// The token ids of each prompt.
    pub prompts: Vec<Vec<u32>>,
    /// How many completions each prompt gets.
    pub count: usize,
    /// The longest completion. With `None`, it is what the context leaves.
    pub max_tokens: Option<usize>,
    /// The temperature of sampling. 0 is greedy.
    pub temperature: f64,
    /// Samples among the likeliest tokens that have this probability together.
    pub top_p: f64,
    /// Samples among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples among the tokens that are at least this share as likely as the likeliest.
    pub min_p: f64,
    /// How many of the likeliest tokens are reported beside each sampled one.
    pub alternatives: usize,
    /// Makes sampling repeat. With `None`, a new seed is drawn.
    pub seed: Option<u64>,
    /// Text that ends a completion, and is not part of it.
    pub stop: Vec<String>,
    /// Whether a completion continues the prompt's text, and so keeps its first space, rather than begins a message.
    pub continues_text: bool,
}

/// Completions in progress. Dropping this cancels them.
pub struct Choices {
    tokenizer: Arc<Tokenizer>,
    stop: Vec<String>,
    /// Each completion, or `None` once it has ended.
    open: Vec<Option<Choice>>,
    replies: UnboundedReceiver<(usize, TokenOutput)>,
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

impl Service {
    /// Fails if `text` is sure not to fit the context, at a cost that follows the context and not the text.
    ///
    /// Tokenising a text whole takes over a hundred times its size in memory.
    pub fn refuse_far_too_long(&self, text: &str) -> Result<()> {
        let mut rest = text;
        let mut least_tokens = 0;
        while rest.len() > PIECE_BYTES {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            least_tokens += self.tokenizer.encode_rendered(piece)?.len().saturating_sub(MOST_TOKENS_PER_CUT);
            if least_tokens > self.context {
                return Err(input_error!(
                    "the context is {} tokens, and the prompt has more; shorten it",
                    self.context
                ));
            }
            rest = after;
        }
        Ok(())
    }

    /// Fails if a setting of `request` is out of range, or if its prompts do not suit the model.
    fn check(&self, request: &CompletionRequest) -> Result<()> {
        let CompletionRequest { temperature, top_p, top_k, min_p, .. } = *request;
        let longest = request.prompts.iter().map(Vec::len).max().unwrap_or(0);
        let faults = [
            (
                !(temperature == 0.0 || (1e-6..=1e6).contains(&temperature)),
                "`temperature` must be 0, or from 1e-6 to 1e6".into(),
            ),
            (!(top_p > 0.0 && top_p <= 1.0), "`top_p` must be above 0 and at most 1".into()),
            (top_k == Some(0), "`top_k` must be at least 1".into()),
            (!(0.0..=1.0).contains(&min_p), "`min_p` must be from 0 to 1".into()),
            (request.max_tokens == Some(0), "`max_tokens` must be at least 1".into()),
            (request.count == 0, "`n` must be at least 1".into()),
            (longest == 0 || request.prompts.iter().any(Vec::is_empty), "the prompt has no tokens".into()),
            (
                request.prompts.iter().flatten().any(|&id| id as usize >= self.vocabulary),
                format!("a prompt's token ids must be below {}", self.vocabulary),
            ),
            (
                longest.saturating_add(request.max_tokens.unwrap_or(1)) > self.context,
                format!(
                    "the context is {} tokens, and the prompt has {longest}; shorten it, or lower `max_tokens`",
                    self.context
                ),
            ),
        ];
        if let Some((_, message)) = faults.into_iter().find(|(applies, _)| *applies) {
            return Err(input_error!("{message}"));
        }
        Ok(())
    }

    /// Checks `request`, and starts on it.
    pub fn submit(&self, request: CompletionRequest) -> Result<Choices> {
        self.check(&request)?;
        let CompletionRequest { temperature, top_p, top_k, min_p, alternatives, .. } = request;
        let key = RandomKey::new(request.seed.unwrap_or_else(|| RandomState::new().hash_one(())), Purpose::Rollout);
        let (sender, replies) = unbounded_channel();
        let mut open = Vec::new();
        for prompt in request.prompts {
            let max_new_tokens = request.max_tokens.unwrap_or(self.context - prompt.len());
            let sampling = Arc::new(Sampling {
                temperature,
                top_k,
                top_p,
                min_p,
                max_new_tokens,
                stop_ids: self.stop_ids.clone(),
                // A reply leaves out the request's own stop strings, so `Choices` looks for those in the text.
                stop_strings: self.stop_strings.clone(),
                alternatives,
            });
            let follows_text = request.continues_text && !self.tokenizer.decode(&prompt)?.is_empty();
            let lead_in = if follows_text { self.tokenizer.lead_in() } else { &[] };
            for member in 0..request.count as u64 {
                let choice = Choice { window: lead_in.into(), decoded: lead_in.len(), ..Choice::default() };

                let queued = QueuedCompletion {
                    request: Request { prompt: prompt.clone(), keys: vec![key.with(member)] },
                    sampling: sampling.clone(),
                    choice: open.len(),
                    replies: sender.clone(),
                    wanted: Arc::downgrade(&choice.wanted),
                    drawn: Vec::new(),
                };
                self.completions.send(queued).ok().context("the engine has stopped")?;
                open.push(Some(choice));
            }
        }
        Ok(Choices {
            tokenizer: self.tokenizer.clone(),
            stop: request.stop.into_iter().filter(|stop| !stop.is_empty()).collect(),
            open,
            replies,
        })
    }
}

impl Choices {
    /// The next token of any completion, or None once all have ended.
    pub async fn next(&mut self) -> Result<Option<Delta>> {
        while self.open.iter().any(Option::is_some) {
            let (index, TokenOutput { draw, ended, .. }) =
                self.replies.recv().await.context("the engine has stopped")?;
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

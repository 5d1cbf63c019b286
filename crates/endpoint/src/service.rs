//! Checks what is asked of a model, and queues it for the engine.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use serde_json::{Map, Value, json};
use tidepool_config::{Purpose, RandomKey, input_error};
use tidepool_image::{Image, PlacedImages};
use tidepool_rollout::{Completion, Draw, Request, Sampling, StopStrings, TokenOutput};
use tidepool_tokenizer::Tokenizer;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::choices::Choices;
use crate::episode::{Call, EpisodeCalls};

/// How much of a long text is tokenised at once, to count its tokens.
const PIECE_BYTES: usize = 32 << 10;
/// Cutting a text splits a word or a special token, which adds fewer tokens than this.
const MOST_TOKENS_PER_CUT: usize = 64;

/// The way to ask for completions.
#[derive(Clone)]
pub struct Service {
    /// The model's tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// The longest sequence.
    pub context: usize,
    /// The ids that the model embeds are below this.
    pub vocabulary: usize,
    /// The system message for a conversation that has none.
    pub system_prompt: Option<String>,
    /// How a request is sampled unless it says otherwise. Its stop ids, its stop strings and its limit on length always
    /// hold, and as in training a stop string is part of the completion.
    pub sampling: Sampling,
    /// The engine's queue.
    pub completions: Sender<QueuedCompletion>,
    /// In training, the episode whose calls these are.
    pub episode: Option<Arc<EpisodeCalls>>,
}

/// A prompt, with what it was made from.
pub struct Prompt {
    pub(crate) ids: Vec<u32>,
    pub(crate) images: PlacedImages,
    /// How many of the last ids are the start of the reply, which the request has demanded.
    pub(crate) num_prefilled: usize,
    pub(crate) source: PromptSource,
}

/// A prompt as the client has sent it.
pub(crate) enum PromptSource {
    Ids,
    Text(String),
    Chat { messages: Vec<Value>, variables: Map<String, Value> },
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, images: PlacedImages::default(), num_prefilled: 0, source: PromptSource::Ids }
    }
}

impl Prompt {
    /// Its token ids.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The images among the prompt's ids.
    pub fn images(&self) -> &PlacedImages {
        &self.images
    }

    /// The start of the reply, which the model did not choose.
    pub(crate) fn prefill(&self) -> &[u32] {
        &self.ids[self.ids.len() - self.num_prefilled..]
    }
}

/// What is asked of a [`Service`].
pub struct CompletionRequest {
    /// The prompts to complete.
    pub prompts: Vec<Prompt>,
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
    /// Ids that end a completion, beside the model's own.
    pub stop_ids: Vec<u32>,
    /// Text that ends a completion, and is not part of it.
    pub stop: Vec<String>,
    /// Whether a completion continues the prompt's text, and so keeps its first space, rather than begins a message.
    pub continues_text: bool,
}

/// One completion to generate.
pub struct QueuedCompletion {
    /// What to give the engine.
    pub request: Request,
    /// How it is sampled.
    pub sampling: Arc<Sampling>,
    /// The episode that has asked for it, if one has.
    pub episode: Option<Arc<EpisodeCalls>>,
    prompt: Arc<Prompt>,
    /// Its number among the completions of its request.
    choice: usize,
    replies: UnboundedSender<(usize, TokenOutput)>,
    wanted: Weak<()>,
}

impl QueuedCompletion {
    /// Whether its client is still waiting for it.
    pub fn is_wanted(&self) -> bool {
        self.wanted.strong_count() > 0
    }

    /// Gives the client one more token.
    pub fn send(&self, output: TokenOutput) {
        let _ = self.replies.send((self.choice, output));
    }

    /// Records the whole `completion` as a call of its episode, and only then gives it to the client.
    pub fn finish(self, completion: Completion) {
        if let Some(episode) = &self.episode {
            let temperature = self.sampling.temperature;
            episode.record(Call { prompt: self.prompt.clone(), completion: completion.clone(), temperature });
        }
        for (position, (&token, &logprob)) in completion.ids.iter().zip(&completion.logprobs).enumerate() {
            let draw = Draw { token, logprob, entropy: 0.0, alternatives: Vec::new() };
            let ended = (position + 1 == completion.ids.len()).then(|| completion.clone());
            self.send(TokenOutput { request: 0, member: 0, draw, ended });
        }
    }
}

impl Service {
    /// The system prompt that the model was trained with, as a message.
    pub fn system_message(&self) -> Option<Value> {
        self.system_prompt.as_ref().map(|text| json!({"role": "system", "content": text}))
    }

    /// Fails if `text` is sure not to fit the context, at a cost that follows the context and not the text.
    ///
    /// Tokenising a text whole takes over a hundred times its size in memory.
    pub(crate) fn refuse_far_too_long(&self, text: &str) -> Result<()> {
        let mut rest = text;
        let mut least_tokens = 0;
        while rest.len() > PIECE_BYTES {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            least_tokens += self.tokenizer.encode_rendered(piece)?.len().saturating_sub(MOST_TOKENS_PER_CUT);
            if least_tokens > self.context {
                return Err(input_error!("{}, and the prompt has more; shorten it", self.describe_context()));
            }
            rest = after;
        }
        Ok(())
    }

    /// Fails if the tokens of `images` alone would not fit the context. None of them is decoded.
    pub(crate) fn refuse_too_many_image_tokens(&self, images: &[Image]) -> Result<()> {
        self.tokenizer.require_vision_for(images)?;
        let num_tokens: usize = images.iter().map(|image| self.tokenizer.num_image_tokens(image.size())).sum();
        if num_tokens > self.context {
            let context = self.describe_context();
            return Err(input_error!("{context}, and the images take {num_tokens}; send fewer or smaller ones"));
        }
        Ok(())
    }

    /// Checks `request`, and starts on it.
    pub fn submit(&self, mut request: CompletionRequest) -> Result<Choices> {
        request.stop.retain(|stop| !stop.is_empty());
        request.stop_ids.retain(|&id| (id as usize) < self.vocabulary);
        self.check(&request)?;
        let mut keys = self.keys(&request)?.into_iter();
        let (sender, replies) = unbounded_channel();
        let mut choices = Choices::new(self.tokenizer.clone(), request.stop.clone(), replies, self.episode.is_some());
        for prompt in std::mem::take(&mut request.prompts).into_iter().map(Arc::new) {
            let sampling = Arc::new(self.sampling_of(&request, prompt.ids.len()));
            let follows_text = request.continues_text && !self.tokenizer.decode(&prompt.ids)?.is_empty();
            let lead_in = if follows_text { self.tokenizer.lead_in() } else { &[] };
            for key in keys.by_ref().take(request.count) {
                let (choice, wanted) = choices.add(lead_in);
                let queued = QueuedCompletion {
                    request: Request { prompt: prompt.ids.clone(), images: prompt.images.clone(), keys: vec![key] },
                    sampling: sampling.clone(),
                    episode: self.episode.clone(),
                    prompt: prompt.clone(),
                    choice,
                    replies: sender.clone(),
                    wanted,
                };
                self.completions.send(queued).ok().context("the engine has stopped")?;
            }
        }
        Ok(choices)
    }

    /// The key of each completion's draws, prompt by prompt.
    fn keys(&self, request: &CompletionRequest) -> Result<Vec<RandomKey>> {
        if let Some(episode) = &self.episode {
            return episode.admit(request.prompts.len() * request.count);
        }
        let key = RandomKey::new(request.seed.unwrap_or_else(|| RandomState::new().hash_one(())), Purpose::Rollout);
        Ok(request.prompts.iter().flat_map(|_| 0..request.count as u64).map(|member| key.with(member)).collect())
    }

    fn sampling_of(&self, request: &CompletionRequest, prompt_tokens: usize) -> Sampling {
        let CompletionRequest { temperature, top_p, top_k, min_p, alternatives, .. } = *request;
        let room = (self.context - prompt_tokens).min(self.sampling.max_new_tokens);
        let mut sampling = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            max_new_tokens: request.max_tokens.unwrap_or(room).min(room),
            stop_ids: [&self.sampling.stop_ids[..], &request.stop_ids].concat(),
            stop_strings: self.sampling.stop_strings.clone(),
            alternatives,
        };
        if let Some(episode) = &self.episode {
            episode.adjust(&mut sampling, &self.sampling);
            // A reply that streams is dropped at its own stop string. An episode's comes whole, so the engine must know.
            sampling.stop_strings = self.with_stop_strings(&request.stop);
        }
        sampling
    }

    /// The service's own stop strings, and `added`.
    fn with_stop_strings(&self, added: &[String]) -> Option<StopStrings> {
        let own = self.sampling.stop_strings.iter().flat_map(|stop| stop.strings.iter());
        let strings: Arc<[String]> = own.chain(added).cloned().collect();
        let tokenizer = self.tokenizer.clone();
        let ends_with_any = Arc::new(move |ids: &[u32], strings: &[String]| tokenizer.ends_with_any(ids, strings));
        (!strings.is_empty()).then_some(StopStrings { strings, ends_with_any })
    }

    fn describe_context(&self) -> String {
        let setting = if self.episode.is_some() { " (`agent.max_context`)" } else { "" };
        format!("the context is {} tokens{setting}", self.context)
    }

    /// Fails if a setting of `request` is out of range, or if its prompts do not suit the model.
    fn check(&self, request: &CompletionRequest) -> Result<()> {
        let CompletionRequest { temperature, top_p, top_k, min_p, .. } = *request;
        let prompts = || request.prompts.iter().map(Prompt::ids);
        let longest = prompts().map(<[u32]>::len).max().unwrap_or(0);
        // An agent's `max_tokens` was chosen for some larger model, so it is lowered to what there is room for.
        let wanted_tokens = request.max_tokens.filter(|_| self.episode.is_none());
        let remedy = if wanted_tokens.is_some() { "shorten it, or lower `max_tokens`" } else { "shorten it" };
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
            (
                request.alternatives > 0 && self.episode.is_some(),
                "in training, only the log-probabilities of the sampled tokens are kept; ask for no others".into(),
            ),
            (longest == 0 || prompts().any(<[u32]>::is_empty), "the prompt has no tokens".into()),
            (
                prompts().flatten().any(|&id| id as usize >= self.vocabulary),
                format!("a prompt's token ids must be below {}", self.vocabulary),
            ),
            (
                longest.saturating_add(wanted_tokens.unwrap_or(1)) > self.context,
                format!("{}, and the prompt has {longest}; {remedy}", self.describe_context()),
            ),
        ];
        if let Some((_, message)) = faults.into_iter().find(|(applies, _)| *applies) {
            return Err(input_error!("{message}"));
        }
        Ok(())
    }
}

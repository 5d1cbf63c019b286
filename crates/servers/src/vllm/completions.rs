//! `/v1/completions`: token ids go out, and token ids come back with their log-probabilities.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tidepool_rollout::{Completion, FinishReason, Request, Sampling};

use super::http::{HttpClient, RequestError, quote};
use super::server_info::ServerInfo;

const ROUTE: &str = "v1/completions";
/// What vLLM writes for the logarithm of 0.
const IMPOSSIBLE: f32 = -9999.0;

/// Where in sampling a server takes its log-probabilities, as its `--logprobs-mode` says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LogprobsMode {
    /// The log-probabilities are those before temperature.
    Raw,
    /// The log-probabilities are those after temperature, top-k and top-p.
    Processed,
}

impl LogprobsMode {
    /// The mode that gives log-probabilities after temperature and before top-k and top-p, or `None` if both do.
    pub fn needed_for(sampling: &Sampling) -> Option<Self> {
        let is_filtered = !sampling.filter().keeps_all();
        (sampling.temperature != 1.0).then_some(Self::Processed).or(is_filtered.then_some(Self::Raw))
    }

    pub fn flag(self) -> &'static str {
        match self {
            Self::Raw => "--logprobs-mode raw_logprobs",
            Self::Processed => "--logprobs-mode processed_logprobs",
        }
    }
}

#[derive(Deserialize)]
struct Reply {
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    index: usize,
    token_ids: Vec<u32>,
    logprobs: Logprobs,
    finish_reason: Option<String>,
    /// The log-probability of each token of the prompt but the first, under the token's id.
    prompt_logprobs: Option<Vec<Option<BTreeMap<u32, PromptLogprob>>>>,
}

#[derive(Deserialize)]
struct Logprobs {
    token_logprobs: Vec<f32>,
    #[serde(default)]
    top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
}

#[derive(Deserialize)]
struct PromptLogprob {
    logprob: f32,
}

/// One completion for each key of `request`, in tokens below `vocabulary`.
pub(super) fn complete(
    http: &HttpClient,
    info: &ServerInfo,
    request: &Request,
    sampling: &Sampling,
    vocabulary: u32,
) -> Result<Vec<Completion>> {
    let Some(mut key) = request.keys.first().copied() else { return Ok(Vec::new()) };
    http.retry(|| {
        // vLLM adds each completion's index to the seed.
        let seed = info.takes_seeds.then(|| key.below(1 << 62));
        let body = request_body(&request.prompt, request.keys.len(), seed, sampling);
        let choices = post_completions(http, &body, request.keys.len())?;
        if let Some(id) = choices.iter().flat_map(|choice| &choice.token_ids).find(|&&id| id >= vocabulary) {
            // vLLM also samples the rows that pad a vocabulary, and would again from the same seed.
            key = key.with(0);
            return Err(RequestError::BadReply(format!("sampled {id}, which is not a token")));
        }
        choices.into_iter().map(|choice| choice.into_completion(sampling)).collect()
    })
}

/// The log-probability of each of `ids` but the first, at temperature 1, and how the server reports those that it
/// samples.
pub(super) fn score(http: &HttpClient, ids: &[u32]) -> Result<(Vec<f32>, LogprobsMode), RequestError> {
    // Top-k leaves the second likeliest token no probability, which shows only in the processed mode.
    let sampling = Sampling {
        temperature: 1.0,
        top_k: Some(1),
        top_p: 1.0,
        min_p: 0.0,
        max_new_tokens: 1,
        stop_ids: Vec::new(),
        stop_strings: None,
        alternatives: 2,
    };
    let mut body = request_body(ids, 1, None, &sampling);
    body["prompt_logprobs"] = 0.into();
    let Choice { prompt_logprobs, logprobs, .. } = post_completions(http, &body, 1)?.remove(0);
    let of_token = |at: usize| Some(prompt_logprobs.as_ref()?.get(at)?.as_ref()?.get(&ids[at])?.logprob);
    let scores: Option<Vec<_>> = (1..ids.len()).map(of_token).collect();
    let likeliest = logprobs.top_logprobs.into_iter().flatten().next();
    let (scores, likeliest) = scores
        .zip(likeliest)
        .ok_or_else(|| RequestError::BadReply("left out log-probabilities that it was asked for".into()))?;
    if scores.iter().chain(likeliest.values()).any(|&logprob| logprob > 1e-3) {
        return Err(RequestError::Refused(
            "reports logits; give it a `--logprobs-mode` that ends in `_logprobs`".into(),
        ));
    }
    let is_processed = likeliest.len() < 2 || likeliest.values().any(|&logprob| logprob <= IMPOSSIBLE);
    Ok((scores, if is_processed { LogprobsMode::Processed } else { LogprobsMode::Raw }))
}

/// A request that states every setting, since vLLM takes any that is left out from the model's
/// `generation_config.json`.
fn request_body(prompt: &[u32], count: usize, seed: Option<usize>, sampling: &Sampling) -> Value {
    let mut body = json!({
        "prompt": prompt,
        "n": count,
        "seed": seed,
        "max_tokens": sampling.max_new_tokens,
        "min_tokens": 0,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k.unwrap_or(0),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": false,
        // Only the run's own ids end a completion.
        "ignore_eos": true,
        "stop": [],
        "stop_token_ids": sampling.stop_ids,
        "logprobs": sampling.alternatives,
        "return_token_ids": true,
        "return_tokens_as_token_ids": true,
    });
    if let Some(stop) = &sampling.stop_strings {
        body["stop"] = json!(*stop.strings);
        // The server then looks for them in the same text as this side does.
        body["skip_special_tokens"] = false.into();
    }
    body
}

/// Posts `body`, and gives the `count` choices that it asks for, in order.
fn post_completions(http: &HttpClient, body: &Value, count: usize) -> Result<Vec<Choice>, RequestError> {
    let Reply { mut choices } = http.post(ROUTE, body)?;
    choices.sort_by_key(|choice| choice.index);
    if !choices.iter().map(|choice| choice.index).eq(0..count) {
        return Err(RequestError::BadReply(format!("gave {} completion(s) for {count}", choices.len())));
    }
    // vLLM aborts the requests in progress when it shuts down or is paused.
    if choices.iter().any(|choice| choice.finish_reason.as_deref() == Some("abort")) {
        return Err(RequestError::Unavailable("aborted a request".into()));
    }
    Ok(choices)
}

impl Choice {
    fn into_completion(self, sampling: &Sampling) -> Result<Completion, RequestError> {
        let bad = |text| Err(RequestError::BadReply(text));
        let mut ids = self.token_ids;
        let mut logprobs = self.logprobs.token_logprobs;
        let first_stop = (0..ids.len()).find(|&at| sampling.stops_at_last(&ids[..=at]));
        // vLLM looks for stop strings apart from sampling, so it may have sampled past one.
        if let Some(at) = first_stop.filter(|&at| !sampling.stop_ids.contains(&ids[at]) && logprobs.len() == ids.len())
        {
            ids.truncate(at + 1);
            logprobs.truncate(at + 1);
        }
        if ids.is_empty() {
            return bad("gave an empty completion".into());
        } else if logprobs.len() != ids.len() {
            return bad(format!("gave {} log-probabilities for {} tokens", logprobs.len(), ids.len()));
        } else if let Some(logprob) = logprobs.iter().find(|&&logprob| !(logprob > IMPOSSIBLE && logprob <= 1e-3)) {
            return bad(format!("gave a sampled token the log-probability {logprob}"));
        } else if ids.len() != first_stop.map_or(sampling.max_new_tokens, |at| sampling.max_new_tokens.min(at + 1)) {
            let length = ids.len();
            let reason = quote(self.finish_reason.as_deref().unwrap_or_default());
            return bad(format!("ended a completion after {length} tokens (`{reason}`), which is not where it ends"));
        }
        Ok(Completion {
            // The distributions stay on the server. This has the same expectation as their entropies.
            total_entropy: -logprobs.iter().copied().map(f64::from).sum::<f64>(),
            finish_reason: if first_stop.is_some() { FinishReason::Stop } else { FinishReason::Length },
            ids,
            logprobs,
            routes: Default::default(),
        })
    }
}

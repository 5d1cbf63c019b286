//! A reward that a language model gives by a rubric, through an OpenAI-compatible chat endpoint.

use std::thread;

use anyhow::{Context, Result};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidepool_config::setting_error;
use tidepool_dataset::Example;
use tidepool_tokenizer::content_text;

use crate::endpoint::{self, Endpoint};
use crate::rubric::Rubric;
use crate::{Attempt, Mark, RewardFunction};

/// The most threads that one group starts. The endpoint bounds the requests of all groups together.
const MAX_THREADS: usize = 64;

/// The fields of the request that reading its reply depends on.
const RESERVED_FIELDS: [&str; 4] = ["model", "messages", "stream", "n"];

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Args {
    url: String,
    model: String,
    rubric: String,
    max_score: u32,
    /// Whether the judge is shown the row's images.
    send_images: bool,
    /// More fields for each request.
    extra_body: Map<String, Value>,
    api_key_env: Option<String>,
    timeout_s: f64,
    retries: u32,
    workers: usize,
}

impl Default for Args {
    fn default() -> Self {
        Self {
            url: String::new(),
            model: String::new(),
            rubric: String::new(),
            max_score: 10,
            send_images: true,
            extra_body: Map::new(),
            api_key_env: None,
            timeout_s: 120.0,
            retries: 5,
            workers: 8,
        }
    }
}

struct Judge {
    endpoint: Endpoint,
    rubric: Rubric,
    sends_images: bool,
    /// All of a request but its messages.
    fields: Map<String, Value>,
}

pub(crate) fn build(args: Args) -> Result<Box<dyn RewardFunction>> {
    let Args { url, model, rubric, max_score, send_images, extra_body, api_key_env, timeout_s, retries, workers } =
        args;
    let url = chat_url(&url)?;
    if model.trim().is_empty() {
        return Err(setting_error!("model", "must be the name that the server has for the judging model"));
    }
    let rubric = Rubric::new(rubric, max_score)?;
    if let Some(field) = RESERVED_FIELDS.iter().find(|field| extra_body.contains_key(**field)) {
        return Err(setting_error!("extra_body", "cannot set `{field}`, which the judge depends on; remove it"));
    }
    let mut fields = Map::from_iter([("model".into(), model.into()), ("temperature".into(), 0.into())]);
    fields.extend(extra_body);
    let endpoint = Endpoint::new(endpoint::Settings { url, api_key_env, timeout_s, retries, workers })?;
    Ok(Box::new(Judge { endpoint, rubric, sends_images: send_images, fields }))
}

/// Where chats are posted, given the server's address, its base URL, or that very route.
fn chat_url(text: &str) -> Result<Url> {
    let mut url = endpoint::parse_url(text, "http://127.0.0.1:8000/v1")?;
    let is_secret = |name: &str| ["key", "token", "secret"].iter().any(|word| name.to_lowercase().contains(word));
    if !url.username().is_empty() || url.password().is_some() || url.query_pairs().any(|(name, _)| is_secret(&name)) {
        return Err(setting_error!("url", "must hold no password or key; use `api_key_env`"));
    }
    let path = match url.path().trim_end_matches('/') {
        "" => "/v1/chat/completions".into(),
        route if route.ends_with("/chat/completions") => route.into(),
        base => format!("{base}/chat/completions"),
    };
    url.set_path(&path);
    Ok(url)
}

impl Judge {
    fn score_one(&self, attempt: &Attempt) -> Result<Mark> {
        let mut request = self.fields.clone();
        // One user message suits every chat template, even those with no system role.
        request.insert("messages".into(), json!([{"role": "user", "content": self.content(attempt)?}]));
        Ok(match self.endpoint.post(&request)? {
            Ok(body) => self.read_reply(&body),
            Err(failure) if failure.is_refusal_of_content() => Mark::failed(failure.reason),
            Err(failure) => Mark::outage(failure.reason),
        })
    }

    /// The question about `attempt`, after any images of its row.
    fn content(&self, attempt: &Attempt) -> Result<Value> {
        let question = self.rubric.question(attempt);
        let images = if self.sends_images { attempt.example.images()? } else { Vec::new() };
        if images.is_empty() {
            return Ok(question.into());
        }
        let parts = images.into_iter().map(|image| json!({"type": "image_url", "image_url": {"url": image}}));
        Ok(parts.chain([json!({"type": "text", "text": question})]).collect())
    }

    fn read_reply(&self, body: &str) -> Mark {
        let reply = serde_json::from_str::<Value>(body).unwrap_or_default();
        let choice = &reply["choices"][0];
        if !choice["message"].is_object() {
            return Mark::outage(format!(
                "the server answered {}, and not a chat completion",
                self.endpoint.excerpt(body)
            ));
        }
        // `Score: 1` may be all that is left of `Score: 10`.
        if choice["finish_reason"] == "length" {
            return Mark::failed("the judge's reply was cut off; raise `max_tokens` in `extra_body`");
        }
        let text = content_text(&choice["message"]["content"]);
        match self.rubric.read_score(&text) {
            Ok(score) => score.into(),
            Err(problem) => {
                let last_line = text.trim_end().lines().last().unwrap_or_default();
                Mark::failed(format!("the judge's reply {problem}; it ends with {}", self.endpoint.excerpt(last_line)))
            }
        }
    }
}

impl RewardFunction for Judge {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let mut marks = Vec::new();
        for attempts in attempts.chunks(MAX_THREADS) {
            thread::scope(|scope| {
                let spawn = |attempt| thread::Builder::new().spawn_scoped(scope, move || self.score_one(attempt));
                let threads = attempts.iter().map(spawn).collect::<Result<Vec<_>, _>>();
                for thread in threads.context("cannot start a thread; lower `workers`")? {
                    marks.push(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
                }
                anyhow::Ok(())
            })?;
        }
        Ok(marks)
    }

    fn start(&self, _: &Example) -> Result<()> {
        self.endpoint.start()
    }

    fn concurrency(&self) -> usize {
        self.endpoint.workers()
    }
}

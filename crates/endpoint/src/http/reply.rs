//! Writes a reply, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response, Sse};
use serde_json::{Map, Value, json};
use tidepool_tokenizer::Tokenizer;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;

use super::request::{Options, Route};
use crate::choices::{Choices, Delta};
use crate::service::{CompletionRequest, Service};

/// A client that stops reading its stream must not keep its place among the open completions for ever.
const READER_PATIENCE: Duration = Duration::from_secs(600);

pub(super) struct Reply {
    options: Options,
    id: String,
    created: u64,
    model: String,
    tokenizer: Arc<Tokenizer>,
    prompts: Vec<Vec<u32>>,
    /// The start of every reply, if the request has demanded a tool call.
    prefill: Vec<u32>,
    choices: Vec<Choice>,
    num_tokens: usize,
    _permit: OwnedSemaphorePermit,
}

#[derive(Default)]
struct Choice {
    unsent: Vec<Delta>,
    has_begun: bool,
    sent_characters: usize,
}

impl Reply {
    pub fn new(
        model: &str,
        service: &Service,
        options: Options,
        request: &CompletionRequest,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            id: format!(
                "{}-{:016x}",
                if options.route == Route::Chat { "chatcmpl" } else { "cmpl" },
                RandomState::new().hash_one(())
            ),
            created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            model: model.into(),
            tokenizer: service.tokenizer.clone(),
            prompts: request.prompts.iter().map(|prompt| prompt.ids.clone()).collect(),
            prefill: request.prompts.first().map_or(Vec::new(), |prompt| prompt.prefill().into()),
            choices: (0..request.prompts.len() * request.count).map(|_| Choice::default()).collect(),
            num_tokens: 0,
            options,
            _permit: permit,
        }
    }

    /// A client that goes away drops this future or closes the stream, and either drops `choices`.
    pub async fn send(mut self, mut choices: Choices) -> Result<Response> {
        if !self.options.is_streamed {
            while let Some(delta) = choices.next().await? {
                self.keep(delta);
            }
            let all = (0..self.choices.len()).map(|index| self.take(index)).collect();
            let mut reply = self.envelope(all, true);
            self.add_prompt_ids(&mut reply);
            return Ok(Json(reply).into_response());
        }
        let (sender, events) = mpsc::channel(64);
        tokio::spawn(async move {
            let send = async |data: String| {
                let event = Ok::<_, Infallible>(Event::default().data(data));
                sender.send_timeout(event, READER_PATIENCE).await.ok()
            };
            let mut is_first_event = true;
            loop {
                let delta = match choices.next().await {
                    Ok(Some(delta)) => delta,
                    Ok(None) => break,
                    Err(error) => {
                        return send(
                            json!({"error": {"message": format!("{error:#}"), "type": "server_error"}}).to_string(),
                        )
                        .await;
                    }
                };
                // Whether text is a tool call is known only at its end.
                let index = delta.choice;
                let is_due = self.options.tool_reader.is_none() || delta.finish_reason.is_some();
                self.keep(delta);
                if is_due || sender.is_closed() {
                    let choice = self.take(index);
                    let mut event = self.envelope(vec![choice], false);
                    if std::mem::take(&mut is_first_event) {
                        self.add_prompt_ids(&mut event);
                    }
                    send(event.to_string()).await?;
                }
            }
            if self.options.streams_usage {
                send(self.envelope(Vec::new(), true).to_string()).await?;
            }
            send("[DONE]".into()).await
        });
        Ok(Sse::new(ReceiverStream::new(events)).into_response())
    }

    fn keep(&mut self, delta: Delta) {
        self.num_tokens += 1;
        self.choices[delta.choice].unsent.push(delta);
    }

    fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let object = match self.options {
            Options { route: Route::Text | Route::Tokens, .. } => "text_completion",
            Options { is_streamed: true, .. } => "chat.completion.chunk",
            _ => "chat.completion",
        };
        let prompt_tokens: usize = self.prompts.iter().map(Vec::len).sum();
        let usage = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.num_tokens,
            "total_tokens": prompt_tokens + self.num_tokens,
        });
        json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.model,
            "choices": choices,
            "usage": with_usage.then_some(usage),
        })
    }

    /// Puts a chat's prompt at the top level of `reply`, where clients that are written for vLLM look for it.
    fn add_prompt_ids(&self, reply: &mut Value) {
        if self.options.has_token_ids && self.options.route == Route::Chat {
            reply["prompt_token_ids"] = json!(self.prompts[0]);
        }
    }

    /// What has not been sent of choice `index`.
    fn take(&mut self, index: usize) -> Value {
        let prompt = &self.prompts[index * self.prompts.len() / self.choices.len()];
        let Choice { unsent, has_begun, sent_characters } = &mut self.choices[index];
        let deltas = std::mem::take(unsent);
        let is_first = !std::mem::replace(has_begun, true);
        let offset = *sent_characters;
        let text = String::from_iter(deltas.iter().map(|delta| &*delta.text));
        *sent_characters += text.chars().count();
        let logprobs = self.options.has_logprobs.then(|| self.logprobs(&deltas, offset));
        let finish_reason = deltas.last().and_then(|last| last.finish_reason);
        let mut choice = json!({"index": index, "finish_reason": finish_reason, "logprobs": logprobs});
        if self.options.has_token_ids {
            choice["token_ids"] = deltas.iter().map(|delta| delta.draw.token).collect();
            choice["prompt_token_ids"] = json!(is_first.then_some(prompt));
        }
        match self.options.route {
            Route::Tokens => return choice,
            Route::Text => {
                choice["text"] = text.into();
                return choice;
            }
            Route::Chat => {}
        }
        let mut message = self.message(text, &deltas);
        for (call, number) in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten().zip(0..)
        {
            call["function"]["arguments"] = call["function"]["arguments"].to_string().into();
            call["id"] = format!("{}-{index}-{number}", self.id).into();
            call["index"] = number.into();
            choice["finish_reason"] = "tool_calls".into();
        }
        message.as_object_mut().filter(|_| !is_first).and_then(|fields| fields.shift_remove("role"));
        choice[if self.options.is_streamed { "delta" } else { "message" }] = message;
        choice
    }

    /// The assistant's message, whose `text` has come in `deltas`. If it may call tools, those are all of its tokens.
    fn message(&self, mut text: String, deltas: &[Delta]) -> Value {
        let Some(reader) = &self.options.tool_reader else { return json!({"role": "assistant", "content": text}) };
        if !self.prefill.is_empty() {
            // How a token reads may depend on those before it.
            let sampled = deltas.iter().map(|delta| delta.draw.token);
            text = reader.decode(&Vec::from_iter(self.prefill.iter().copied().chain(sampled))).unwrap_or(text);
        }
        let mut message = reader.read_action(text).to_message();
        if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            calls.truncate(self.options.most_tool_calls);
        }
        message
    }

    fn logprobs(&self, deltas: &[Delta], offset: usize) -> Value {
        let spell = |id| if self.options.spells_ids { format!("token_id:{id}") } else { self.tokenizer.spell(&[id]) };
        let draws = || deltas.iter().map(|delta| &delta.draw);
        if self.options.route == Route::Text {
            let top = draws().map(|draw| {
                Map::from_iter(draw.alternatives.iter().rev().map(|&(id, logprob)| (spell(id), logprob.into())))
            });
            let offsets = deltas
                .iter()
                .scan(offset, |next, delta| Some(std::mem::replace(next, *next + delta.text.chars().count())));
            return json!({
                "tokens": Vec::from_iter(draws().map(|draw| spell(draw.token))),
                "token_logprobs": Vec::from_iter(draws().map(|draw| draw.logprob)),
                "top_logprobs": Vec::from_iter(top),
                "text_offset": Vec::from_iter(offsets),
            });
        }
        let entry = |&(id, logprob): &(u32, f32)| {
            let text = self.tokenizer.spell(&[id]);
            let bytes = (!text.contains(char::REPLACEMENT_CHARACTER)).then_some(text.as_bytes());
            json!({"bytes": bytes, "token": spell(id), "logprob": logprob})
        };
        let content = draws().map(|draw| {
            let mut chosen = entry(&(draw.token, draw.logprob));
            chosen["top_logprobs"] = draw.alternatives.iter().map(entry).collect();
            chosen
        });
        json!({"content": Vec::from_iter(content)})
    }
}

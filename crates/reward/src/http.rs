//! A reward that a server computes.

use anyhow::Result;
use reqwest::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tidepool_dataset::Example;
use tidepool_image::Image;
use tidepool_tokenizer::Prompt;

use crate::endpoint::{self, Endpoint};
use crate::{Attempt, Mark, RewardFunction};

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Args {
    url: String,
    api_key_env: Option<String>,
    timeout_s: f64,
    retries: u32,
    workers: usize,
}

impl Default for Args {
    fn default() -> Self {
        Self { url: String::new(), api_key_env: None, timeout_s: 30.0, retries: 3, workers: 8 }
    }
}

struct HttpReward(Endpoint);

#[derive(Serialize)]
struct Request<'a> {
    prompt: &'a Prompt,
    completions: Vec<&'a str>,
    answer: &'a RawValue,
    source: &'a str,
    columns: &'a RawValue,
    /// Data URLs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    images: Vec<Image>,
}

pub(crate) fn build(Args { url, api_key_env, timeout_s, retries, workers }: Args) -> Result<Box<dyn RewardFunction>> {
    let url = endpoint::parse_url(&url, "http://127.0.0.1:8000/score")?;
    Ok(Box::new(HttpReward(Endpoint::new(endpoint::Settings { url, api_key_env, timeout_s, retries, workers })?)))
}

fn read_scores(body: &str) -> Option<Vec<Option<f64>>> {
    let mut reply = serde_json::from_str::<Value>(body).ok()?;
    serde_json::from_value(reply.get_mut("scores")?.take()).ok()
}

impl RewardFunction for HttpReward {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let Some(Attempt { example, .. }) = attempts.first() else { return Ok(Vec::new()) };
        let request = Request {
            prompt: &example.prompt,
            completions: attempts.iter().map(|attempt| attempt.text).collect(),
            answer: example.stored_answer(),
            source: &example.source,
            columns: example.columns(),
            images: example.images()?,
        };
        let mark = match self.0.post(&request)? {
            Ok(body) => match read_scores(&body) {
                Some(scores) => return Ok(scores.into_iter().map(Mark::from).collect()),
                None => Mark::failed(format!(
                    r#"the server answered {}, and not {{"scores": [...]}}"#,
                    self.0.excerpt(&body)
                )),
            },
            // 500 is what a server says when its scorer raises, which a wrong answer may make it do.
            Err(failure)
                if failure.is_refusal_of_content() || failure.status == Some(StatusCode::INTERNAL_SERVER_ERROR) =>
            {
                Mark::failed(failure.reason)
            }
            Err(failure) => Mark::outage(failure.reason),
        };
        Ok(vec![mark; attempts.len()])
    }

    fn start(&self, _: &Example) -> Result<()> {
        self.0.start()
    }

    fn concurrency(&self) -> usize {
        self.0.workers()
    }
}

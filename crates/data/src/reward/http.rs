//! A reward that a server computes.

use std::io::Read;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::blocking::Client;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{StatusCode, Url};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tidepool_config::{input_error, setting_error};

use super::{Attempt, Mark, RewardFunction};
use crate::python_code::{timeout, worker_count};
use crate::quote::{quote, shorten_message};
use crate::{Example, Prompt};

const MAX_RETRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Args {
    url: String,
    /// The variable that holds a bearer token, which so stays out of `config.ron`.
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

struct HttpReward {
    args: Args,
    url: Url,
    client: OnceLock<Client>,
}

#[derive(Serialize)]
struct Request<'a> {
    prompt: &'a Prompt,
    completions: Vec<&'a str>,
    answer: &'a RawValue,
    source: &'a str,
    columns: &'a RawValue,
}

#[derive(Deserialize)]
struct Reply {
    scores: Vec<Option<f64>>,
}

struct Failure {
    reason: String,
    may_pass: bool,
}

pub(super) fn build(args: Args) -> Result<Box<dyn RewardFunction>> {
    let url = Url::parse(&args.url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or_else(|| setting_error!("url", "must be a URL such as `http://127.0.0.1:8000/score`"))?;
    if args.retries > MAX_RETRIES {
        return Err(setting_error!("retries", "must be at most {MAX_RETRIES}, not {}", args.retries));
    }
    timeout(args.timeout_s).and(worker_count(args.workers))?;
    Ok(Box::new(HttpReward { args, url, client: OnceLock::new() }))
}

impl HttpReward {
    fn post(&self, client: &Client, request: &Request<'_>) -> Result<Reply, Failure> {
        let broken =
            |error: anyhow::Error| Failure { reason: shorten_message(&error.root_cause().to_string()), may_pass: true };
        let response =
            client.post(self.url.clone()).timeout(Duration::from_secs_f64(self.args.timeout_s)).json(request).send();
        let response = response.map_err(|error| broken(error.without_url().into()))?;
        let (status, mut body) = (response.status(), Vec::new());
        response.take(MAX_REPLY_BYTES).read_to_end(&mut body).map_err(|error| broken(error.into()))?;
        let excerpt = quote(&String::from_utf8_lossy(&body));
        if !status.is_success() {
            let may_pass = status.is_server_error()
                || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
            return Err(Failure { reason: format!("the server answered {status}: {excerpt}"), may_pass });
        }
        serde_json::from_slice::<Value>(&body)
            .ok()
            .filter(Value::is_object)
            .and_then(|reply| serde_json::from_value(reply).ok())
            .ok_or_else(|| Failure {
                reason: format!(r#"the server answered {excerpt}, and not {{"scores": [...]}}"#),
                may_pass: false,
            })
    }
}

impl RewardFunction for HttpReward {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let (client, example) = (self.client.get().context("it has not been started")?, attempts[0].example);
        let request = Request {
            prompt: &example.prompt,
            completions: attempts.iter().map(|attempt| attempt.text).collect(),
            answer: example.stored_answer(),
            source: &example.source,
            columns: example.columns(),
        };
        let mut tries = 0;
        loop {
            tries += 1;
            match self.post(client, &request) {
                Ok(Reply { scores }) => return Ok(scores.into_iter().map(Mark::from).collect()),
                Err(Failure { may_pass: true, .. }) if tries <= self.args.retries => {
                    std::thread::sleep(LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (tries - 1))))
                }
                Err(Failure { reason, may_pass }) => {
                    let reason = format!("after {tries} request(s): {reason}");
                    let mark = if may_pass { Mark::outage(reason) } else { Mark::failed(reason) };
                    return Ok(vec![mark; attempts.len()]);
                }
            }
        }
    }

    fn start(&self, _: &Example) -> Result<()> {
        let mut headers = HeaderMap::new();
        if let Some(name) = &self.args.api_key_env {
            let key = std::env::var(name).ok().and_then(|key| HeaderValue::try_from(format!("Bearer {key}")).ok());
            let mut key = key.ok_or_else(|| input_error!("the variable {} holds no API key; set it", quote(name)))?;
            key.set_sensitive(true);
            headers.insert(AUTHORIZATION, key);
        }
        let builder = Client::builder().default_headers(headers).redirect(reqwest::redirect::Policy::none());
        let is_local = matches!(self.url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let _ = self.client.set(if is_local { builder.no_proxy() } else { builder }.build()?);
        Ok(())
    }

    fn concurrency(&self) -> usize {
        self.args.workers
    }
}

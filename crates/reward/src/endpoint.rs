//! Posts JSON to a reward's server, with a key from the environment, and with bounded retries and concurrency.

use std::io::Read;
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::blocking::Client;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{StatusCode, Url};
use serde::Serialize;
use tidepool_config::{input_error, redact, setting_error};
use tidepool_python::{timeout, worker_count};
use tidepool_quote::{quote, shorten_message};

use crate::sync::lock;

const MAX_RETRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 16 << 20;

/// The arguments that every reward with a server has.
pub(crate) struct Settings {
    pub url: Url,
    /// The variable that holds a bearer token, which so stays out of `config.ron`.
    pub api_key_env: Option<String>,
    pub timeout_s: f64,
    pub retries: u32,
    pub workers: usize,
}

/// Reads the argument `url`. The error shows `example` rather than the text, which may hold a password.
pub(crate) fn parse_url(text: &str, example: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| setting_error!("url", "must be a URL such as `{example}`"))
}

/// Why a request got no reply to read.
pub(crate) struct Failure {
    pub reason: String,
    /// `None` if the server never answered in full.
    pub status: Option<StatusCode>,
    retry_after: Option<Duration>,
}

impl Failure {
    /// Whether the server refused what was sent, so that the completion may be the cause.
    pub fn is_refusal_of_content(&self) -> bool {
        self.status.is_some_and(|status| matches!(status.as_u16(), 400 | 413 | 422))
    }

    fn may_pass(&self) -> bool {
        self.status.is_none_or(|status| matches!(status.as_u16(), 408 | 429 | 500..))
    }
}

/// A server that a reward posts to.
pub(crate) struct Endpoint {
    settings: Settings,
    timeout: Duration,
    connection: OnceLock<Connection>,
    slots: Slots,
}

struct Connection {
    client: Client,
    key: Option<String>,
}

impl Endpoint {
    /// Checks the settings. Nothing is sent yet, and the key is not read.
    pub fn new(settings: Settings) -> Result<Self> {
        if settings.retries > MAX_RETRIES {
            return Err(setting_error!("retries", "must be at most {MAX_RETRIES}, not {}", settings.retries));
        }
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|one| one.is_ascii_alphanumeric() || one == '_');
        if !settings.api_key_env.as_deref().is_none_or(is_name) {
            return Err(setting_error!(
                "api_key_env",
                "must be the name of an environment variable, not the key itself"
            ));
        }
        let slots = Slots { free: Mutex::new(worker_count(settings.workers)?), freed: Condvar::new() };
        Ok(Self { timeout: timeout(settings.timeout_s)?, settings, connection: OnceLock::new(), slots })
    }

    /// Reads the key from the environment, and gets ready to post.
    pub fn start(&self) -> Result<()> {
        let mut headers = HeaderMap::new();
        let mut key = None;
        if let Some(name) = &self.settings.api_key_env {
            let value = std::env::var(name).unwrap_or_default().trim().to_owned();
            let header = HeaderValue::try_from(format!("Bearer {value}")).ok().filter(|_| !value.is_empty());
            let mut header = header.ok_or_else(|| lacks_key(name))?;
            header.set_sensitive(true);
            headers.insert(AUTHORIZATION, header);
            key = Some(value);
        }
        let builder = Client::builder().default_headers(headers).redirect(reqwest::redirect::Policy::none());
        let is_local = matches!(self.settings.url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let client = if is_local { builder.no_proxy() } else { builder }.build()?;
        self.connection.get_or_init(|| Connection { client, key });
        Ok(())
    }

    /// The most requests that are in flight at once.
    pub fn workers(&self) -> usize {
        self.settings.workers
    }

    /// The body of the server's reply to `request`, or the last failure. It is an error to post before the start.
    pub fn post(&self, request: &impl Serialize) -> Result<Result<String, Failure>> {
        let client = &self.connection.get().context("it has not been started")?.client;
        let mut num_requests = 0;
        loop {
            num_requests += 1;
            match self.post_once(client, request) {
                Ok(body) => return Ok(Ok(body)),
                Err(failure) if failure.may_pass() && num_requests <= self.settings.retries => {
                    std::thread::sleep(pause(num_requests, failure.retry_after));
                }
                Err(failure) => {
                    let reason = format!("after {num_requests} request(s): {}", failure.reason);
                    return Ok(Err(Failure { reason, ..failure }));
                }
            }
        }
    }

    /// The server's `text`, fit for a message. Some servers repeat the key that they refuse, so it is taken out.
    pub fn excerpt(&self, text: &str) -> String {
        let key = self.connection.get().and_then(|connection| connection.key.as_deref());
        let text = key.map_or_else(|| text.to_owned(), |key| without_key(text, key));
        format!("`{}`", shorten_message(redact(&text).trim()))
    }

    fn post_once(&self, client: &Client, request: &impl Serialize) -> Result<String, Failure> {
        let broken = |error: anyhow::Error| {
            let reason = format!("the server did not answer: {}", shorten_message(&error.root_cause().to_string()));
            Failure { reason, status: None, retry_after: None }
        };
        let _slot = self.slots.take();
        let response = client.post(self.settings.url.clone()).timeout(self.timeout).json(request).send();
        let response = response.map_err(|error| broken(error.without_url().into()))?;
        let status = response.status();
        let retry_after = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| read_retry_after(value.to_str().ok()?, Timestamp::now()));
        let mut body = Vec::new();
        response.take(MAX_REPLY_BYTES).read_to_end(&mut body).map_err(|error| broken(error.into()))?;
        let body = String::from_utf8_lossy(&body).into_owned();
        if !status.is_success() {
            let reason = format!("the server answered {status}: {}", self.excerpt(&body));
            return Err(Failure { reason, status: Some(status), retry_after });
        }
        Ok(body)
    }
}

fn lacks_key(name: &str) -> anyhow::Error {
    // What has lower-case letters may be a key that was given in place of its variable's name.
    if name.contains(|letter: char| letter.is_ascii_lowercase()) {
        input_error!("the variable that `api_key_env` names holds no API key; set it")
    } else {
        input_error!("the variable {} holds no API key; set it", quote(name))
    }
}

/// `text` without `key`, whether that is written plainly or as JSON escapes it.
fn without_key(text: &str, key: &str) -> String {
    let in_json = key.replace('\\', r"\\").replace('"', r#"\""#);
    [in_json.replace('/', r"\/"), in_json, key.to_owned()]
        .iter()
        .fold(text.to_owned(), |text, spelling| text.replace(spelling, "[key]"))
}

/// `Retry-After` holds a number of seconds or a date.
fn read_retry_after(value: &str, now: Timestamp) -> Option<Duration> {
    match value.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => DateTimeParser::new().parse_timestamp(value).ok()?.duration_since(now).try_into().ok(),
    }
}

/// How long to wait after `num_requests` have failed.
fn pause(num_requests: u32, retry_after: Option<Duration>) -> Duration {
    let backoff = LONGEST_BACKOFF.min(FIRST_PAUSE * (1 << (num_requests - 1)));
    backoff.max(retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER))
}

/// A semaphore. More threads than `workers` may score at once, for another reward's sake.
struct Slots {
    free: Mutex<usize>,
    freed: Condvar,
}

/// The right to have one request in flight, until it is dropped.
struct Slot<'a>(&'a Slots);

impl Slots {
    fn take(&self) -> Slot<'_> {
        let waited = self.freed.wait_while(lock(&self.free), |free| *free == 0);
        *waited.unwrap_or_else(PoisonError::into_inner) -= 1;
        Slot(self)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        *lock(&self.0.free) += 1;
        self.0.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_and_follow_retry_after_up_to_a_bound() {
        let now = "2015-10-21T07:28:00Z".parse().unwrap();
        for (num_requests, retry_after, seconds) in [
            (1, "", 0.25),
            (3, "soon", 1.0),
            (10, "-1", 30.0),
            (1, "7", 7.0),
            (4, "0", 2.0),
            (1, "86400", 60.0),
            (1, "Wed, 21 Oct 2015 07:28:12 GMT", 12.0),
            (1, "Wed, 21 Oct 2015 07:27:00 GMT", 0.25),
        ] {
            assert_eq!(pause(num_requests, read_retry_after(retry_after, now)).as_secs_f64(), seconds, "{retry_after}");
        }
    }

    #[test]
    fn the_key_is_taken_out_however_json_writes_it() {
        assert_eq!(without_key(r"a/b or a\/b", "a/b"), "[key] or [key]");
    }
}

//! Requests to one server, and what is done when they fail.

use std::io::Read;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::RecvTimeoutError;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::{Method, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tidepool_config::{Vllm, input_error};
use tidepool_rollout::updates::Unreachable;

use crate::address::route_of;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest wait for a route that only reports a state.
const STATUS_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long a request may still take once the run is stopping.
const GRACE: Duration = Duration::from_secs(10);
const MOST_BAD_REPLIES: usize = 4;
const MOST_REPLY_BYTES: u64 = 1 << 30;
const MOST_QUOTED_CHARACTERS: usize = 300;

/// Why an attempt failed. Each text completes a sentence that starts with the server's address.
#[derive(Debug)]
pub(super) enum RequestError {
    /// The server is down, or too busy, and may come back.
    Unavailable(String),
    /// The server is up, but its answer is of no use. The next may be.
    BadReply(String),
    /// The server has no such route.
    NoRoute(String),
    /// Asking again would change nothing.
    Refused(String),
}

impl RequestError {
    pub fn reason(&self) -> &str {
        let (Self::Unavailable(reason) | Self::BadReply(reason) | Self::NoRoute(reason) | Self::Refused(reason)) = self;
        reason
    }
}

/// Sends requests to one server.
pub(super) struct HttpClient {
    root: Url,
    api_key: Option<String>,
    client: Client,
    timeout: Duration,
    /// For how long a server that is unavailable is retried.
    patience: Duration,
    /// Whether an outage has been reported, so that it is not reported again for each request.
    is_unavailable: AtomicBool,
    /// When the run began to stop, if it has.
    stopped_waiting: OnceLock<Instant>,
}

impl HttpClient {
    pub fn new(url: &str, api_key: Option<String>, settings: &Vllm) -> Result<Self> {
        let client = Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            // vLLM closes a connection after five idle seconds, which would race with its reuse.
            .pool_idle_timeout(Duration::from_secs(2))
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy();
        Ok(Self {
            root: route_of(url, "")?,
            api_key,
            client: client.build()?,
            timeout: Duration::from_secs_f64(settings.timeout_s),
            patience: Duration::from_secs_f64(settings.patience_s),
            is_unavailable: false.into(),
            stopped_waiting: OnceLock::new(),
        })
    }

    /// The server's URL, without any password.
    pub fn address(&self) -> String {
        format!("{}{}", self.root.origin().ascii_serialization(), self.root.path().trim_end_matches('/'))
    }

    pub fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T, RequestError> {
        self.call(Method::GET, route, None)
    }

    pub fn post<T: DeserializeOwned>(&self, route: &str, body: &Value) -> Result<T, RequestError> {
        self.call(Method::POST, route, Some(body))
    }

    /// Repeats `attempt` for as long as the server may be away, and a few times after a bad reply.
    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, RequestError>) -> Result<T> {
        let mut unavailable_since = None;
        let mut bad_replies = 0;
        let mut pause = FIRST_PAUSE;
        loop {
            match attempt() {
                Ok(value) => {
                    if unavailable_since.is_some() && self.is_unavailable.swap(false, Ordering::Relaxed) {
                        tracing::info!("vLLM at {} is back", self.address());
                    }
                    return Ok(value);
                }
                Err(RequestError::Unavailable(reason)) => {
                    self.keep_waiting(&reason, *unavailable_since.get_or_insert_with(Instant::now))?
                }
                Err(RequestError::BadReply(reason)) if bad_replies + 1 < MOST_BAD_REPLIES => {
                    tracing::warn!("vLLM at {} {reason}; trying again", self.address());
                    bad_replies += 1;
                }
                Err(error) => return Err(self.error(error)),
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Ends the retries of a server that is unavailable, because the run is stopping.
    pub fn stop_waiting(&self) {
        self.stopped_waiting.get_or_init(Instant::now);
    }

    fn error(&self, error: RequestError) -> anyhow::Error {
        let address = self.address();
        match error {
            RequestError::Unavailable(reason) => Unreachable(format!("vLLM at {address} {reason}")).into(),
            RequestError::BadReply(reason) => anyhow!("vLLM at {address} {reason}"),
            RequestError::NoRoute(reason) | RequestError::Refused(reason) => input_error!("vLLM at {address} {reason}"),
        }
    }

    fn keep_waiting(&self, reason: &str, since: Instant) -> Result<()> {
        if since.elapsed() >= self.patience || self.stopped_waiting.get().is_some() {
            let waited = since.elapsed().as_secs();
            return Err(self.error(RequestError::Unavailable(format!("{reason}, and has not come back in {waited} s"))));
        }
        if !self.is_unavailable.swap(true, Ordering::Relaxed) {
            let address = self.address();
            let patience = self.patience.as_secs_f64();
            tracing::warn!("vLLM at {address} {reason}; trying again for {patience} s");
        }
        Ok(())
    }

    fn call<T: DeserializeOwned>(&self, method: Method, route: &str, body: Option<&Value>) -> Result<T, RequestError> {
        let (status, reply) = self.send(method, route, body)?;
        let name = route.split('?').next().unwrap_or(route);
        if status.is_success() {
            // Some routes answer with nothing.
            return serde_json::from_slice(if reply.is_empty() { b"null" } else { &reply }).map_err(|error| {
                RequestError::BadReply(format!(
                    "answered /{name} with `{}` ({})",
                    excerpt(&reply),
                    quote(&error.to_string())
                ))
            });
        }
        let reason = format!("answered /{name} with {status}: {}", excerpt(&reply));
        Err(match status.as_u16() {
            404 => RequestError::NoRoute(reason),
            408 | 429 | 502..=504 => RequestError::Unavailable(reason),
            // A server whose engine has died says this until it exits.
            500.. if !self.is_healthy() => RequestError::Unavailable(reason),
            500.. => RequestError::BadReply(reason),
            _ => RequestError::Refused(reason),
        })
    }

    fn is_healthy(&self) -> bool {
        self.send(Method::GET, "health", None).is_ok_and(|(status, _)| status.is_success())
    }

    fn send(&self, method: Method, route: &str, body: Option<&Value>) -> Result<(StatusCode, Vec<u8>), RequestError> {
        let timeout = if method == Method::GET { self.timeout.min(STATUS_TIMEOUT) } else { self.timeout };
        let mut request = self.client.request(method, format!("{}{route}", self.root));
        request = self.api_key.iter().fold(request, |request, key| request.bearer_auth(key));
        request = body.iter().fold(request, |request, body| request.json(body));
        // The request runs on a thread of its own, so that a run that is stopping can leave it behind.
        let (sender, outcome) = crossbeam_channel::bounded(1);
        let started = Instant::now();
        let thread = std::thread::Builder::new().name("vllm".into());
        let spawned = thread.spawn(move || sender.send(exchange(request, timeout)).ok());
        spawned
            .map_err(|error| RequestError::Refused(format!("cannot be asked ({error}); lower `vllm.concurrency`")))?;
        let is_overdue = || self.stopped_waiting.get().is_some_and(|&since| since.max(started).elapsed() >= GRACE);
        loop {
            match outcome.recv_timeout(FIRST_PAUSE) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) if !is_overdue() => {}
                Err(_) => return Err(RequestError::Unavailable("did not answer before the run had to stop".into())),
            }
        }
    }
}

fn exchange(request: RequestBuilder, timeout: Duration) -> Result<(StatusCode, Vec<u8>), RequestError> {
    let broken =
        |error: anyhow::Error| RequestError::Unavailable(format!("cannot be reached ({})", error.root_cause()));
    let response = request.timeout(timeout).send().map_err(|error| match error {
        _ if error.is_builder() => RequestError::Refused("cannot be sent that API key, which is not plain text".into()),
        _ if error.is_timeout() && !error.is_connect() => {
            RequestError::Unavailable(format!("did not answer within {} s", timeout.as_secs_f64()))
        }
        _ => broken(error.without_url().into()),
    })?;
    let status = response.status();
    let mut reply = Vec::new();
    response.take(MOST_REPLY_BYTES).read_to_end(&mut reply).map_err(|error| broken(error.into()))?;
    Ok((status, reply))
}

/// The message in a reply, or else its start.
fn excerpt(reply: &[u8]) -> String {
    let json: Value = serde_json::from_slice(reply).unwrap_or_default();
    let message = [&json["error"]["message"], &json["error"], &json["detail"]].into_iter().find_map(Value::as_str);
    quote(message.unwrap_or(&String::from_utf8_lossy(reply)))
}

/// A server's text, short and on one line, so that it cannot drive a terminal.
pub(super) fn quote(text: &str) -> String {
    tidepool_config::redact(text)
        .chars()
        .take(MOST_QUOTED_CHARACTERS)
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect()
}

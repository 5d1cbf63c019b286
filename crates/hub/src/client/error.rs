//! Why a request to the hub failed, and what the user can do about it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use hf_hub::HFError;
use tidepool_config::input_error;
use tidepool_quote::{quote, shorten_message};

#[derive(Debug, Clone)]
pub(super) enum HubError {
    /// `HF_HUB_OFFLINE` is set, so no request was made.
    Offline,
    /// The hub does not tell strangers whether a model is private or does not exist.
    UnknownOrPrivate,
    Gated,
    UnknownRevision,
    NoFile,
    /// Another process is downloading the same file, and holds this lock.
    Locked(PathBuf),
    Cache(String),
    /// The answer lacks something that the hub always sends.
    Malformed(String),
    /// The status says that the same request may succeed later.
    Busy {
        status: u16,
        url: String,
        retry_after: Option<Duration>,
    },
    /// The hub answered with a status that has no other meaning here.
    Refused(u16),
    /// Nothing came for this long.
    Silent(Duration),
    Unreachable(String),
}

impl HubError {
    /// How long the hub has asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Busy { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// Whether the hub is up, and will serve the request after a wait.
    pub fn is_rate_limit(&self) -> bool {
        matches!(self, Self::Busy { status: 429, .. }) || self.retry_after().is_some()
    }

    /// Whether the hub has said nothing about what was asked for.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Offline | Self::Busy { .. } | Self::Silent(_) | Self::Unreachable(_))
    }

    /// The message for a failure to get `file` of `id`, which is a `kind` of repository.
    pub fn explain(&self, kind: &str, id: &str, revision: &str, file: &str, endpoint: &str) -> anyhow::Error {
        let endpoint = without_credentials(endpoint);
        match self {
            Self::Offline => input_error!(
                "{file} of the {kind} {id} is not in the cache, and HF_HUB_OFFLINE is set; \
                 run once without it, or name a local copy"
            ),
            Self::UnknownOrPrivate => input_error!(
                "the hub has no {kind} {id}, or it is private; check the id or the folder's path, \
                 and for a private one set HF_TOKEN to a token that can read it"
            ),
            Self::Gated => input_error!(
                "the {kind} {id} is gated; request access at {endpoint}/{}{id}, then set HF_TOKEN to that account's token",
                if kind == "model" { "" } else { "datasets/" }
            ),
            Self::UnknownRevision => input_error!(
                "the {kind} {id} has no revision {}; name one of its branches, tags or commits",
                quote(revision)
            ),
            Self::NoFile => input_error!(
                "the hub has no {file} for the {kind} {id} at revision {}; \
                 check both{}",
                quote(revision),
                if kind == "model" { ", and that the model was saved by transformers" } else { "" }
            ),
            Self::Locked(_) => anyhow!("another process is downloading {file} of {id}; run again when it has finished"),
            Self::Cache(error) => anyhow!(
                "cannot store {file} of {id} in the cache: {error}; \
                 free some space, or set HF_HOME to a writable folder"
            ),
            _ if self.is_rate_limit() => anyhow!(
                "cannot get {file} of {id} from the hub at {endpoint}: {self}; \
                 run again later, or set HF_TOKEN, which raises the hub's limits"
            ),
            Self::Malformed(_) | Self::Busy { .. } | Self::Refused(_) | Self::Silent(_) | Self::Unreachable(_) => {
                anyhow!(
                    "cannot get {file} of {id} from the hub at {endpoint}: {self}; \
                 check the network, any proxy and HF_ENDPOINT, or name a local copy"
                )
            }
        }
    }
}

impl From<HFError> for HubError {
    fn from(error: HFError) -> Self {
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => match context.error_code.as_deref() {
                Some("GatedRepo") => Self::Gated,
                _ => Self::UnknownOrPrivate,
            },
            HFError::EntryNotFound { context, .. } => match context.and_then(|context| context.error_code).as_deref() {
                Some("RepoNotFound") => Self::UnknownOrPrivate,
                Some("RevisionNotFound") => Self::UnknownRevision,
                _ => Self::NoFile,
            },
            HFError::RepoNotFound { .. } => Self::UnknownOrPrivate,
            HFError::RevisionNotFound { .. } => Self::UnknownRevision,
            HFError::CacheLockTimeout { path } => Self::Locked(path),
            HFError::Io(error) => Self::Cache(error.to_string()),
            HFError::MalformedResponse { what, .. } => Self::Malformed(format!("its answer is not a hub's ({what})")),
            HFError::RateLimited { context, retry_after } => Self::Busy { status: 429, url: context.url, retry_after },
            HFError::Http { context } => match context.status.as_u16() {
                status @ (408 | 500..) => Self::Busy { status, url: context.url, retry_after: None },
                status => Self::Refused(status),
            },
            // The outer layers only repeat the URL.
            error => Self::Unreachable(shorten_message(&anyhow!(error).root_cause().to_string())),
        }
    }
}

impl fmt::Display for HubError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownOrPrivate => formatter.write_str("it is unknown or private"),
            Self::Gated => formatter.write_str("it is gated"),
            Self::UnknownRevision => formatter.write_str("the revision is unknown"),
            Self::NoFile => formatter.write_str("the file is unknown"),
            Self::Offline => formatter.write_str("HF_HUB_OFFLINE is set"),
            Self::Locked(_) => formatter.write_str("another process is downloading the file"),
            Self::Busy { status, retry_after: Some(pause), .. } => {
                write!(formatter, "it answered {status}, and asked for a pause of {} s", pause.as_secs())
            }
            Self::Busy { status, .. } | Self::Refused(status) => write!(formatter, "it answered {status}"),
            Self::Silent(time) => write!(formatter, "it sent nothing for {time:?}"),
            Self::Cache(cause) | Self::Malformed(cause) | Self::Unreachable(cause) => formatter.write_str(cause),
        }
    }
}

/// A mirror's URL may hold a password, which must stay out of logs.
fn without_credentials(url: &str) -> String {
    match (url.split_once("://"), url.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, host))) => format!("{scheme}://{host}"),
        _ => url.into(),
    }
}

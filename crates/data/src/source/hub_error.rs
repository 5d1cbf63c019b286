//! Why a request to the hub failed, and what the user can do about it.

use std::fmt;

use anyhow::anyhow;
use hf_hub::HFError;
use tidepool_config::input_error;

use crate::quote::{quote, shorten_message};

#[derive(Debug)]
pub(super) enum HubError {
    /// The hub does not tell strangers whether a model is private or does not exist.
    UnknownOrPrivate,
    Gated,
    UnknownRevision,
    NoFile,
    /// Another process is downloading the same file.
    Locked,
    Cache(std::io::Error),
    /// The answer lacks a header that the hub always sends.
    Malformed(String),
    Unreachable(String),
}

impl HubError {
    /// The message for a failure to get `file` of `id`, which is a `kind` of repository.
    pub fn explain(&self, kind: &str, id: &str, revision: &str, file: &str, endpoint: &str) -> anyhow::Error {
        let endpoint = without_credentials(endpoint);
        match self {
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
            Self::Locked => anyhow!("another process is downloading {file} of {id}; run again when it has finished"),
            Self::Cache(error) => anyhow!(
                "cannot store {file} of {id} in the cache: {error}; \
                 free some space, or set HF_HOME to a writable folder"
            ),
            Self::Malformed(cause) | Self::Unreachable(cause) => anyhow!(
                "cannot get {file} of {id} from the hub at {endpoint}: {cause}; \
                 check the network, any proxy and HF_ENDPOINT, or name a local copy"
            ),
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
            HFError::CacheLockTimeout { .. } => Self::Locked,
            HFError::Io(error) => Self::Cache(error),
            HFError::MalformedResponse { what, .. } => Self::Malformed(format!("its answer is not a hub's ({what})")),
            HFError::Http { context } | HFError::RateLimited { context, .. } => {
                Self::Unreachable(format!("it answered {}", context.status))
            }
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
            Self::Locked => formatter.write_str("another process is downloading the file"),
            Self::Cache(error) => error.fmt(formatter),
            Self::Malformed(cause) | Self::Unreachable(cause) => formatter.write_str(cause),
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

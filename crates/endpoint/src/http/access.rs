//! Who may use an endpoint, and which service answers them.

use axum::http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;
use tidepool_inspect::names_loopback;

use super::error::ApiError;
use crate::episode::EpisodeKeys;
use crate::service::Service;

/// Whose requests an endpoint takes.
pub enum Access {
    /// Anyone's who can reach it.
    Anyone(Service),
    /// Those that are addressed to localhost, which keeps out web pages that point their own name at loopback.
    Localhost(Service),
    /// Those with this API key.
    Key(Service, String),
    /// Those with the key of an open episode.
    Episodes(EpisodeKeys),
}

impl Access {
    /// The service for a request that has `headers`.
    pub(super) fn admit(&self, headers: &HeaderMap) -> Result<Service, ApiError> {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let given_key = text(header::AUTHORIZATION).strip_prefix("Bearer ").unwrap_or_default();
        let unauthorized = |message: &str| ApiError(StatusCode::UNAUTHORIZED, message.into());
        match self {
            Self::Localhost(_) if !names_loopback(text(header::HOST)) => {
                Err(ApiError(StatusCode::FORBIDDEN, "with no API key, this server answers only as localhost".into()))
            }
            Self::Key(_, key) if !bool::from(given_key.as_bytes().ct_eq(key.as_bytes())) => {
                Err(unauthorized("the API key is missing or wrong"))
            }
            Self::Anyone(service) | Self::Localhost(service) | Self::Key(service, _) => Ok(service.clone()),
            Self::Episodes(keys) => keys
                .service_of(given_key)
                .ok_or_else(|| unauthorized("the API key is not that of an open episode; it ends with its episode")),
        }
    }
}

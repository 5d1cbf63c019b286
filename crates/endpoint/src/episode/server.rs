//! The server that a run's agent calls.

use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use tidepool_config::ByteSize;
use tokio::sync::oneshot;

use super::keys::{EpisodeKey, EpisodeKeys};
use crate::http::{Access, Endpoint};
use crate::service::Service;

const MAX_REQUEST: ByteSize = ByteSize(16 << 20);
/// An agent with thousands of episodes in one event loop may be slow to send what it has begun.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

/// A server on a free port of loopback, which answers only the keys of open episodes. Dropping it ends it.
pub struct EpisodeEndpoint {
    base_url: String,
    keys: EpisodeKeys,
    _running: oneshot::Sender<()>,
}

impl EpisodeEndpoint {
    /// Starts the server on a thread of its own. Its replies call the model `model`.
    pub fn start(model: String) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
        let base_url = format!("http://{}/v1", listener.local_addr()?);
        let keys = EpisodeKeys::default();
        let endpoint = Endpoint {
            model,
            access: Access::Episodes(keys.clone()),
            max_request: MAX_REQUEST,
            request_timeout: REQUEST_TIMEOUT,
            more_routes: Router::new(),
        };
        let (running, dropped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = move || {
            runtime.spawn(endpoint.serve(listener));
            let _ = runtime.block_on(dropped);
        };
        std::thread::Builder::new().name("endpoint".into()).spawn(serve).context("cannot start a thread")?;
        Ok(Self { base_url, keys, _running: running })
    }

    /// The address, as OpenAI's clients take it.
    pub fn base_url(&self) -> &str {
        &self.base_url
    }

    /// Gives an episode a key, whose calls go to its `service`.
    pub fn open(&self, service: Service) -> Result<EpisodeKey> {
        self.keys.issue(service)
    }
}

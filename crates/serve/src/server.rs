//! `tidepool serve`: where it listens, and whom it answers.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use tidepool_config::{ByteSize, input_error};
use tidepool_endpoint::{Access, Endpoint};

use crate::service::{EngineThread, ServedModel};
use crate::weights;

/// Where the server listens, and what it accepts.
pub struct ServerSettings {
    /// The address to listen on. Port 0 takes a free one.
    pub address: SocketAddr,
    /// The bearer token that clients must send, if any.
    pub api_key: Option<String>,
    /// The size of the largest request.
    pub max_request: ByteSize,
    /// How long a request's headers may take to arrive, and then its body.
    pub request_timeout: Duration,
    /// How long new weights wait for the completions in progress. `None` if clients may not replace the weights.
    pub update_wait: Option<Duration>,
}

/// A server that has its port. It is bound before the model loads, so that a port in use is reported at once.
pub struct HttpServer {
    settings: ServerSettings,
    listener: TcpListener,
}

impl HttpServer {
    /// Checks `settings`, and takes their port.
    pub fn bind(settings: ServerSettings) -> Result<Self> {
        let address = settings.address;
        let host = address.ip();
        if settings.api_key.as_ref().is_some_and(|key| key.trim().is_empty()) {
            return Err(input_error!("the API key is empty; give one, or leave out `--api-key` and TIDEPOOL_API_KEY"));
        }
        let is_open_to_others = settings.api_key.is_none() && !host.is_loopback();
        if is_open_to_others && settings.update_wait.is_some() {
            return Err(input_error!("anyone who can reach {host} could replace the model; give `--api-key` too"));
        }
        let listener = TcpListener::bind(address)
            .map_err(|error| input_error!("cannot listen on {address}: {error}; give another `--port` or `--host`"))?;
        if is_open_to_others {
            tracing::warn!("anyone who can reach {address} can use the model; `--api-key` keeps them out");
        }
        Ok(Self { settings, listener })
    }

    /// Answers requests with `model` until its `engine` ends. `on_ready` is given the address that clients can use.
    pub fn run(
        self,
        model_name: String,
        model: ServedModel,
        engine: EngineThread,
        on_ready: impl FnOnce(SocketAddr),
    ) -> Result<()> {
        let Self { settings, listener } = self;
        if settings.update_wait.is_some() && model.network.lora.is_some() {
            return Err(input_error!(
                "a push would leave the adapter in place; serve its base model, or a merged export"
            ));
        }
        let service = model.service.clone();
        tracing::info!("the context is {} tokens", service.context);
        let endpoint = Endpoint {
            model: model_name,
            access: match settings.api_key {
                Some(key) => Access::Key(service, key),
                None if settings.address.ip().is_loopback() => Access::Localhost(service),
                None => Access::Anyone(service),
            },
            max_request: settings.max_request,
            request_timeout: settings.request_timeout,
            more_routes: weights::routes(model, settings.update_wait),
        };
        on_ready(listener.local_addr()?);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            tokio::spawn(endpoint.serve(listener));
            tokio::task::spawn_blocking(|| engine.join()).await.context("the engine's thread panicked")?
        })
    }
}

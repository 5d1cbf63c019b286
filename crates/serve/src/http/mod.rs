//! `tidepool serve`: OpenAI's chat and completions routes, on the engine that training uses.

mod body_reader;
mod error;
mod reply;
mod request;
mod state;
mod weights;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;
use subtle::ConstantTimeEq;
use tidepool_config::{ByteSize, input_error};
use tidepool_inspect::{names_loopback, serve_http};
use tokio::sync::Semaphore;

use self::body_reader::BodyReader;
use self::error::ApiError;
use self::reply::Reply;
use self::request::Route;
use self::state::{ServerState, Updates};
use crate::service::{EngineThread, Service};

/// How many completions may be running or waiting. Beyond this, clients are told to try again.
const MOST_OPEN_COMPLETIONS: usize = 4096;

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

    /// Answers requests with `service` until its `engine` ends. `on_ready` is given the address that clients can use.
    pub fn run(
        self,
        model_name: String,
        service: Service,
        engine: EngineThread,
        on_ready: impl FnOnce(SocketAddr),
    ) -> Result<()> {
        let Self { settings, listener } = self;
        if settings.update_wait.is_some() && service.network.lora.is_some() {
            return Err(input_error!(
                "a push would leave the adapter in place; serve its base model, or a merged export"
            ));
        }
        tracing::info!("the context is {} tokens", service.context);
        let router = router(Arc::new(ServerState {
            service,
            model: model_name,
            api_key: settings.api_key,
            is_local: settings.address.ip().is_loopback(),
            body_reader: BodyReader::new(settings.max_request, settings.request_timeout),
            open_completions: Arc::new(Semaphore::new(MOST_OPEN_COMPLETIONS)),
            updates: settings.update_wait.map(Updates::new),
        }));
        on_ready(listener.local_addr()?);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            tokio::spawn(async move {
                if let Err(error) = serve_http(listener, router, settings.request_timeout).await {
                    tracing::error!("cannot take connections: {error}");
                }
            });
            tokio::task::spawn_blocking(|| engine.join()).await.context("the engine's thread panicked")?
        })
    }
}

fn router(server: Arc<ServerState>) -> Router {
    let routes = "the routes are /v1/models, /v1/chat/completions, /v1/completions, /v1/weights and /health";
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/chat/completions", post(|server, request| complete(server, Route::Chat, request)))
        .route("/v1/completions", post(|server, request| complete(server, Route::Text, request)))
        .route("/v1/weights", get(weights::describe).put(weights::replace))
        .fallback(async move || ApiError(StatusCode::NOT_FOUND, routes.into()))
        .layer(middleware::from_fn_with_state(server.clone(), admit))
        .route("/health", get(async || "ok"))
        // The routes for completions and for weights have limits of their own.
        .layer(DefaultBodyLimit::disable())
        .with_state(server)
}

/// Lets a request through if it has the API key. With no key, a local server refuses other host names, which keeps
/// out web pages that point their own name at loopback.
async fn admit(
    State(server): State<Arc<ServerState>>,
    headers: HeaderMap,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    match &server.api_key {
        Some(key) if !bool::from(text(header::AUTHORIZATION).as_bytes().ct_eq(format!("Bearer {key}").as_bytes())) => {
            return Err(ApiError(StatusCode::UNAUTHORIZED, "the API key is missing or wrong".into()));
        }
        None if server.is_local && !names_loopback(text(header::HOST)) => {
            return Err(ApiError(
                StatusCode::FORBIDDEN,
                "with no API key, this server answers only as localhost".into(),
            ));
        }
        _ => {}
    }
    Ok(next.run(request).await)
}

async fn list_models(State(server): State<Arc<ServerState>>) -> Response {
    let model = json!({
        "id": server.model,
        "object": "model",
        "created": 0,
        "owned_by": "tidepool",
        "max_model_len": server.service.context,
    });
    Json(json!({"object": "list", "data": [model]})).into_response()
}

async fn complete(
    State(server): State<Arc<ServerState>>,
    route: Route,
    request: Request,
) -> Result<Response, ApiError> {
    let service = server.service.clone();
    let (completions, options) = server.body_reader.take(request, move |body| body.read(route, &service)).await?;
    let permit =
        server.open_completions.clone().try_acquire_many_owned((completions.prompts.len() * completions.count) as u32);
    let permit = permit.map_err(|_| {
        ApiError(StatusCode::TOO_MANY_REQUESTS, "too many completions are waiting; try again later".into())
    })?;
    let reply = Reply::new(&server, options, &completions, permit);
    Ok(reply.send(server.service.submit(completions)?).await?)
}

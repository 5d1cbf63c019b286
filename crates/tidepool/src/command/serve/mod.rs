//! `tidepool serve`: OpenAI's chat and completions routes, on the engine that training uses.

mod intake;
mod reply;
mod request;
mod weights;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Args;
use serde_json::json;
use subtle::ConstantTimeEq;
use tidepool_config::{ByteSize, InputError, input_error};
use tidepool_inspect::{names_loopback, serve_http};
use tokio::sync::Semaphore;

use self::intake::Intake;
use self::reply::Reply;
use self::request::Route;
use super::model_args::ModelArgs;
use crate::service::Service;

/// Completions that may be running or waiting. Beyond this, clients are told to try again.
const MOST_OPEN_COMPLETIONS: usize = 4096;

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// What clients must send as a bearer token [default: TIDEPOOL_API_KEY, or else none]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The largest request
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    max_request: ByteSize,
    /// How long a request's headers may take to arrive, and then its body
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    request_timeout: u32,
    /// Let clients replace the weights, as `tidepool push` does
    #[arg(long)]
    allow_updates: bool,
    /// How long new weights wait for the completions in progress, which after that go on with the new weights
    #[arg(long, value_name = "SECONDS", default_value_t = 30, requires = "allow_updates")]
    update_wait: u32,
}

struct Server {
    service: Service,
    model: String,
    api_key: Option<String>,
    is_local: bool,
    intake: Intake,
    vacancies: Arc<Semaphore>,
    /// None unless updates are allowed.
    updates: Option<weights::Updates>,
}

/// An error, as OpenAI's clients read it.
struct Refusal(StatusCode, String);

pub fn serve(arguments: ServeArgs) -> Result<()> {
    let ServeArgs { model, host, port, api_key, max_request, request_timeout, allow_updates, update_wait } = arguments;
    let request_timeout = Duration::from_secs(request_timeout.into());
    let api_key = api_key.or_else(|| std::env::var("TIDEPOOL_API_KEY").ok());
    if api_key.as_ref().is_some_and(|key| key.trim().is_empty()) {
        return Err(input_error!("the API key is empty; give one, or leave out `--api-key` and TIDEPOOL_API_KEY"));
    }
    if allow_updates && api_key.is_none() && !host.is_loopback() {
        return Err(input_error!("anyone who can reach {host} could replace the model; give `--api-key` too"));
    }
    let address = SocketAddr::new(host, port);
    let listener = std::net::TcpListener::bind(address)
        .map_err(|error| input_error!("cannot listen on {address}: {error}; give another `--port` or `--host`"))?;
    if api_key.is_none() && !host.is_loopback() {
        tracing::warn!("anyone who can reach {address} can use the model; `--api-key` keeps them out");
    }
    let (service, running) = model.start()?;
    if allow_updates && service.network.lora.is_some() {
        return Err(input_error!("a push would leave the adapter in place; serve its base model, or a merged export"));
    }
    tracing::info!("the context is {} tokens", service.context);
    let server = Arc::new(Server {
        service,
        model: model.model,
        api_key,
        is_local: host.is_loopback(),
        intake: Intake::new(max_request, request_timeout),
        vacancies: Arc::new(Semaphore::new(MOST_OPEN_COMPLETIONS)),
        updates: allow_updates.then(|| weights::Updates::new(Duration::from_secs(update_wait.into()))),
    });
    let router = Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/chat/completions", post(|server, request| complete(server, Route::Chat, request)))
        .route("/v1/completions", post(|server, request| complete(server, Route::Text, request)))
        .route("/v1/weights", get(weights::describe).put(weights::replace))
        .fallback(async || {
            Refusal(
                StatusCode::NOT_FOUND,
                "the routes are /v1/models, /v1/chat/completions, /v1/completions, /v1/weights and /health".into(),
            )
        })
        .layer(middleware::from_fn_with_state(server.clone(), admit))
        .route("/health", get(async || "ok"))
        // The intake and the route for weights have limits of their own.
        .layer(DefaultBodyLimit::disable())
        .with_state(server);
    super::print_result(&format!("serving at http://{}/v1", listener.local_addr()?));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::spawn(async move {
            if let Err(error) = serve_http(listener, router, request_timeout).await {
                tracing::error!("cannot take connections: {error}");
            }
        });
        tokio::task::spawn_blocking(|| running.join()).await.context("the engine's thread panicked")?
    })
}

async fn admit(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    match &server.api_key {
        Some(key) if !bool::from(text(header::AUTHORIZATION).as_bytes().ct_eq(format!("Bearer {key}").as_bytes())) => {
            return Err(Refusal(StatusCode::UNAUTHORIZED, "the API key is missing or wrong".into()));
        }
        None if server.is_local && !names_loopback(text(header::HOST)) => {
            return Err(Refusal(
                StatusCode::FORBIDDEN,
                "with no API key, this server answers only as localhost".into(),
            ));
        }
        _ => {}
    }
    Ok(next.run(request).await)
}

async fn list_models(State(server): State<Arc<Server>>) -> Response {
    let model = json!({"id": server.model, "object": "model", "created": 0, "owned_by": "tidepool", "max_model_len": server.service.context});
    Json(json!({"object": "list", "data": [model]})).into_response()
}

async fn complete(State(server): State<Arc<Server>>, route: Route, request: Request) -> Result<Response, Refusal> {
    let service = server.service.clone();
    let (order, options) = server.intake.take(request, move |body| body.read(route, &service)).await?;
    let permit = server.vacancies.clone().try_acquire_many_owned((order.prompts.len() * order.count) as u32);
    let permit = permit.map_err(|_| {
        Refusal(StatusCode::TOO_MANY_REQUESTS, "too many completions are waiting; try again later".into())
    })?;
    let reply = Reply::new(&server, options, &order, permit);
    Ok(reply.send(server.service.submit(order)?).await?)
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self(
            if InputError::caused(&error) { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR },
            format!("{error:#}"),
        )
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let kind = if self.0.is_client_error() { "invalid_request_error" } else { "server_error" };
        (self.0, Json(json!({"error": {"message": self.1, "type": kind, "param": null, "code": null}}))).into_response()
    }
}

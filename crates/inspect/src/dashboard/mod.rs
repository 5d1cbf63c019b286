//! `tidepool dashboard`: an embedded page, and read-only routes for it on loopback.

mod answers;
mod page;
mod runs;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tidepool_config::{input_error, redact};

use self::answers::{Question, answer};
use self::runs::Runs;
use crate::{names_loopback, serve_http};

/// Even if some text were taken for markup, it could run nothing and reach nothing.
const POLICY: &str =
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
/// Each may hold a run's whole event log in memory.
const MOST_ANSWERS_AT_ONCE: usize = 4;

/// A server that is listening.
pub struct Dashboard {
    listener: TcpListener,
    runs: Arc<Runs>,
}

impl Dashboard {
    /// Listens on `port`, for the runs that `roots` are or hold.
    pub fn bind(roots: Vec<PathBuf>, port: u16) -> Result<Self> {
        let runs = Arc::new(Runs::under(roots)?);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .map_err(|error| input_error!("cannot listen on port {port}: {error}; give another `--port`"))?;
        Ok(Self { listener, runs })
    }

    /// The address that the dashboard listens on.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Answers until the process ends.
    pub fn serve(self) -> Result<()> {
        let router = page::add_files(Router::new())
            .route("/api/{topic}", get(respond))
            .layer(middleware::from_fn(guard))
            .with_state(self.runs);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(MOST_ANSWERS_AT_ONCE)
            .enable_all()
            .build()?;
        Ok(runtime.block_on(serve_http(self.listener, router, REQUEST_PATIENCE))?)
    }
}

async fn guard(request: Request, next: Next) -> Response {
    if !request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).is_some_and(names_loopback) {
        return (StatusCode::FORBIDDEN, "the dashboard answers only as localhost").into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn respond(
    State(runs): State<Arc<Runs>>,
    Path(topic): Path<String>,
    Query(question): Query<Question>,
) -> Response {
    let answered = tokio::task::spawn_blocking(move || answer(&runs, &topic, &question)).await;
    match answered.map_err(Into::into).flatten() {
        Ok(response) => response,
        Err(error) => (StatusCode::NOT_FOUND, redact(&format!("{error:#}"))).into_response(),
    }
}

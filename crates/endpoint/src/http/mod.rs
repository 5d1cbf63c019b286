//! The routes: OpenAI's for chat, completions and models, and vLLM's for token ids.

mod access;
mod body_reader;
mod error;
mod prompts;
mod reply;
mod request;
mod tokens;
mod tool_choice;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};
use tidepool_config::ByteSize;
use tidepool_inspect::serve_http;
use tokio::sync::Semaphore;

pub use self::access::Access;
use self::body_reader::BodyReader;
pub use self::error::ApiError;
use self::reply::Reply;
use self::request::{Body, Options, Route};
use self::tokens::{GenerateBody, TokenizeBody};
use crate::service::{CompletionRequest, Service};

/// How many completions may be running or waiting. Beyond this, clients are told to try again.
const MOST_OPEN_COMPLETIONS: usize = 4096;
const ROUTES: &str =
    "the routes are /v1/chat/completions, /v1/completions, /v1/models, /inference/v1/generate, /tokenize and /health";

/// What a server answers, and to whom.
pub struct Endpoint {
    /// The name that replies give the model.
    pub model: String,
    /// Whose requests it takes.
    pub access: Access,
    /// The size of the largest request.
    pub max_request: ByteSize,
    /// How long a request's headers may take to arrive, and then its body.
    pub request_timeout: Duration,
    /// Further routes, for the same clients.
    pub more_routes: Router,
}

/// What the routes share.
struct Server {
    model: String,
    access: Access,
    body_reader: BodyReader,
    /// Has a permit for each completion that may be running or waiting.
    open_completions: Arc<Semaphore>,
}

impl Endpoint {
    /// Answers on `listener` for as long as it is polled.
    pub async fn serve(self, listener: TcpListener) {
        let request_timeout = self.request_timeout;
        if let Err(error) = serve_http(listener, self.into_router(), request_timeout).await {
            tracing::error!("cannot take connections: {error}");
        }
    }

    fn into_router(self) -> Router {
        // Each episode has limits of its own, and must not be refused for what the others ask.
        let has_episodes = matches!(self.access, Access::Episodes(_));
        let most_open = if has_episodes { Semaphore::MAX_PERMITS } else { MOST_OPEN_COMPLETIONS };
        let server = Arc::new(Server {
            model: self.model,
            access: self.access,
            body_reader: BodyReader::new(self.max_request, self.request_timeout),
            open_completions: Arc::new(Semaphore::new(most_open)),
        });
        let completing = |route| post(move |server, service, request| complete(server, service, route, request));
        Router::new()
            .route("/v1/models", get(list_models))
            .route("/v1/models/{*id}", get(show_model))
            .route("/v1/chat/completions", completing(Route::Chat))
            .route("/v1/completions", completing(Route::Text))
            .route("/inference/v1/generate", post(generate))
            .route("/tokenize", post(tokenize))
            .with_state(server.clone())
            .merge(self.more_routes)
            .fallback(async || ApiError(StatusCode::NOT_FOUND, ROUTES.into()))
            .layer(middleware::from_fn_with_state(server, admit))
            .route("/health", get(async || "ok"))
            // Each route that takes a body has a limit of its own.
            .layer(DefaultBodyLimit::disable())
    }
}

impl Server {
    fn describe_model(&self, service: &Service) -> Value {
        json!({"id": self.model, "object": "model", "created": 0, "owned_by": "tidepool", "max_model_len": service.context})
    }

    async fn answer(
        &self,
        service: &Service,
        request: CompletionRequest,
        options: Options,
    ) -> Result<Response, ApiError> {
        let count = request.prompts.len() * request.count;
        let permit = self.open_completions.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            ApiError(StatusCode::TOO_MANY_REQUESTS, "too many completions are waiting; try again later".into())
        })?;
        let reply = Reply::new(&self.model, service, options, &request, permit);
        Ok(reply.send(service.submit(request)?).await?)
    }
}

/// Lets a request through if it may use the endpoint, and attaches its service.
async fn admit(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Result<Response, ApiError> {
    let service = server.access.admit(request.headers())?;
    request.extensions_mut().insert(service);
    Ok(next.run(request).await)
}

async fn list_models(State(server): State<Arc<Server>>, Extension(service): Extension<Service>) -> Json<Value> {
    Json(json!({"object": "list", "data": [server.describe_model(&service)]}))
}

async fn show_model(
    State(server): State<Arc<Server>>,
    Extension(service): Extension<Service>,
    Path(id): Path<String>,
) -> Result<Json<Value>, ApiError> {
    if id != server.model {
        return Err(ApiError(StatusCode::NOT_FOUND, format!("the only model is {:?}", server.model)));
    }
    Ok(Json(server.describe_model(&service)))
}

async fn complete(
    State(server): State<Arc<Server>>,
    Extension(service): Extension<Service>,
    route: Route,
    request: Request,
) -> Result<Response, ApiError> {
    let reader = service.clone();
    let (request, options) = server.body_reader.take(request, move |body: Body| body.read(route, &reader)).await?;
    server.answer(&service, request, options).await
}

async fn generate(
    State(server): State<Arc<Server>>,
    Extension(service): Extension<Service>,
    request: Request,
) -> Result<Response, ApiError> {
    let reader = service.clone();
    let (request, options) = server.body_reader.take(request, move |body: GenerateBody| body.read(&reader)).await?;
    server.answer(&service, request, options).await
}

async fn tokenize(
    State(server): State<Arc<Server>>,
    Extension(service): Extension<Service>,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    server.body_reader.take(request, move |body: TokenizeBody| body.answer(&service)).await.map(Json)
}

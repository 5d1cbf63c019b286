//! `/v1/weights`. A push goes to a temporary file first, so one that is cut short or wrong changes nothing.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use tch::Kind;
use tempfile::NamedTempFile;
use tidepool_checkpoint::Dtype;
use tidepool_config::input_error;
use tidepool_endpoint::ApiError;
use tidepool_servers::ServedWeights;
use tokio::sync::Mutex;
use tokio_stream::StreamExt;

use crate::service::{ServedModel, WeightUpdate};

const MOST_HEADER_BYTES: u64 = 16 << 20;
/// A client that stalls must not keep the next push out for ever.
const MOST_SILENCE: Duration = Duration::from_secs(120);

/// What the routes share.
struct Updates {
    model: ServedModel,
    /// The version of the weights that are served.
    version: AtomicU64,
    /// Held during a push, so that pushes take turns.
    turn: Mutex<()>,
    /// How long a push waits for the completions in progress.
    patience: Duration,
}

#[derive(Deserialize)]
struct VersionQuery {
    version: Option<u64>,
}

/// The routes for the weights of `model`. With no `patience` for a push, they only refuse.
pub(crate) fn routes(model: ServedModel, patience: Option<Duration>) -> Router {
    let Some(patience) = patience else {
        let refuse = async || {
            ApiError(StatusCode::FORBIDDEN, "this server takes no weights; start it with `--allow-updates`".into())
        };
        return Router::new().route("/v1/weights", get(refuse).put(refuse));
    };
    let updates = Updates { model, version: AtomicU64::new(0), turn: Mutex::new(()), patience };
    Router::new().route("/v1/weights", get(describe).put(replace)).with_state(Arc::new(updates))
}

async fn describe(State(updates): State<Arc<Updates>>) -> Json<ServedWeights> {
    let network = &updates.model.network;
    Json(ServedWeights {
        version: updates.version.load(Ordering::Relaxed),
        dtype: if network.kind == Kind::BFloat16 { Dtype::BF16 } else { Dtype::F32 },
        tensors: network.architecture.parameters().map(|parameter| (parameter.name, parameter.shape)).collect(),
    })
}

async fn replace(
    State(updates): State<Arc<Updates>>,
    Query(query): Query<VersionQuery>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    // The push runs in a task of its own, so that a client that leaves cannot come between the weights and their
    // version.
    let task = tokio::spawn(async move {
        let _turn = updates.turn.lock().await;
        take_push(&updates.model, body, updates.patience).await?;
        let version = query.version.unwrap_or(updates.version.load(Ordering::Relaxed).saturating_add(1));
        updates.version.store(version, Ordering::Relaxed);
        tracing::info!("the weights are now version {version}");
        Ok(StatusCode::NO_CONTENT)
    });
    task.await.map_err(anyhow::Error::from)?
}

async fn take_push(model: &ServedModel, body: Body, patience: Duration) -> Result<()> {
    let network = model.network.clone();
    let mut room = network.architecture.parameter_count() * size_of::<f32>() as u64 + MOST_HEADER_BYTES;
    let mut file = NamedTempFile::new().context("cannot make a temporary file; check TMPDIR")?;
    let mut chunks = body.into_data_stream();
    while let Some(chunk) =
        tokio::time::timeout(MOST_SILENCE, chunks.next()).await.map_err(|_| input_error!("the push has stalled"))?
    {
        let chunk = chunk.map_err(|_| input_error!("the push was cut short"))?;
        room = room.checked_sub(chunk.len() as u64).ok_or_else(|| input_error!("the push is larger than the model"))?;
        file.write_all(&chunk).context("cannot write a temporary file; check TMPDIR")?;
    }
    let (done, mut is_done) = tokio::sync::mpsc::unbounded_channel();
    let update = tokio::task::spawn_blocking(move || {
        tidepool_torch::catch(|| WeightUpdate::check(file.path(), &network, patience, done))
    })
    .await??;
    model.weight_updates.send(update).ok().context("the engine has stopped")?;
    is_done.recv().await.context("the engine has stopped")
}

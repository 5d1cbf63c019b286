//! Takes in the bodies of requests, within bounds on their time and on the memory that they take together.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use tidepool_config::ByteSize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_stream::StreamExt;

use super::error::ApiError;

/// What the bodies that are arriving, or waiting to be read, may take together.
const MOST_HELD_BYTES: usize = 256 << 20;
/// Parsing and tokenising a body takes many times its size.
const MOST_READERS: usize = 2;

pub(super) struct BodyReader {
    max_request: ByteSize,
    patience: Duration,
    /// One permit for each byte.
    room: Arc<Semaphore>,
    readers: Arc<Semaphore>,
}

impl BodyReader {
    /// A body may have up to `max_request`, and has to arrive within `patience`.
    pub fn new(max_request: ByteSize, patience: Duration) -> Self {
        let room = MOST_HELD_BYTES.max(max_request.0 as usize).min(Semaphore::MAX_PERMITS);
        Self {
            max_request,
            patience,
            room: Arc::new(Semaphore::new(room)),
            readers: Arc::new(Semaphore::new(MOST_READERS)),
        }
    }

    /// Gives the body of `request` to `read`, on a thread where tokenising a long prompt holds up no stream.
    pub async fn take<B: DeserializeOwned + Send + 'static, T: Send + 'static>(
        &self,
        request: Request,
        read: impl FnOnce(B) -> Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (head, body) = request.into_parts();
        let (bytes, _room) = tokio::time::timeout(self.patience, self.receive(body)).await.map_err(|_| {
            let message = format!(
                "the request has not arrived in {:?}, which is the limit (in `serve`, `--request-timeout`)",
                self.patience
            );
            ApiError(StatusCode::REQUEST_TIMEOUT, message)
        })??;
        let reader = self.readers.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
        let parsed = Json::<B>::from_request(Request::from_parts(head, bytes.into()), &()).await;
        let Json(body) = parsed.map_err(|rejection| match rejection.status() {
            StatusCode::UNPROCESSABLE_ENTITY => ApiError(StatusCode::BAD_REQUEST, rejection.body_text()),
            status => ApiError(status, rejection.body_text()),
        })?;
        let reading = tokio::task::spawn_blocking(move || {
            // The thread goes on if the client leaves, so it is the one to hold the permit.
            let _reader = reader;
            read(body)
        });
        Ok(reading.await.map_err(anyhow::Error::from)??)
    }

    /// The bytes of `body`, and the room that they take. Only what has arrived counts, so a stalled client takes
    /// little.
    async fn receive(&self, body: axum::body::Body) -> Result<(Vec<u8>, OwnedSemaphorePermit), ApiError> {
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        let mut room = self.reserve(0)?;
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| ApiError(StatusCode::BAD_REQUEST, "the request was cut short".into()))?;
            if (bytes.len() + chunk.len()) as u64 > self.max_request.0 {
                let message =
                    format!("the request is over the limit of {} (in `serve`, `--max-request`)", self.max_request);
                return Err(ApiError(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            room.merge(self.reserve(chunk.len())?);
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, room))
    }

    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let permit = self.room.clone().try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        permit.map_err(|_| {
            ApiError(StatusCode::TOO_MANY_REQUESTS, "too many requests are arriving; try again later".into())
        })
    }
}

//! What the routes of a server share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore};

use super::body_reader::BodyReader;
use crate::service::Service;

pub(super) struct ServerState {
    pub service: Service,
    /// The name that replies give the model.
    pub model: String,
    pub api_key: Option<String>,
    /// Whether the server listens on loopback only.
    pub is_local: bool,
    pub body_reader: BodyReader,
    /// Has a permit for each completion that may be running or waiting.
    pub open_completions: Arc<Semaphore>,
    /// `None` unless clients may replace the weights.
    pub updates: Option<Updates>,
}

/// The state of `/v1/weights`.
pub(super) struct Updates {
    /// The version of the weights that are served.
    pub version: AtomicU64,
    /// Held during a push, so that pushes take turns.
    pub turn: Mutex<()>,
    /// How long a push waits for the completions in progress.
    pub patience: Duration,
}

impl Updates {
    pub fn new(patience: Duration) -> Self {
        Self { version: AtomicU64::new(0), turn: Mutex::new(()), patience }
    }
}

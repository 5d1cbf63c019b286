//! The vLLM servers that generate for a run.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// vLLM servers, which generate in place of the built-in engine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Vllm {
    /// One for each replica.
    pub urls: Vec<String>,
    /// Where weights are left for the servers, which must see it at the same path. `None` is the run folder.
    pub folder: Option<PathBuf>,
    /// The variable that holds a bearer token, which so stays out of `config.ron`.
    pub api_key_env: Option<String>,
    /// How long one request may take.
    pub timeout_s: f64,
    /// For how long a request is retried, before the run saves and stops.
    pub patience_s: f64,
    /// The most requests that one server has at once.
    pub concurrency: usize,
    /// How far a server's log-probabilities may be from the trainer's, on average. `None` suits the two precisions.
    pub tolerance: Option<f64>,
}

impl Default for Vllm {
    fn default() -> Self {
        Self {
            urls: Vec::new(),
            folder: None,
            api_key_env: None,
            timeout_s: 600.0,
            patience_s: 300.0,
            concurrency: 128,
            tolerance: None,
        }
    }
}

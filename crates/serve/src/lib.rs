//! Keeps one model generating: a [`ServedModel`], and an [`HttpServer`] that puts the endpoint's routes before it.

mod server;
mod service;
mod weights;

pub use server::{HttpServer, ServerSettings};
pub use service::{EngineThread, ServedModel};
pub use tidepool_endpoint::{CompletionRequest, Delta};

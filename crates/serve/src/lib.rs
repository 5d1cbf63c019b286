//! Completes prompts with one model: a [`Service`] that generates, and an [`HttpServer`] with OpenAI's routes before
//! it.

mod http;
mod service;

pub use http::{HttpServer, ServerSettings};
pub use service::{Choices, CompletionRequest, Delta, EngineThread, Service};

//! OpenAI's routes before an engine. `tidepool serve` and a run that trains an agent share all of it.
//!
//! A [`Service`] checks requests, and queues their completions for whoever drives an engine. An [`Endpoint`] puts the
//! HTTP routes before one. In training, each episode has a service and a key of its own, and its calls are recorded.

mod choices;
mod episode;
mod http;
mod service;

pub use choices::{Choices, Delta};
pub use episode::{Call, EpisodeCalls, EpisodeEndpoint, EpisodeKey, EpisodeRules};
pub use http::{Access, ApiError, Endpoint};
pub use service::{CompletionRequest, Prompt, QueuedCompletion, Service};

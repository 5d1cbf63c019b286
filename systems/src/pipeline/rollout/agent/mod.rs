//! Has an agent play a round's episodes. It calls the run's own engine through an endpoint on loopback.

mod clock;
mod lineup;
mod play;
mod sequences;

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use tidepool_api::config;
use tidepool_api::data::{Agent, Tokenizer};
use tidepool_api::endpoint::EpisodeEndpoint;

/// An agent, with the limits of its episodes and what its endpoint says of the policy.
pub struct AgentRunner {
    /// What plays the episodes.
    pub agent: Arc<dyn Agent>,
    /// The limits on an episode.
    pub settings: config::Agent,
    /// The policy's tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// The policy's name.
    pub model: String,
    /// The longest prompt of a call, with its completion.
    pub context: usize,
    /// The ids that the policy embeds are below this.
    pub vocabulary: usize,
    /// The system message for a conversation that has none.
    pub system_prompt: Option<String>,
    /// The temperature at which the trainer takes log-probabilities, unless a sample has its own.
    pub training_temperature: f64,
    /// Whether an engine of its own generates, which has been checked only for the run's sampling.
    pub has_fixed_sampling: bool,
    /// The server, once a round has been played. A plan plays none.
    pub endpoint: OnceLock<EpisodeEndpoint>,
}

impl AgentRunner {
    fn endpoint(&self) -> Result<&EpisodeEndpoint> {
        if let Some(endpoint) = self.endpoint.get() {
            return Ok(endpoint);
        }
        let endpoint = EpisodeEndpoint::start(self.model.clone())?;
        Ok(self.endpoint.get_or_init(|| endpoint))
    }
}

//! What a run needs of its generation engine.

use std::sync::Arc;

use tidepool_model::Network;
use tidepool_rollout::Sampling;
use tidepool_rollout::updates::{Metadata, TensorSpec};

/// The model that an engine must hold, and how it must be able to sample.
#[non_exhaustive]
pub struct EngineRequirements<'a> {
    /// The policy's hub id or folder.
    pub model: &'a str,
    /// How the completions that are trained on are sampled. It is `None` if the engine only gets weights.
    pub sampling: Option<&'a Sampling>,
    /// The most tokens that a prompt and its completion have together.
    pub longest_sequence: usize,
    pub(crate) network: &'a Arc<Network>,
}

impl<'a> EngineRequirements<'a> {
    /// The requirements of an engine that only gets weights. `network` is the whole policy, not one rank's part.
    #[doc(hidden)]
    pub fn new(model: &'a str, network: &'a Arc<Network>) -> Self {
        Self { model, sampling: None, longest_sequence: 0, network }
    }

    /// The tensors of each push. Any LoRA adapter is merged into them.
    pub fn tensors(&self) -> Metadata {
        tensors_of(self.network)
    }

    /// The policy's `config.json`, with the run's overrides applied.
    pub fn config_json(&self) -> Vec<u8> {
        let (_name, json) = self.network.architecture.config_file(self.network.kind);
        json
    }

    /// The number of ids that may be sampled. A model's output head may have more rows, which are padding.
    pub fn vocabulary_size(&self) -> usize {
        self.network.vocabulary as usize
    }
}

/// The tensors of `network`, in the type that it computes in.
pub(crate) fn tensors_of(network: &Network) -> Metadata {
    let parameters = network.architecture.parameters();
    parameters.map(|parameter| (parameter.name, TensorSpec::new(network.kind, parameter.shape))).collect()
}

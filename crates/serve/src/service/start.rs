//! Starts a service's world, and gives the handle through which it is reached.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bevy_app::App;
use crossbeam_channel::Sender;
use tidepool_config::input_error;
use tidepool_endpoint::Service;
use tidepool_launch::{InferenceModel, plugins_for_serving};
use tidepool_model::{Blueprint, Network};
use tidepool_rollout::Sampling;

use super::driver::Driver;
use super::limits::ServiceLimits;
use super::plugin::ServingPlugin;
use super::weight_update::WeightUpdate;

/// A model that is loaded. It stays so until every copy of its service is dropped.
#[non_exhaustive]
pub struct ServedModel {
    /// The way to ask it for completions.
    pub service: Service,
    pub(crate) network: Arc<Network>,
    pub(crate) weight_updates: Sender<WeightUpdate>,
}

/// The thread that runs a service's world.
pub struct EngineThread(std::thread::JoinHandle<Result<()>>);

impl EngineThread {
    /// Waits for the world to end, which it does when the service is dropped or on an error.
    pub fn join(self) -> Result<()> {
        self.0.join().ok().context("the engine's thread panicked")?
    }
}

impl ServedModel {
    /// Fails if the weights of `model` could not be replaced, which takes them all on the device as plain numbers.
    pub fn require_updatable(model: &InferenceModel, max_context: Option<usize>) -> Result<()> {
        if model.network().weight_format.is_some() {
            Err(input_error!("`--allow-updates` cannot replace quantised weights; use `--quantization off`"))
        } else if ServiceLimits::fit(model.network(), model.budget_bytes(), max_context)?.engine.memory_bytes.is_some()
        {
            Err(input_error!("`--allow-updates` needs room for all the weights; raise `--memory`"))
        } else {
            Ok(())
        }
    }

    /// Loads `model`, and returns once it can generate. With no `max_context`, sequences are as long as will fit.
    pub fn start(model: InferenceModel, max_context: Option<usize>) -> Result<(Self, EngineThread)> {
        let tokenizer = model.tokenizer()?;
        let network = model.network().clone();
        let limits = ServiceLimits::fit(&network, model.budget_bytes(), max_context)?;
        let (completions, waiting_completions) = crossbeam_channel::unbounded();
        let (weight_updates, waiting_updates) = crossbeam_channel::unbounded();
        let (ready, is_ready) = crossbeam_channel::bounded(1);
        let plugin = ServingPlugin {
            blueprint: Blueprint {
                network: network.clone(),
                weight_source: Arc::new(model.open_weights()?),
                mesh: Arc::default(),
            },
            limits,
            driver: Arc::new(Driver::new(waiting_completions, waiting_updates)),
            ready,
        };
        let sampling = Sampling {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            max_new_tokens: limits.context,
            stop_ids: [tokenizer.end_of_sequence_ids(), &model.run().rollout.stop_token_ids].concat(),
            stop_strings: model.stop_strings(),
            alternatives: 0,
        };
        let service = Service {
            tokenizer,
            context: limits.context,
            vocabulary: network.architecture.outline.vocab_size as usize,
            system_prompt: model.run().data.system_prompt.clone(),
            sampling,
            completions,
            episode: None,
        };

        let run_world = move || tidepool_world::run(App::new().add_plugins(plugins_for_serving(&model).add(plugin)));
        let thread = std::thread::Builder::new().name("world".into()).spawn(run_world);
        let engine = EngineThread(thread.context("cannot start a thread")?);
        if is_ready.recv().is_err() {
            engine.join()?;
            bail!("the engine ended before it was ready");
        }
        Ok((Self { service, network, weight_updates }, engine))
    }
}

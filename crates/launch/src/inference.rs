//! One model on its own, with no algorithm and no data, as `generate`, `serve` and `push` need it.

use std::sync::Arc;

use anyhow::Result;
use tidepool_collective::Rank;
use tidepool_config::Run;
use tidepool_model::{Network, WeightSource};
use tidepool_rollout::StopStrings;
use tidepool_tokenizer::Tokenizer;

use crate::hardware::{Hardware, Target};
use crate::inputs::Task;
use crate::library::Library;
use crate::models::{Images, Models};

/// The policy of a config, resolved for a device of this machine. It cannot be changed.
pub struct InferenceModel {
    run: Run,
    hardware: Hardware,
    models: Models,
}

impl InferenceModel {
    /// Finds the device and the policy of `run`. No weight is loaded.
    pub fn resolve(mut run: Run, library: &Library) -> Result<Self> {
        let asked_precision = run.policy.precision;
        let mut hardware = Hardware::find(&mut run, Target::Here(Rank::default()))?;
        let models = hardware.open_models(&mut run, asked_precision, |run, hardware| {
            Models::of_policy(run, Task::Evaluate, hardware, library, Vec::new(), Images::Perhaps)
        })?;
        models.require_trained_bases()?;
        Ok(Self { run, hardware, models })
    }

    /// The config, with the device and the precision filled in.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// What the model computes.
    pub fn network(&self) -> &Arc<Network> {
        &self.models.policy.network
    }

    /// The most that tensors may take on the device.
    pub fn budget_bytes(&self) -> u64 {
        self.hardware.budget.device_bytes
    }

    /// The model's tokenizer, or the error that says what is missing.
    pub fn tokenizer(&self) -> Result<Arc<Tokenizer>> {
        self.models.require_tokenizer()
    }

    /// What ends a completion at the config's `rollout.stop`, if that has any strings.
    pub fn stop_strings(&self) -> Option<StopStrings> {
        self.models.stop_strings(&self.run.rollout.stop)
    }

    /// Opens and checks the model's weight files, downloading them if need be.
    pub fn open_weights(&self) -> Result<WeightSource> {
        self.models.policy.open_weights(self.run.seed)
    }

    pub(crate) fn hardware(&self) -> &Hardware {
        &self.hardware
    }
}

//! Replaces a service's weights, from a file that has been checked to the last number.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tch::{Device, Tensor};
use tidepool_config::input_error;
use tidepool_device::StageContext;
use tidepool_model::{Model, Network, Parameter, WeightFiles};
use tidepool_world::{Access, Retry, Stage};
use tokio::sync::mpsc::UnboundedSender;

/// New weights for a service, in a file that has been checked.
#[derive(Clone)]
pub struct WeightUpdate {
    files: Arc<WeightFiles>,
    /// How long they wait for the completions in progress to end.
    pub(super) patience: Duration,
    /// Is told once the weights are in place.
    done: UnboundedSender<()>,
}

pub(super) struct ReplaceWeights(WeightUpdate, Model);

impl WeightUpdate {
    /// Fails unless the safetensors file at `path` holds every parameter of `network`, finite, and nothing else.
    pub fn check(path: &Path, network: &Network, patience: Duration, done: UnboundedSender<()>) -> Result<Self> {
        const FIX: &str = "a push holds the whole of the model that is served";
        let files =
            WeightFiles::open(&[path.into()]).map_err(|_| input_error!("the body is not a whole safetensors file"))?;
        for Parameter { name, shape, .. } in network.architecture.parameters() {
            files.require(&name, &shape, FIX)?;
            let values = Tensor::empty(shape, (network.kind, Device::Cpu));
            files.read_into(&name, &values)?;
            if values.isfinite().all().int64_value(&[]) == 0 {
                return Err(input_error!("`{name}` is not finite"));
            }
        }
        if files.names().count() > network.architecture.parameters().count() {
            return Err(input_error!("it has tensors that the model does not; {FIX}"));
        }
        Ok(Self { files: Arc::new(files), patience, done })
    }

    pub(super) fn stage(&self, model: &Model) -> Stage {
        Stage::new(ReplaceWeights(self.clone(), model.clone()))
            .needs(Access::Write, model.weights.entities())
            .costs(0, WeightFiles::scratch_bytes(model.network.architecture.parameter_count()))
            .retry(Retry::Always)
    }
}

pub(super) fn replace_weights(
    ReplaceWeights(update, model): &ReplaceWeights,
    context: &mut StageContext<'_>,
) -> Result<()> {
    for (shard, resource) in model.weights.iter() {
        let buffer = context.tensor_mut(resource)?;
        let parameters = &model.network.layout(shard).parameters;
        parameters.iter().try_for_each(|parameter| update.files.read_parameter(parameter, &parameter.view(&buffer)))?;
    }
    let _ = update.done.send(());
    Ok(())
}

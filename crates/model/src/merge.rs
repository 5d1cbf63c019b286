//! Adds adapters to the weights that they adapt.

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_device::StageContext;

use crate::lora::{DOWN, PEFT_PREFIX, UP};
use crate::{Lora, Model, Parameter, Shard, WeightSource};

impl WeightSource {
    /// The stored `parameter` in f32, with its adapter added if `lora` gives it one.
    pub fn read_merged(&self, parameter: &Parameter, lora: Option<&Lora>) -> Result<Tensor> {
        let read = |name: String, shape: &[i64]| {
            let mut tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
            self.fill(&Parameter::alone(name, shape), &mut tensor).map(|()| tensor)
        };
        let mut weight = read(parameter.name.clone(), &parameter.shape)?;
        if let Some((lora, module)) = lora.zip(parameter.name.strip_suffix(".weight"))
            && lora.modules.contains(module)
        {
            let down = read(format!("{PEFT_PREFIX}{module}.{DOWN}"), &[lora.rank as i64, parameter.shape[1]])?;
            let up = read(format!("{PEFT_PREFIX}{module}.{UP}"), &[parameter.shape[0], lora.rank as i64])?;
            weight += (up * lora.scale()).mm(&down);
        }
        Ok(weight)
    }
}

impl Model {
    /// The base model's parameters in `shard`. One that has an adapter is a copy, with that added.
    pub fn merged(&self, shard: Shard, context: &StageContext<'_>) -> Result<Vec<Tensor>> {
        let (weights, adapters) =
            (context.tensor(self.weights.get(shard))?, self.adapters.as_ref().and_then(|all| all.find(shard)));
        let adapters = adapters.map(|resource| context.tensor(resource)).transpose()?;
        let factor = |module: &str, suffix: &str| {
            let (name, layout) = (format!("{PEFT_PREFIX}{module}.{suffix}"), self.network.trained_layout(shard));
            Some(layout.parameters.iter().find(|parameter| parameter.name == name)?.view(adapters.as_ref()?))
        };
        let merge = |parameter: &Parameter| {
            let (module, weight) = (parameter.name.strip_suffix(".weight")?, parameter.view(&weights));
            let change = (factor(module, UP)? * self.network.lora.as_ref()?.scale()).mm(&factor(module, DOWN)?);
            Some((change + &weight).to_kind(weight.kind()))
        };
        let parameters = self.network.layout(shard).parameters.iter();
        Ok(parameters.map(|parameter| merge(parameter).unwrap_or_else(|| parameter.view(&weights))).collect())
    }
}

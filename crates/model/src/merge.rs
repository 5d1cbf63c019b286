//! Adds adapters to the weights that they adapt.

use std::collections::HashSet;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_device::StageContext;
use tidepool_nn::{Network, Parameter, Shard};

use crate::load::WeightSource;
use crate::model::Model;

impl WeightSource {
    /// Each of the stored `parameters` in f32, as `network` computes with it: rounded if it is quantised,
    /// and with any adapter added.
    pub fn read_merged(
        &self,
        parameters: impl IntoIterator<Item = Parameter>,
        network: Option<&Network>,
    ) -> impl Iterator<Item = Result<Tensor>> {
        let lora = network.and_then(|network| network.lora.as_ref());
        let quantised = network.into_iter().flat_map(Network::quantised_parameters);
        let quantised_names: HashSet<_> = quantised.map(|parameter| &parameter.name).collect();
        // Hundreds of experts in a row have one adapter, which is read once for them all.
        let mut last_adapter: Option<(String, Tensor, Tensor)> = None;
        parameters.into_iter().map(move |parameter| {
            let mut weight = match network.and_then(|network| network.weight_format) {
                Some(format) if quantised_names.contains(&parameter.name) => self.read_rounded(&parameter, format)?,
                _ => self.read(&parameter)?,
            };
            if let Some(lora) = lora
                && let Some([down, up]) = lora.factors(&parameter)
            {
                let (_, down, up) = match &mut last_adapter {
                    Some(adapter) if adapter.0 == down.name => adapter,
                    other => other.insert((down.name.clone(), self.read(&down)?, self.read(&up)?)),
                };
                weight += lora.change(&parameter, down, up);
            }
            Ok(weight)
        })
    }

    fn read(&self, parameter: &Parameter) -> Result<Tensor> {
        let mut tensor = Tensor::empty(&parameter.shape, (Kind::Float, Device::Cpu));
        self.fill(parameter, &mut tensor)?;
        Ok(tensor)
    }
}

impl Model {
    /// The base model's parameters in `shard`. One that has an adapter is a copy, with that added. None of them
    /// may be quantised.
    pub fn merged(&self, shard: Shard, context: &StageContext<'_>) -> Result<Vec<Tensor>> {
        let weights = context.tensor(self.weights.get(shard))?;
        let adapters = self.adapters.as_ref().and_then(|adapters| adapters.find(shard));
        let adapters = adapters.map(|resource| context.tensor(resource)).transpose()?;
        let trained = &self.network.trained_layout(shard).parameters;
        let view =
            |factor: &Parameter| Some(trained.iter().find(|one| one.name == factor.name)?.view(adapters.as_ref()?));
        let change_of = |parameter: &Parameter| {
            let lora = self.network.lora.as_ref()?;
            let [down, up] = lora.factors(parameter)?;
            Some(lora.change(parameter, &view(&down)?, &view(&up)?))
        };
        let merge = |parameter: &Parameter| {
            let weight = parameter.view(&weights);
            match change_of(parameter) {
                Some(change) => (change + &weight).to_kind(weight.kind()),
                None => weight,
            }
        };
        Ok(self.network.layout(shard).parameters.iter().map(merge).collect())
    }
}

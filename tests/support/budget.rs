//! Trials under a memory budget.

use std::fs;

use serde_json::{Map, Value, json};
use tch::{Device, Kind, Tensor};
use tidepool::Plan;

use super::{Trial, read_json};

impl Trial {
    /// A model with 8 MB of weights, so that they are more than the kernels' workspaces.
    pub fn mid_sized() -> Self {
        let trial = Self::of_copy("qwen2");
        let mut config: Map<String, Value> = read_json(trial.path("model/config.json"));
        let larger = json!({"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8, "num_key_value_heads": 2, "layer_types": null});
        config.extend(larger.as_object().unwrap().clone());
        fs::write(trial.path("model/config.json"), serde_json::to_vec(&config).unwrap()).unwrap();
        let architecture = super::architecture(&config.into(), &Map::new()).unwrap();
        let tensors = architecture.parameters().map(|parameter| {
            let count = Tensor::arange(parameter.elements(), (Kind::Double, Device::Cpu)) + parameter.offset;
            let values = (count.square() * 0.7).sin() * 0.1 + f64::from(parameter.name.ends_with("norm.weight"));
            (parameter.name, values.view(&parameter.shape[..]).to_kind(Kind::Float))
        });
        Tensor::write_safetensors(&tensors.collect::<Vec<_>>(), trial.path("model/model.safetensors")).unwrap();
        trial
    }
}

pub fn plan(trial: &Trial) -> Plan {
    Plan::new(&trial.config(), None).unwrap()
}

pub fn with_budget(trial: Trial, bytes: u64) -> Trial {
    trial.set(format!("devices.memory={bytes}B"))
}

pub fn with_least_budget(trial: Trial) -> Trial {
    let least = plan(&trial).least_budget_bytes();
    with_budget(trial, least)
}

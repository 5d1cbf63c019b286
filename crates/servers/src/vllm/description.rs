//! What a server says of itself.

use serde_json::{Value, json};
use tidepool_model::Architecture;

use super::link::{Fault, Link, quote};
use super::module_tree::ModuleTree;

/// Any of these may be missing, since most are vLLM's internals.
#[derive(Debug)]
pub(super) struct Description {
    model: String,
    pub max_tokens: Option<u64>,
    pub modules: ModuleTree,
    quantization: Option<String>,
    /// Such as `float32` or `bfloat16`.
    pub dtype: Option<String>,
    /// On a CPU, vLLM's engine dies if it has to take the prompt of a seeded request in chunks.
    pub takes_seeds: bool,
}

impl Description {
    pub fn of(link: &Link) -> Result<Self, Fault> {
        let if_given = |reply: Result<Value, Fault>| match reply {
            Err(Fault::BadReply(_) | Fault::NoRoute(_)) => Ok(Value::Null),
            other => other,
        };
        let models: Value = link.get("v1/models")?;
        let info = if_given(link.get("server_info?config_format=json"))?;
        let workers = if_given(link.post("collective_rpc", &json!({"method": "get_model_inspection"})))?;
        let (card, settings) = (&models["data"][0], &info["vllm_config"]["model_config"]);
        Ok(Self {
            model: quote(card["id"].as_str().unwrap_or("a model")),
            max_tokens: card["max_model_len"].as_u64(),
            modules: ModuleTree(workers["results"][0].as_str().unwrap_or_default().into()),
            quantization: settings["quantization"].as_str().map(quote),
            dtype: settings["dtype"].as_str().map(|name| name.trim_start_matches("torch.").into()),
            takes_seeds: info["vllm_config"]["device_config"]["device"].as_str().is_some_and(|kind| kind != "cpu"),
        })
    }

    /// Why it cannot take the weights of `ours`, if that can be told.
    pub fn mismatch(&self, ours: &Architecture) -> Option<String> {
        let model = &self.model;
        match &self.quantization {
            Some(method) => {
                Some(format!("holds {model} quantized by {method}, so it would not sample from the policy"))
            }
            None => self.modules.difference(ours).map(|how| format!("holds another model, {model}, whose {how}")),
        }
    }
}

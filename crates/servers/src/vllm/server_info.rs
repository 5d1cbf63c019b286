//! What a server says of itself.
//! No route gives its model's shape, so only the probe shows whether that is the policy's.

use serde_json::Value;

use super::http::{HttpClient, RequestError, quote};

/// A server's settings. Any of them may be missing, since most are vLLM's internals.
#[derive(Debug)]
pub(super) struct ServerInfo {
    /// The name that it serves its model under.
    pub model: String,
    /// The longest sequence that it takes.
    pub max_tokens: Option<u64>,
    /// The method by which its weights are quantized, if they are.
    pub quantization: Option<String>,
    /// The type that it computes in, such as `float32` or `bfloat16`.
    pub dtype: Option<String>,
    /// Among how many devices it splits each tensor.
    pub tensor_parallel_size: usize,
    /// Whether a request may have a seed. On a CPU, vLLM's engine dies if it has to take a seeded prompt in chunks.
    pub takes_seeds: bool,
}

impl ServerInfo {
    pub fn fetch(http: &HttpClient) -> Result<Self, RequestError> {
        let models: Value = http.get("v1/models")?;
        let card = &models["data"][0];
        let info = match http.get("server_info?config_format=json") {
            Err(RequestError::BadReply(_) | RequestError::NoRoute(_)) => Value::Null,
            reply => reply?,
        };
        let config = &info["vllm_config"];
        Ok(Self {
            model: quote(card["id"].as_str().unwrap_or("a model")),
            max_tokens: card["max_model_len"].as_u64(),
            quantization: config["model_config"]["quantization"].as_str().map(quote),
            dtype: config["model_config"]["dtype"].as_str().map(|name| name.trim_start_matches("torch.").into()),
            tensor_parallel_size: config["parallel_config"]["tensor_parallel_size"].as_u64().unwrap_or(1) as usize,
            takes_seeds: config["device_config"]["device"].as_str().is_some_and(|kind| kind != "cpu"),
        })
    }
}

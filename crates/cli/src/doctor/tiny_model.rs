//! A random model that is small enough to train in a moment, written as a Hugging Face folder.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};
use tch::Tensor;
use tidepool_config::{Purpose, RandomKey};
use tidepool_launch::Library;
use tidepool_model::Output;

/// Writes the model to `folder`. Its tokenizer has a token for each printable ASCII character, and then one that ends a
/// sequence.
pub fn write(folder: &Path, library: &Library) -> Result<()> {
    let tokens = (' '..='~').map(String::from).chain(["</s>".into()]);
    let vocabulary: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, id.into())).collect();
    let config = json!({
        "model_type": "qwen3", "vocab_size": vocabulary.len(), "eos_token_id": vocabulary.len() - 1,
        "tie_word_embeddings": true,
        "num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 384,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    });
    let tokenizer = json!({
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": {"type": "Fuse"},
    });
    fs::create_dir_all(folder)?;
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;

    let architecture = library.families.parse(Output::Tokens, &config, &Map::new())?;
    let parameters = architecture.parameters();
    let tensors = parameters.zip(0..).map(|(parameter, index)| {
        let key = RandomKey::new(index, Purpose::Shuffle);
        let centre = f32::from(parameter.shape.len() == 1);
        let values: Vec<_> =
            (0..parameter.elements() as u64).map(|at| centre + 0.2 * (key.with(at).uniform() - 0.5)).collect();
        (parameter.name, Tensor::from_slice(&values).view(&parameter.shape[..]))
    });
    Ok(Tensor::write_safetensors(&tensors.collect::<Vec<_>>(), folder.join("model.safetensors"))?)
}

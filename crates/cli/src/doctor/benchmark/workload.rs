//! GRPO on a public model's shape, with random weights and prompts, so that nothing is downloaded.

use std::path::Path;
use std::{fmt, fs};

use anyhow::Result;
use serde_json::{Map, json};
use tch::Kind;
use tidepool_torch::Gpu;

/// Half of all tokens match the pattern, so nearly every group has a gradient.
pub const CONFIG: &str = r#"Run(
    steps: 2,
    policy: (model: "./model", load_weights: false),
    data: (train: ["prompts.jsonl"], chat: false),
    rewards: [(name: "regex", args: (pattern: "[0-4]$"))],
    checkpoint: (at_end: false),
)"#;
pub const GROUP_SIZE: usize = 8;
/// The larger model trains in this much without offloading.
const LARGE_CARD_BYTES: u64 = 38 << 30;

/// The sizes of a public model. Its embeddings are tied.
struct Shape {
    name: &'static str,
    model_type: &'static str,
    layers: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: usize,
    embedded: usize,
    /// The tokenizer's size. The id after its last ends a completion, so none ends early.
    tokens: usize,
}

const QWEN_1_5B: Shape = Shape {
    name: "Qwen2.5-1.5B",
    model_type: "qwen2",
    layers: 28,
    hidden: 1536,
    intermediate: 8960,
    heads: 12,
    kv_heads: 2,
    embedded: 151_936,
    tokens: 151_665,
};
const QWEN_0_5B: Shape =
    Shape { name: "Qwen2.5-0.5B", layers: 24, hidden: 896, intermediate: 4864, heads: 14, ..QWEN_1_5B };
const SMOLLM2: Shape = Shape {
    name: "SmolLM2-135M",
    model_type: "llama",
    layers: 30,
    hidden: 576,
    intermediate: 1536,
    heads: 9,
    kv_heads: 3,
    embedded: 49_152,
    tokens: 49_151,
};

pub struct Workload {
    shape: Shape,
    is_on_gpu: bool,
    pub prompts: usize,
    prompt_tokens: usize,
    pub new_tokens: usize,
}

impl Workload {
    /// A workload whose step takes some seconds on `gpu`, or on a CPU if there is none.
    pub fn for_device(gpu: Option<&Gpu>) -> Self {
        let large = Self { shape: QWEN_1_5B, is_on_gpu: true, prompts: 32, prompt_tokens: 256, new_tokens: 512 };
        match gpu {
            Some(gpu) if gpu.has_bf16 && gpu.free_bytes >= LARGE_CARD_BYTES => large,
            Some(gpu) if gpu.has_bf16 => Self { shape: QWEN_0_5B, ..large },
            Some(_) => Self { shape: QWEN_0_5B, prompts: 8, new_tokens: 256, ..large },
            None => Self { shape: SMOLLM2, is_on_gpu: false, prompts: 2, prompt_tokens: 32, new_tokens: 32 },
        }
    }

    /// Writes the model's folder and the prompts that [`CONFIG`] names.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let shape = &self.shape;
        let config = json!({
            "model_type": shape.model_type,
            "num_hidden_layers": shape.layers,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.intermediate,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "vocab_size": shape.embedded,
            "eos_token_id": shape.tokens,
            "tie_word_embeddings": true,
        });
        let vocabulary = Map::from_iter((0..shape.tokens).map(|id| (format!("w{id}"), id.into())));
        let tokenizer = json!({
            "version": "1.0",
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
        });
        fs::create_dir(folder.join("model"))?;
        fs::write(folder.join("model/config.json"), config.to_string())?;
        fs::write(folder.join("model/tokenizer.json"), tokenizer.to_string())?;

        // No two prompts start alike, so none shares a prefix with another.
        let line = |prompt: usize| {
            let words =
                Vec::from_iter((0..self.prompt_tokens).map(|at| format!("w{}", prompt * self.prompt_tokens + at)));
            format!("{}\n", json!({"prompt": words.join(" ")}))
        };
        Ok(fs::write(folder.join("prompts.jsonl"), String::from_iter((0..self.prompts).map(line)))?)
    }

    /// What is laid over [`CONFIG`] to measure generation and training.
    pub fn settings(&self) -> Vec<String> {
        vec![
            format!("rollout.prompts_per_step={}", self.prompts),
            format!("rollout.completions_per_prompt={GROUP_SIZE}"),
            format!("rollout.max_new_tokens={}", self.new_tokens),
        ]
    }

    /// What is laid over [`CONFIG`] for a step that does little but move the optimizer's state out and back.
    pub fn offloading_settings(&self) -> Vec<String> {
        let mut settings = vec![
            "rollout=(prompts_per_step: 1, completions_per_prompt: 2, max_new_tokens: 1)".into(),
            r#"devices.offload=["optimizer_state"]"#.into(),
        ];
        if !self.is_on_gpu {
            // A CPU has no tier of main memory unless it is given one.
            settings.push("devices.host_memory=2GiB".into());
        }
        settings
    }

    /// What decoding must read: at each step the weights, and each distinct key and value once.
    pub fn least_decode_bytes(&self, kind: Kind) -> f64 {
        let Shape { layers, hidden, intermediate, heads, kv_heads, tokens, .. } = self.shape;
        let kv_width = 2 * kv_heads * hidden / heads;
        let weights = layers * hidden * (2 * hidden + kv_width + 3 * intermediate) + tokens * hidden;
        let cached_tokens = |step: usize| self.prompts * (self.prompt_tokens + GROUP_SIZE * step);
        let elements: usize = (0..self.new_tokens).map(|step| weights + cached_tokens(step) * layers * kv_width).sum();
        (elements * kind.elt_size_in_bytes()) as f64
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape: Shape { name, .. }, prompts, prompt_tokens, new_tokens, .. } = self;
        write!(
            formatter,
            "GRPO on the shape of {name}: {prompts} prompts of {prompt_tokens} tokens, \
             each with {GROUP_SIZE} completions of {new_tokens}"
        )
    }
}

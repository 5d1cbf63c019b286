//! gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped gate.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ClampedGate, ConfigFile, Dimensions, ExpertActivation, ExpertStorage, Experts, Family, Graph, Norm,
    Outline, RopeOptions, Value,
};

pub struct GptOss {
    dimensions: Dimensions,
    norm: Norm,
    attention: Attention,
    /// By layer.
    windows: Vec<Option<usize>>,
    experts: Experts,
}

impl Family for GptOss {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "attention_bias": true,
            "head_dim": 64,
            "max_position_embeddings": 131_072,
            "num_experts_per_tok": 4,
            "num_key_value_heads": 8,
            "num_local_experts": 128,
            "rms_norm_eps": 1e-5,
            "sliding_window": 128,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
        }));
        let dimensions = Dimensions::read(config)?;
        let mut has_settings = |key| anyhow::Ok(config.optional::<serde_json::Value>(key)?.is_some());
        if !has_settings("rope_parameters")? && !has_settings("rope_scaling")? {
            return Err(config.refusal("rope_scaling", "must be given, since transformers would assume YaRN"));
        }
        let mut attention = dimensions.attention(config.rope(RopeOptions::new(dimensions.head_dim, 150_000.0))?);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;
        attention.has_sinks = true;
        let window = config.sliding_window()?;

        let gate = ClampedGate::new(config.positive("swiglu_alpha")?, config.positive("swiglu_limit")?);
        let counts = config.expert_counts("num_local_experts")?;
        let mut experts = Experts::new(counts, dimensions.intermediate_size, ExpertActivation::Clamped(gate));
        experts.router_module = "router";
        experts.storage = ExpertStorage::Transposed;
        experts.has_biases = true;
        Ok(Self {
            norm: config.rms_norm()?,
            windows: config.layer_windows(dimensions.num_hidden_layers, window, |index| index % 2 == 0)?,
            dimensions,
            attention,
            experts,
        })
    }

    fn outline(&self) -> Outline {
        let mut outline = self.dimensions.outline();
        outline.overflows_f16 = true;
        outline
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention.clone().with_window(self.windows[index]));
        let middle = graph.add(input, attended);

        let normed = graph.rms_norm("post_attention_layernorm", middle, self.norm);
        let mixed = graph.experts("mlp", normed, self.experts);
        graph.add(middle, mixed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

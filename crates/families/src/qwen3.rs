//! Qwen3: Llama with a norm on each query and key head. Later layers may have a sliding window, as in Qwen2.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, QueryKeyNorm, RopeOptions, Value,
};

use crate::qwen2;

pub struct Qwen3 {
    dimensions: Dimensions,
    norm: Norm,
    /// By layer.
    attention: Vec<Attention>,
    mlp: GatedMlp,
}

impl Family for Qwen3 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6 }));
        let dimensions = Dimensions::read(config)?;
        let norm = config.rms_norm()?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;
        attention.query_key_norm = Some(QueryKeyNorm::PerHead(norm));
        let windows = qwen2::layer_windows(config, dimensions.num_hidden_layers)?;
        let attention = windows.into_iter().map(|window| attention.clone().with_window(window)).collect();

        let mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        Ok(Self { dimensions, norm, attention, mlp })
    }

    fn outline(&self) -> Outline {
        self.dimensions.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention[index]);
        let middle = graph.add(input, attended);

        let normed = graph.rms_norm("post_attention_layernorm", middle, self.norm);
        let mixed = graph.gated_mlp("mlp", normed, self.mlp);
        graph.add(middle, mixed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

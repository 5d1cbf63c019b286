//! Phi-3 and Phi-4: Llama with fused projections. A head may be rotated only in part, and there may be a window.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, RopeOptions, Value};

pub struct Phi3 {
    dimensions: Dimensions,
    norm: Norm,
    attention: Attention,
    mlp: GatedMlp,
}

impl Family for Phi3 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "max_position_embeddings": 4096, "pad_token_id": 32000, "rms_norm_eps": 1e-5 }));
        let dimensions = Dimensions::read(config)?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0).allowing_partial())?;
        let mut attention = dimensions.attention(rope);
        attention.is_fused = true;
        attention.window = config.sliding_window()?;

        let mut mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        mlp.is_fused = true;
        Ok(Self { dimensions, norm: config.rms_norm()?, attention, mlp })
    }

    fn outline(&self) -> Outline {
        self.dimensions.outline()
    }

    fn layer(&self, _index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention);
        let middle = graph.add(input, attended);

        let normed = graph.rms_norm("post_attention_layernorm", middle, self.norm);
        let mixed = graph.gated_mlp("mlp", normed, self.mlp);
        graph.add(middle, mixed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

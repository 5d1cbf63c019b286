//! Llama 2 and 3, and the many models that share their layer, such as SmolLM2.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, RopeOptions, Value};

pub struct Llama {
    dimensions: Dimensions,
    norm: Norm,
    attention: Attention,
    mlp: GatedMlp,
}

impl Family for Llama {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "max_position_embeddings": 2048, "rms_norm_eps": 1e-6 }));
        let dimensions = Dimensions::read(config)?;
        config.refuse_windows(dimensions.num_hidden_layers)?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;

        let mut mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        mlp.has_bias = config.flag("mlp_bias")?;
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

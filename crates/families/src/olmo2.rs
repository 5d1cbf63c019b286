//! OLMo 2: norms come after each block and not before it, and all the heads of a token share their norms.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, QueryKeyNorm, RopeOptions, Value,
};

pub struct Olmo2 {
    dimensions: Dimensions,
    norm: Norm,
    attention: Attention,
    mlp: GatedMlp,
}

impl Family for Olmo2 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "max_position_embeddings": 2048, "pad_token_id": 1, "rms_norm_eps": 1e-5 }));
        let dimensions = Dimensions::read(config)?;
        let norm = config.rms_norm()?;
        config.refuse_windows(dimensions.num_hidden_layers)?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;
        attention.query_key_norm = Some(QueryKeyNorm::WholeWidth(norm));

        let mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        Ok(Self { dimensions, norm, attention, mlp })
    }

    fn outline(&self) -> Outline {
        self.dimensions.outline()
    }

    fn layer(&self, _index: usize, graph: &mut Graph, input: Value) -> Value {
        let attended = graph.attention("self_attn", input, &self.attention);
        let normed = graph.rms_norm("post_attention_layernorm", attended, self.norm);
        let middle = graph.add(input, normed);

        let mixed = graph.gated_mlp("mlp", middle, self.mlp);
        let normed = graph.rms_norm("post_feedforward_layernorm", mixed, self.norm);
        graph.add(middle, normed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

//! OLMo 3: OLMo 2 with a sliding window in three layers of four. Only the others scale their rope.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, QueryKeyNorm, RopeOptions, Value,
};

/// The usual rope base of both types of layer.
const THETA: f64 = 500_000.0;

pub struct Olmo3 {
    dimensions: Dimensions,
    norm: Norm,
    /// By layer.
    attention: Vec<Attention>,
    mlp: GatedMlp,
}

impl Family for Olmo3 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "max_position_embeddings": 2048,
            "pad_token_id": 1,
            "rms_norm_eps": 1e-5,
            "sliding_window": 4096,
        }));
        let dimensions = Dimensions::read(config)?;
        let norm = config.rms_norm()?;

        let ropes = config.ropes_by_layer_type(RopeOptions::new(dimensions.head_dim, THETA), None, THETA)?;
        let has_bias = config.flag("attention_bias")?;
        let of_layer = |window| {
            let mut attention = dimensions.attention(ropes.of_layer(window)).with_window(window);
            attention.has_qkv_bias = has_bias;
            attention.has_output_bias = has_bias;
            attention.query_key_norm = Some(QueryKeyNorm::WholeWidth(norm));
            attention
        };
        let window = config.sliding_window()?;
        let windows = config.layer_windows(dimensions.num_hidden_layers, window, |index| (index + 1) % 4 != 0)?;
        let attention = windows.into_iter().map(of_layer).collect();

        let mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        Ok(Self { dimensions, norm, attention, mlp })
    }

    fn outline(&self) -> Outline {
        self.dimensions.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let attended = graph.attention("self_attn", input, &self.attention[index]);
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

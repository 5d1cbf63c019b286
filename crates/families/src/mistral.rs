//! Mistral: Llama with no biases, and with a sliding window unless that is null.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, RopeOptions, Value};

pub struct Mistral {
    dimensions: Dimensions,
    norm: Norm,
    /// By layer.
    attention: Vec<Attention>,
    mlp: GatedMlp,
}

impl Family for Mistral {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "max_position_embeddings": 131_072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        }));
        let dimensions = Dimensions::read(config)?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let attention = dimensions.attention(rope);
        let window = config.sliding_window()?;
        let windows = config.layer_windows(dimensions.num_hidden_layers, window, |_| window.is_some())?;
        let attention = windows.into_iter().map(|window| attention.clone().with_window(window)).collect();

        let mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        Ok(Self { dimensions, norm: config.rms_norm()?, attention, mlp })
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

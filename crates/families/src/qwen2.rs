//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values. Later layers may have a sliding window.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, RopeOptions, Value};

pub struct Qwen2 {
    dimensions: Dimensions,
    norm: Norm,
    /// By layer.
    attention: Vec<Attention>,
    mlp: GatedMlp,
}

impl Family for Qwen2 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "max_position_embeddings": 32768, "rms_norm_eps": 1e-6 }));
        let dimensions = Dimensions::read(config)?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = true;
        let windows = layer_windows(config, dimensions.num_hidden_layers)?;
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

/// The window of each layer. With `use_sliding_window`, the layers from `max_window_layers` on have one.
pub fn layer_windows(config: &mut ConfigFile, num_layers: usize) -> Result<Vec<Option<usize>>> {
    config.set_defaults(json!({ "sliding_window": 4096, "max_window_layers": 28 }));
    if !config.flag("use_sliding_window")? {
        return config.layer_windows(num_layers, None, |_| false);
    }
    let window = config.sliding_window()?;
    if config.lists_layer_types(num_layers)? {
        return config.layer_windows(num_layers, window, |_| false);
    }
    let first_windowed: usize = config.required("max_window_layers")?;
    config.layer_windows(num_layers, window, |index| window.is_some() && index >= first_windowed)
}

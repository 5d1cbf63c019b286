//! SmolLM3: Llama with no rope in some layers, usually every fourth. Those may have a sliding window.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, Rope, RopeOptions, Value,
};

pub struct SmolLm3 {
    dimensions: Dimensions,
    norm: Norm,
    /// By layer.
    attention: Vec<Attention>,
    mlp: GatedMlp,
}

impl Family for SmolLm3 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "max_position_embeddings": 32768,
            "no_rope_layer_interval": 4,
            "num_key_value_heads": 4,
            "pad_token_id": 128_004,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": true,
        }));
        let dimensions = Dimensions::read(config)?;
        let num_layers = dimensions.num_hidden_layers;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 2_000_000.0))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;
        let has_rope = layers_with_rope(config, num_layers)?;
        let window = if config.flag("use_sliding_window")? { config.sliding_window()? } else { None };
        let windows = config.layer_windows(num_layers, window, |index| window.is_some() && !has_rope[index])?;
        let of_layer = |(window, has_rope): (Option<usize>, bool)| {
            let attention = attention.clone().with_window(window);
            if has_rope { attention } else { attention.with_rope(Rope::none()) }
        };
        let attention = windows.into_iter().zip(has_rope).map(of_layer).collect();

        let mut mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        mlp.has_bias = config.flag("mlp_bias")?;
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

/// Whether each layer rotates. Despite its name, `no_rope_layers` has a 1 for each layer that does.
fn layers_with_rope(config: &mut ConfigFile, num_layers: usize) -> Result<Vec<bool>> {
    let Some(listed) = config.optional::<Vec<u8>>("no_rope_layers")? else {
        let interval = config.size("no_rope_layer_interval", 1 << 12)? as usize;
        return Ok((1..=num_layers).map(|number| number % interval != 0).collect());
    };
    if listed.len() < num_layers {
        return Err(config.refusal("no_rope_layers", "must have an entry for each layer"));
    }
    Ok(listed[..num_layers].iter().map(|&entry| entry != 0).collect())
}

//! Granite: Llama with factors on its embeddings, its attention scores, its residual updates and its logits.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, RopeOptions, Value};

pub struct Granite {
    dimensions: Dimensions,
    norm: Norm,
    attention: Attention,
    mlp: GatedMlp,
    embedding_multiplier: f64,
    residual_multiplier: f64,
    logits_scaling: f64,
}

impl Family for Granite {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "attention_multiplier": 1.0,
            "embedding_multiplier": 1.0,
            "logits_scaling": 1.0,
            "max_position_embeddings": 2048,
            "residual_multiplier": 1.0,
            "rms_norm_eps": 1e-6,
        }));
        let dimensions = Dimensions::read(config)?;
        config.refuse_windows(dimensions.num_hidden_layers)?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;
        attention.scale = Some(config.positive("attention_multiplier")?);

        let mut mlp = GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_act")?);
        mlp.has_bias = config.flag("mlp_bias")?;
        Ok(Self {
            dimensions,
            norm: config.rms_norm()?,
            attention,
            mlp,
            embedding_multiplier: config.positive("embedding_multiplier")?,
            residual_multiplier: config.positive("residual_multiplier")?,
            logits_scaling: config.positive("logits_scaling")?,
        })
    }

    fn outline(&self) -> Outline {
        let mut outline = self.dimensions.outline();
        outline.embedding_scale = self.embedding_multiplier;
        outline.logit_divisor = self.logits_scaling;
        outline
    }

    fn layer(&self, _index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention);
        let update = graph.scale(attended, self.residual_multiplier);
        let middle = graph.add(input, update);

        let normed = graph.rms_norm("post_attention_layernorm", middle, self.norm);
        let mixed = graph.gated_mlp("mlp", normed, self.mlp);
        let update = graph.scale(mixed, self.residual_multiplier);
        graph.add(middle, update)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

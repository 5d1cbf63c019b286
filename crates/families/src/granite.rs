//! Granite: Llama with factors on its embeddings, its attention scores, its residual updates and its logits.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, RopeOptions, Value};

pub struct Granite {
    trunk: Trunk,
    mlp: GatedMlp,
}

impl Family for Granite {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        let trunk = Trunk::read(config)?;
        let mut mlp = GatedMlp::new(trunk.dimensions.intermediate_size, config.activation("hidden_act")?);
        mlp.has_bias = config.flag("mlp_bias")?;
        Ok(Self { trunk, mlp })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn layer(&self, _index: usize, graph: &mut Graph, input: Value) -> Value {
        self.trunk.layer(graph, input, |graph, normed| graph.gated_mlp("mlp", normed, self.mlp))
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.trunk.norm)
    }
}

/// All of a Granite but its MLP. Its mixtures of experts have the same.
pub struct Trunk {
    pub dimensions: Dimensions,
    pub norm: Norm,
    attention: Attention,
    embedding_multiplier: f64,
    residual_multiplier: f64,
    logits_scaling: f64,
}

impl Trunk {
    pub fn read(config: &mut ConfigFile) -> Result<Self> {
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
        Ok(Self {
            dimensions,
            norm: config.rms_norm()?,
            attention,
            embedding_multiplier: config.positive("embedding_multiplier")?,
            residual_multiplier: config.positive("residual_multiplier")?,
            logits_scaling: config.positive("logits_scaling")?,
        })
    }

    pub fn outline(&self) -> Outline {
        let mut outline = self.dimensions.outline();
        outline.embedding_scale = self.embedding_multiplier;
        outline.logit_divisor = self.logits_scaling;
        outline
    }

    /// A layer whose second block is `mlp`.
    pub fn layer(&self, graph: &mut Graph, input: Value, mlp: impl FnOnce(&mut Graph, Value) -> Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention);
        let update = graph.scale(attended, self.residual_multiplier);
        let middle = graph.add(input, update);

        let normed = graph.rms_norm("post_attention_layernorm", middle, self.norm);
        let mixed = mlp(graph, normed);
        let update = graph.scale(mixed, self.residual_multiplier);
        graph.add(middle, update)
    }
}

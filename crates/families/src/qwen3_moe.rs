//! Qwen3's mixtures of experts: Qwen3 with experts in place of the MLP, in every layer or in some.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, Experts, Family, GatedMlp, Graph, Norm, Outline, QueryKeyNorm, RopeOptions,
    Value,
};

pub struct Qwen3Moe {
    dimensions: Dimensions,
    norm: Norm,
    attention: Attention,
    mlp: GatedMlp,
    experts: Experts,
    /// By layer.
    has_experts: Vec<bool>,
}

impl Family for Qwen3Moe {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "max_position_embeddings": 32768,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "num_key_value_heads": 4,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        }));
        let dimensions = Dimensions::read(config)?;
        let norm = config.rms_norm()?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let window = if config.flag("use_sliding_window")? { config.sliding_window()? } else { None };
        let mut attention = dimensions.attention(rope).with_window(window);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;
        attention.query_key_norm = Some(QueryKeyNorm::PerHead(norm));

        let activation = config.activation("hidden_act")?;
        // The releases have the second key, and transformers saves the first.
        let is_resaved = config.stored::<i64>("num_local_experts")?.is_some();
        let counts = config.expert_counts(if is_resaved { "num_local_experts" } else { "num_experts" })?;
        let mut experts = Experts::new(counts, config.size("moe_intermediate_size", 1 << 22)?, activation);
        experts.renormalises = config.flag("norm_topk_prob")?;

        Ok(Self {
            has_experts: layers_with_experts(config, dimensions.num_hidden_layers)?,
            mlp: GatedMlp::new(dimensions.intermediate_size, activation),
            dimensions,
            norm,
            attention,
            experts,
        })
    }

    fn outline(&self) -> Outline {
        self.dimensions.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention);
        let middle = graph.add(input, attended);

        let normed = graph.rms_norm("post_attention_layernorm", middle, self.norm);
        let mixed = if self.has_experts[index] {
            graph.experts("mlp", normed, self.experts)
        } else {
            graph.gated_mlp("mlp", normed, self.mlp)
        };
        graph.add(middle, mixed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

/// Whether each of `num_layers` has experts.
pub fn layers_with_experts(config: &mut ConfigFile, num_layers: usize) -> Result<Vec<bool>> {
    config.set_defaults(json!({ "decoder_sparse_step": 1 }));
    let sparse_step = config.size("decoder_sparse_step", 1 << 12)? as usize;
    let dense_layers = config.optional::<Vec<usize>>("mlp_only_layers")?.unwrap_or_default();
    let is_sparse = |index: usize| (index + 1).is_multiple_of(sparse_step) && !dense_layers.contains(&index);
    Ok((0..num_layers).map(is_sparse).collect())
}

//! GLM-4.5 and its successors: a few dense layers, and then a sigmoid router with shared experts beside it.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, Experts, Family, GatedMlp, Graph, Norm, Outline, QueryKeyNorm, RopeOptions,
    Value,
};

pub struct Glm4Moe {
    dimensions: Dimensions,
    norm: Norm,
    attention: Attention,
    num_dense_layers: usize,
    mlp: GatedMlp,
    experts: Experts,
    /// All the shared experts as one MLP.
    shared: GatedMlp,
    /// The files have a layer of this number, after the model's own, which predicts a further token.
    prediction_layer: Option<usize>,
}

impl Family for Glm4Moe {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "first_k_dense_replace": 1,
            "max_position_embeddings": 131_072,
            "moe_intermediate_size": 1408,
            "n_group": 1,
            "n_routed_experts": 128,
            "n_shared_experts": 1,
            "norm_topk_prob": true,
            "num_experts_per_tok": 8,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "routed_scaling_factor": 1.0,
            "topk_group": 1,
        }));
        let dimensions = Dimensions::read(config)?;
        let norm = config.rms_norm()?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0).rotating_by_default(0.5))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.query_key_norm = config.flag("use_qk_norm")?.then_some(QueryKeyNorm::PerHead(norm));

        let activation = config.activation("hidden_act")?;
        let counts = config.expert_counts("n_routed_experts")?;
        let expert_size = config.size("moe_intermediate_size", 1 << 22)?;
        let mut experts = Experts::new(counts, expert_size, activation);
        experts.renormalises = config.flag("norm_topk_prob")?;
        experts.sigmoid = Some(config.sigmoid_router(counts)?);

        let stored_layers = config.stored::<usize>("num_hidden_layers")?;
        Ok(Self {
            num_dense_layers: config.required("first_k_dense_replace")?,
            mlp: GatedMlp::new(dimensions.intermediate_size, activation),
            shared: GatedMlp::new(config.size("n_shared_experts", 64)? * expert_size, activation),
            prediction_layer: stored_layers.filter(|&stored| stored == dimensions.num_hidden_layers),
            dimensions,
            norm,
            attention,
            experts,
        })
    }

    fn outline(&self) -> Outline {
        let mut outline = self.dimensions.outline();
        outline.skipped_prefixes.extend(self.prediction_layer.map(|index| format!("model.layers.{index}.")));
        outline
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention);
        let middle = graph.add(input, attended);

        let normed = graph.rms_norm("post_attention_layernorm", middle, self.norm);
        if index < self.num_dense_layers {
            let mixed = graph.gated_mlp("mlp", normed, self.mlp);
            return graph.add(middle, mixed);
        }
        let routed = graph.experts("mlp", normed, self.experts);
        let stream = graph.add(middle, routed);
        let shared = graph.gated_mlp("mlp.shared_experts", normed, self.shared);
        graph.add(stream, shared)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

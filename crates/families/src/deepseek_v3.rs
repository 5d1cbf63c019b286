//! DeepSeek-V3 and R1: latent attention, a few dense layers, and then a sigmoid router with shared experts beside it.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{ConfigFile, Dimensions, Experts, Family, GatedMlp, Graph, LatentAttention, Norm, Outline, Value};

pub struct DeepseekV3 {
    trunk: Trunk,
    attention: LatentAttention,
}

impl Family for DeepseekV3 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "first_k_dense_replace": 3,
            "kv_lora_rank": 512,
            "max_position_embeddings": 4096,
            "moe_intermediate_size": 2048,
            "n_group": 8,
            "n_routed_experts": 256,
            "n_shared_experts": 1,
            "norm_topk_prob": true,
            "num_experts_per_tok": 8,
            "q_lora_rank": 1536,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "rms_norm_eps": 1e-6,
            "rope_interleave": true,
            "routed_scaling_factor": 2.5,
            "topk_group": 4,
            "v_head_dim": 128,
        }));
        let rotary_dim = config.size("qk_rope_head_dim", 1 << 12)?;
        config.set_defaults(json!({ "head_dim": rotary_dim }));
        let trunk = Trunk::read(config)?;
        let Dimensions { num_attention_heads, num_key_value_heads, head_dim, .. } = trunk.dimensions;
        if num_key_value_heads != num_attention_heads {
            return Err(config.refusal("num_key_value_heads", "must equal `num_attention_heads`"));
        }
        if head_dim != rotary_dim {
            return Err(config.refusal("head_dim", "must equal `qk_rope_head_dim`"));
        }
        Ok(Self { attention: config.latent_attention(num_attention_heads, 10_000.0)?, trunk })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.trunk.norm);
        let attended = graph.latent_attention("self_attn", normed, &self.attention);
        let middle = graph.add(input, attended);
        self.trunk.feed_forward(index, graph, middle)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.trunk.norm)
    }
}

/// All of the model but its attention. GLM-4.5 has the same.
pub struct Trunk {
    pub dimensions: Dimensions,
    pub norm: Norm,
    num_dense_layers: usize,
    mlp: GatedMlp,
    experts: Experts,
    /// All the shared experts as one MLP.
    shared: GatedMlp,
    /// The files have a layer of this number, after the model's own, which predicts a further token.
    prediction_layer: Option<usize>,
}

impl Trunk {
    pub fn read(config: &mut ConfigFile) -> Result<Self> {
        let dimensions = Dimensions::read(config)?;
        let activation = config.activation("hidden_act")?;
        let counts = config.expert_counts("n_routed_experts")?;
        let expert_size = config.size("moe_intermediate_size", 1 << 22)?;
        let mut experts = Experts::new(counts, expert_size, activation);
        experts.renormalises = config.flag("norm_topk_prob")?;
        experts.sigmoid = Some(config.sigmoid_router(counts)?);

        let stored_layers = config.stored::<usize>("num_hidden_layers")?;
        Ok(Self {
            norm: config.rms_norm()?,
            num_dense_layers: config.required("first_k_dense_replace")?,
            mlp: GatedMlp::new(dimensions.intermediate_size, activation),
            shared: GatedMlp::new(config.size("n_shared_experts", 64)? * expert_size, activation),
            prediction_layer: stored_layers.filter(|&stored| stored == dimensions.num_hidden_layers),
            dimensions,
            experts,
        })
    }

    pub fn outline(&self) -> Outline {
        let mut outline = self.dimensions.outline();
        outline.skipped_prefixes.extend(self.prediction_layer.map(|index| format!("model.layers.{index}.")));
        outline
    }

    /// The second half of layer `index`, from the residual stream to the residual stream.
    pub fn feed_forward(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("post_attention_layernorm", input, self.norm);
        if index < self.num_dense_layers {
            let mixed = graph.gated_mlp("mlp", normed, self.mlp);
            return graph.add(input, mixed);
        }
        let routed = graph.experts("mlp", normed, self.experts);
        let stream = graph.add(input, routed);
        let shared = graph.gated_mlp("mlp.shared_experts", normed, self.shared);
        graph.add(stream, shared)
    }
}

//! GLM-4.5 and its successors: the experts of DeepSeek-V3, beside ordinary attention that rotates half of each head.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Attention, ConfigFile, Family, Graph, Outline, QueryKeyNorm, RopeOptions, Value};

use crate::deepseek_v3::Trunk;

pub struct Glm4Moe {
    trunk: Trunk,
    attention: Attention,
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
        let trunk = Trunk::read(config)?;
        let rope = config.rope(RopeOptions::new(trunk.dimensions.head_dim, 10_000.0).rotating_by_default(0.5))?;
        let mut attention = trunk.dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.query_key_norm = config.flag("use_qk_norm")?.then_some(QueryKeyNorm::PerHead(trunk.norm));
        Ok(Self { trunk, attention })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.trunk.norm);
        let attended = graph.attention("self_attn", normed, &self.attention);
        let middle = graph.add(input, attended);
        self.trunk.feed_forward(index, graph, middle)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.trunk.norm)
    }
}

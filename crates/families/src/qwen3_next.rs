//! Qwen3-Next: as the mixtures of Qwen3.5, but with fused projections in its recurrent layers. Some layers may be dense.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Activation, ConfigFile, Family, GatedMlp, Graph, Outline, Value};

use crate::qwen3_5::Trunk;
use crate::qwen3_5_moe::Mixture;
use crate::qwen3_moe::layers_with_experts;

pub struct Qwen3Next {
    trunk: Trunk,
    mlp: GatedMlp,
    mixture: Mixture,
    /// By layer.
    has_experts: Vec<bool>,
}

impl Family for Qwen3Next {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "norm_topk_prob": true, "num_experts": 512, "num_experts_per_tok": 10 }));
        let mut trunk = Trunk::read(config)?;
        trunk.delta_net.is_fused = true;
        let mut mixture = Mixture::read(config)?;
        mixture.experts.renormalises = config.flag("norm_topk_prob")?;
        Ok(Self {
            has_experts: layers_with_experts(config, trunk.dimensions.num_hidden_layers)?,
            mlp: GatedMlp::new(trunk.dimensions.intermediate_size, Activation::Silu),
            trunk,
            mixture,
        })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let (middle, normed) = self.trunk.mix(index, graph, input);
        if self.has_experts[index] {
            return self.mixture.add_to(middle, graph, normed);
        }
        let mixed = graph.gated_mlp("mlp", normed, self.mlp);
        graph.add(middle, mixed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.trunk.norm)
    }
}

//! The mixtures of experts of Qwen3.5. Beside the experts that a token is routed to, it goes through a shared one.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{Activation, ConfigFile, Encoder, Experts, Family, GatedMlp, Graph, Outline, Value};

use crate::qwen3_5::{self, Trunk};

pub struct Qwen3_5Moe {
    trunk: Trunk,
    mixture: Mixture,
}

impl Family for Qwen3_5Moe {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        let is_multimodal = config.enter_text_model("qwen3_5_moe_text")?;
        // No layer has a dense MLP, so the files give no size for one.
        config.set_defaults(json!({ "intermediate_size": 1, "num_experts": 256, "num_experts_per_tok": 8 }));
        let mut trunk = Trunk::read(config)?;
        trunk.is_multimodal = is_multimodal;
        Ok(Self { trunk, mixture: Mixture::read(config)? })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let (middle, normed) = self.trunk.mix(index, graph, input);
        self.mixture.add_to(middle, graph, normed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.trunk.norm)
    }

    fn encoder(&self, config: &mut ConfigFile) -> Result<Option<Encoder>> {
        qwen3_5::encoder(config)
    }
}

/// The routed experts and the shared one. Qwen3-Next has the same.
pub struct Mixture {
    pub experts: Experts,
    shared: GatedMlp,
}

impl Mixture {
    pub fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512 }));
        let counts = config.expert_counts("num_experts")?;
        Ok(Self {
            experts: Experts::new(counts, config.size("moe_intermediate_size", 1 << 22)?, Activation::Silu),
            shared: GatedMlp::new(config.size("shared_expert_intermediate_size", 1 << 22)?, Activation::Silu),
        })
    }

    /// Adds what the experts make of `normed` to the residual `stream`.
    pub fn add_to(&self, stream: Value, graph: &mut Graph, normed: Value) -> Value {
        let routed = graph.experts("mlp", normed, self.experts);
        let stream = graph.add(stream, routed);

        let shared = graph.gated_mlp("mlp.shared_expert", normed, self.shared);
        let gate = graph.linear("mlp.shared_expert_gate", normed, 1, false);
        let gated = graph.sigmoid_gate(shared, gate);
        graph.add(stream, gated)
    }
}

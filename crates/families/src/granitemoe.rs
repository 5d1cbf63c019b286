//! Granite's mixtures of experts: Granite with experts in place of every MLP.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{ConfigFile, ExpertStorage, Experts, Family, Graph, Outline, Value};

use crate::granite::Trunk;

pub struct GraniteMoe {
    trunk: Trunk,
    experts: Experts,
}

impl Family for GraniteMoe {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({ "num_experts_per_tok": 2, "num_local_experts": 8 }));
        let trunk = Trunk::read(config)?;
        let counts = config.expert_counts("num_local_experts")?;
        let mut experts = Experts::new(counts, trunk.dimensions.intermediate_size, config.activation("hidden_act")?);
        experts.router_module = "router.layer";
        experts.storage = ExpertStorage::Stacked { gate_up: "input_linear.weight", down: "output_linear.weight" };
        Ok(Self { trunk, experts })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn layer(&self, _index: usize, graph: &mut Graph, input: Value) -> Value {
        self.trunk.layer(graph, input, |graph, normed| graph.experts("block_sparse_moe", normed, self.experts))
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.trunk.norm)
    }
}

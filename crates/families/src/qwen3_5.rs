//! Qwen3.5: three layers of Gated DeltaNet to each layer of gated attention.
//!
//! The releases also take images. Their encoder is that of Qwen3-VL, with no mergers but the last.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Activation, Attention, ConfigFile, Dimensions, Encoder, Family, GatedDeltaNet, GatedMlp, Graph, Norm, Outline,
    QueryKeyNorm, RecurrenceRule, RopeOptions, Value,
};

use crate::qwen_vision::{Tower, within_vision_model};

/// The layers that predict further tokens.
const UNUSED_PREFIX: &str = "mtp.";

pub struct Qwen3_5 {
    trunk: Trunk,
    mlp: GatedMlp,
}

impl Family for Qwen3_5 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        let is_multimodal = config.enter_text_model("qwen3_5_text")?;
        let mut trunk = Trunk::read(config)?;
        trunk.is_multimodal = is_multimodal;
        Ok(Self { mlp: GatedMlp::new(trunk.dimensions.intermediate_size, Activation::Silu), trunk })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let (middle, normed) = self.trunk.mix(index, graph, input);
        let mixed = graph.gated_mlp("mlp", normed, self.mlp);
        graph.add(middle, mixed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.trunk.norm)
    }

    fn encoder(&self, config: &mut ConfigFile) -> Result<Option<Encoder>> {
        encoder(config)
    }
}

/// The image encoder, if `config` is that of a model which has one. The mixtures of experts have the same.
pub fn encoder(config: &ConfigFile) -> Result<Option<Encoder>> {
    let tower =
        Tower { usual_image_token_id: 248_056, usual_rope_sections: [11, 11, 10], deepstack_blocks: Vec::new() };
    config.vision_config()?.map(|vision| tower.describe(config, vision)).transpose()
}

/// All of the model but its MLPs. Its mixtures of experts and Qwen3-Next have the same.
pub struct Trunk {
    pub dimensions: Dimensions,
    pub norm: Norm,
    pub delta_net: GatedDeltaNet,
    /// Whether its files are those of a model that also takes images.
    pub is_multimodal: bool,
    attention: Attention,
    /// By layer.
    is_recurrent: Vec<bool>,
}

impl Trunk {
    pub fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "full_attention_interval": 4,
            "head_dim": 256,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_value_head_dim": 128,
            "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-6,
        }));
        let dimensions = Dimensions::read(config)?;
        if config.activation("hidden_act")? != Activation::Silu {
            return Err(config.refusal("hidden_act", "must be silu, which the recurrent layers apply too"));
        }
        let plain_norm = config.rms_norm()?;
        let norm = plain_norm.adding_one();

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0).rotating_by_default(0.25))?;
        let mut attention = dimensions.attention(rope);
        attention.has_qkv_bias = config.flag("attention_bias")?;
        attention.has_output_bias = attention.has_qkv_bias;
        attention.query_key_norm = Some(QueryKeyNorm::PerHead(norm));
        attention.is_gated = true;

        let shape_keys = [
            "linear_num_key_heads",
            "linear_key_head_dim",
            "linear_num_value_heads",
            "linear_value_head_dim",
            "linear_conv_kernel_dim",
        ];
        let shape = config.recurrent_shape(RecurrenceRule::GatedDelta, shape_keys)?;
        Ok(Self {
            is_recurrent: config.recurrent_layers(dimensions.num_hidden_layers)?,
            delta_net: GatedDeltaNet::new(shape, plain_norm),
            is_multimodal: false,
            dimensions,
            norm,
            attention,
        })
    }

    pub fn outline(&self) -> Outline {
        let mut outline = within_vision_model(self.dimensions.outline());
        outline.skipped_prefixes = vec![UNUSED_PREFIX.into()];
        outline.layers_module_in_peft.take_if(|_| !self.is_multimodal);
        outline
    }

    /// The first half of layer `index`. It gives the residual stream, and the norm of that which the MLP takes.
    pub fn mix(&self, index: usize, graph: &mut Graph, input: Value) -> (Value, Value) {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let mixed = if self.is_recurrent[index] {
            graph.gated_delta_net("linear_attn", normed, self.delta_net)
        } else {
            graph.attention("self_attn", normed, &self.attention)
        };
        let middle = graph.add(input, mixed);
        (middle, graph.rms_norm("post_attention_layernorm", middle, self.norm))
    }
}

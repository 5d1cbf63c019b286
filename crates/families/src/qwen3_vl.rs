//! Qwen3-VL: Qwen3 with a rope over three axes. Some of its encoder's blocks also feed the text model's first layers.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{AttentionScope, ConfigFile, Encoder, Family, Gelu, Graph, Outline, PatchNorm, RopeAxes, Value};

use crate::qwen2_5_vl::{TOWER, TOWER_NORM_EPS, attend, read_tower, within_vision_model};
use crate::qwen3::Qwen3;

pub struct Qwen3Vl {
    text: Qwen3,
}

impl Family for Qwen3Vl {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.enter_text_model("qwen3")?;
        config.assume(json!({ "max_position_embeddings": 128_000, "rope_theta": 5e5 }));
        Ok(Self { text: Qwen3::read(config)? })
    }

    fn outline(&self) -> Outline {
        within_vision_model(self.text.outline())
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        self.text.layer(index, graph, input)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        self.text.head(graph, input)
    }

    fn encoder(&self, config: &mut ConfigFile) -> Result<Option<Encoder>> {
        let Some(vision) = config.vision_config()? else { return Ok(None) };
        let tower = Tower {
            usual_image_token_id: 151_655,
            usual_rope_sections: [24, 20, 20],
            deepstack_blocks: vision.stored("deepstack_visual_indexes")?.unwrap_or(vec![8, 16, 24]),
        };
        tower.describe(config, vision).map(Some)
    }
}

/// What tells the encoders of Qwen3-VL and Qwen3.5 apart.
pub struct Tower {
    pub usual_image_token_id: u32,
    pub usual_rope_sections: [usize; 3],
    /// The blocks that have a merger of their own.
    pub deepstack_blocks: Vec<i64>,
}

impl Tower {
    /// The encoder with the settings `vision`, for the text model of `config`.
    pub fn describe(&self, config: &ConfigFile, mut vision: ConfigFile) -> Result<Encoder> {
        vision.set_defaults(json!({
            "depth": 27,
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_position_embeddings": 2304,
            "patch_size": 16,
        }));
        let (mut outline, attention) = read_tower(config, &mut vision, self.usual_image_token_id)?;
        outline.rope_axes = Some(RopeAxes::Interleaved(config.rope_sections(self.usual_rope_sections)?));
        let width = outline.hidden_size;
        let norm = PatchNorm::layer(width, TOWER_NORM_EPS);
        let mlp_widths = [vision.size("intermediate_size", 1 << 18)?, width];
        let gelu = vision.gelu("hidden_act")?;
        let table_side = vision.size("num_position_embeddings", 1 << 20)?.isqrt();
        let token_width = width * outline.merge_size * outline.merge_size;
        let merge = |graph: &mut Graph, patches, norm| {
            let normed = graph.patch_norm("norm", patches, norm);
            graph.gelu_mlp(["linear_fc1", "linear_fc2"], normed, [token_width, outline.output_size], Gelu::Exact)
        };

        let mut encoder = Encoder::new(outline.clone(), TOWER, |graph, pixels| {
            let embedded = graph.patch_embedding("patch_embed.proj", pixels, &outline, true);
            graph.add_patch_positions("pos_embed", embedded, table_side)
        })?;
        for index in 0..vision.size("depth", 1 << 8)? {
            encoder.block(&format!("{TOWER}.blocks.{index}"), AttentionScope::Tile, |graph, input| {
                let (middle, normed) = attend(graph, input, norm, attention);
                let mixed = graph.gelu_mlp(["mlp.linear_fc1", "mlp.linear_fc2"], normed, mlp_widths, gelu);
                graph.add(middle, mixed)
            })?;
            if let Some(number) = self.deepstack_blocks.iter().position(|&block| block == index) {
                // These normalise a token's patches together, where the last merger takes each alone.
                let joint_norm = PatchNorm::layer(token_width, TOWER_NORM_EPS);
                let module = format!("{TOWER}.deepstack_merger_list.{number}");
                encoder.merger(&module, |graph, patches| merge(graph, patches, joint_norm))?;
            }
        }
        encoder.merger(&format!("{TOWER}.merger"), |graph, patches| merge(graph, patches, norm))?;
        Ok(encoder)
    }
}

//! Qwen2.5-VL: Qwen2 with a rope over three axes, behind an encoder most of whose blocks attend within windows.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    AttentionScope, ConfigFile, Encoder, Family, GatedMlp, Gelu, Graph, Outline, PatchNorm, RopeAxes, Value,
};

use crate::qwen_vision::{TOWER, TOWER_NORM_EPS, attend, read_tower, within_vision_model};
use crate::qwen2::Qwen2;

pub struct Qwen2_5Vl {
    text: Qwen2,
}

impl Family for Qwen2_5Vl {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.enter_text_model("qwen2")?;
        config.assume(json!({ "max_window_layers": 80, "rms_norm_eps": 1e-5, "rope_theta": 1e6 }));
        Ok(Self { text: Qwen2::read(config)? })
    }

    fn outline(&self) -> Outline {
        let mut outline = within_vision_model(self.text.outline());
        // The releases have the names from before transformers nested the text model.
        outline.stored_prefixes.push(("visual.".into(), format!("{TOWER}.")));
        outline.encoder_prefixes.push("visual.".into());
        outline
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        self.text.layer(index, graph, input)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        self.text.head(graph, input)
    }

    fn encoder(&self, config: &mut ConfigFile) -> Result<Option<Encoder>> {
        let Some(mut vision) = config.vision_config()? else { return Ok(None) };
        vision.set_defaults(json!({
            "depth": 32,
            "fullatt_block_indexes": [7, 15, 23, 31],
            "hidden_size": 3584,
            "intermediate_size": 3420,
            "patch_size": 14,
            "window_size": 112,
        }));
        let (mut outline, attention) = read_tower(config, &mut vision, 151_655)?;
        outline.rope_axes = Some(RopeAxes::Sections(config.rope_sections([16, 24, 24])?));
        let token_side = outline.patch_size * outline.merge_size;
        outline.window_size = match vision.size("window_size", 1 << 14)? / token_side {
            0 => return Err(vision.refusal("window_size", "must be at least `patch_size` times `spatial_merge_size`")),
            tokens => Some(tokens),
        };
        let width = outline.hidden_size;
        let norm = PatchNorm::rms(width, TOWER_NORM_EPS);
        let mut mlp = GatedMlp::new(vision.size("intermediate_size", 1 << 18)?, vision.activation("hidden_act")?);
        mlp.has_bias = true;
        let unwindowed: Vec<i64> = vision.required("fullatt_block_indexes")?;

        let mut encoder = Encoder::new(outline.clone(), TOWER, |graph, pixels| {
            graph.patch_embedding("patch_embed.proj", pixels, &outline, false)
        })?;
        for index in 0..vision.size("depth", 1 << 8)? {
            let scope = if unwindowed.contains(&index) { AttentionScope::Tile } else { AttentionScope::Window };
            encoder.block(&format!("{TOWER}.blocks.{index}"), scope, |graph, input| {
                let (middle, normed) = attend(graph, input, norm, attention);
                let mixed = graph.gated_mlp("mlp", normed, mlp);
                graph.add(middle, mixed)
            })?;
        }
        encoder.merger(&format!("{TOWER}.merger"), |graph, patches| {
            let widths = [graph.shape(patches).width, outline.output_size];
            let normed = graph.patch_norm("ln_q", patches, norm);
            graph.gelu_mlp(["mlp.0", "mlp.2"], normed, widths, Gelu::Exact)
        })?;
        Ok(Some(encoder))
    }
}

//! The parts of a vision tower that several of Qwen's families share.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    AttentionScope, ConfigFile, Encoder, EncoderOutline, Gelu, Graph, Outline, PatchAttention, PatchNorm, RopeAxes,
    Value,
};

/// The module of the encoder, in all of Qwen's models.
pub const TOWER: &str = "model.visual";
/// transformers reads no setting for this.
pub const TOWER_NORM_EPS: f64 = 1e-6;

/// The `outline` of a text model, with the names that it has within one of Qwen's vision models.
pub fn within_vision_model(mut outline: Outline) -> Outline {
    outline.stored_prefixes = vec![("model.language_model.".into(), "model.".into())];
    outline.encoder_prefixes = vec![format!("{TOWER}.")];
    outline.layers_module_in_peft = Some("model.language_model.layers".into());
    outline
}

/// The settings in `vision` that all of Qwen's encoders have. `config` is that of the text model.
pub fn read_tower(
    config: &ConfigFile,
    vision: &mut ConfigFile,
    usual_image_token_id: u32,
) -> Result<(EncoderOutline, PatchAttention)> {
    vision.set_defaults(
        json!({ "num_heads": 16, "out_hidden_size": 3584, "spatial_merge_size": 2, "temporal_patch_size": 2 }),
    );
    let mut outline = EncoderOutline::new(
        vision.size("hidden_size", 1 << 14)?,
        vision.size("out_hidden_size", 1 << 18)?,
        vision.size("patch_size", 1 << 7)?,
        vision.size("spatial_merge_size", 1 << 4)?,
        config.outer_config().optional("image_token_id")?.unwrap_or(usual_image_token_id),
    );
    outline.temporal_patch_size = vision.size("temporal_patch_size", 1 << 4)?;

    let mut attention = PatchAttention::new(vision.size("num_heads", outline.hidden_size)?);
    let rope: serde_json::Value = vision.optional("rope_parameters")?.unwrap_or_default();
    attention.rope_theta = Some(rope["rope_theta"].as_f64().unwrap_or(10_000.0));
    Ok((outline, attention))
}

/// The first half of a block of any of Qwen's encoders. It gives the stream, and the norm of that which the MLP takes.
pub fn attend(graph: &mut Graph, input: Value, norm: PatchNorm, attention: PatchAttention) -> (Value, Value) {
    let width = graph.shape(input).width;
    let normed = graph.patch_norm("norm1", input, norm);
    let projected = graph.linear("attn.qkv", normed, 3 * width, true);
    let attended = graph.patch_attention(projected, attention);
    let update = graph.linear("attn.proj", attended, width, true);
    let middle = graph.add(input, update);
    (middle, graph.patch_norm("norm2", middle, norm))
}

/// The encoder of Qwen3-VL and Qwen3.5, by the settings in which the two differ.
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

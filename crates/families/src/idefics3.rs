//! Idefics3 and SmolVLM: Llama behind a SigLIP encoder, which takes square tiles of one size.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    AttentionScope, ConfigFile, Encoder, EncoderOutline, Family, Graph, Outline, PatchAttention, PatchNorm, Projection,
    Value,
};

use crate::llama::Llama;

const TOWER: &str = "model.vision_model";

pub struct Idefics3 {
    text: Llama,
}

impl Family for Idefics3 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        let text_config: serde_json::Value = config.stored("text_config")?.unwrap_or_default();
        if text_config["model_type"].as_str().is_some_and(|model_type| model_type != "llama") {
            return Err(config.refusal("text_config", "must have the `model_type` llama"));
        }
        config.assume(json!({ "tie_word_embeddings": false }));
        config.enter_text_model("llama")?;
        Ok(Self { text: Llama::read(config)? })
    }

    fn outline(&self) -> Outline {
        let mut outline = self.text.outline();
        outline.stored_prefixes = vec![("model.text_model.".into(), "model.".into())];
        outline.encoder_prefixes = vec![format!("{TOWER}."), "model.connector.".into()];
        outline.layers_module_in_peft = Some("model.text_model.layers".into());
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
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_size": 1152,
            "image_size": 224,
            "intermediate_size": 3072,
            "layer_norm_eps": 1e-6,
            "num_attention_heads": 16,
            "num_hidden_layers": 12,
            "patch_size": 32,
        }));
        let mut outer = config.outer_config();
        outer.set_defaults(json!({ "image_token_id": 128_257, "scale_factor": 2 }));

        let width = vision.size("hidden_size", 1 << 14)?;
        let mlp_widths = [vision.size("intermediate_size", 1 << 18)?, width];
        let attention = PatchAttention::new(vision.size("num_attention_heads", width)?);
        let norm = PatchNorm::layer(width, vision.positive("layer_norm_eps")?);
        let gelu = vision.gelu("hidden_act")?;
        let output_size = self.text.outline().hidden_size;
        let tile_size = vision.size("image_size", 1 << 12)?;
        let patch_size = vision.size("patch_size", 1 << 7)?;
        let merge_size = outer.size("scale_factor", 1 << 4)?;
        if tile_size % (patch_size * merge_size) != 0 {
            return Err(vision.refusal("image_size", "must be a multiple of `patch_size` times `scale_factor`"));
        }
        let mut outline =
            EncoderOutline::new(width, output_size, patch_size, merge_size, outer.required("image_token_id")?);
        outline.tile_size = Some(tile_size);

        let mut encoder = Encoder::new(outline.clone(), &format!("{TOWER}.embeddings"), |graph, pixels| {
            let embedded = graph.patch_embedding("patch_embedding", pixels, &outline, true);
            graph.add_patch_positions("position_embedding", embedded, tile_size / patch_size)
        })?;
        for index in 0..vision.size("num_hidden_layers", 1 << 8)? {
            encoder.block(&format!("{TOWER}.encoder.layers.{index}"), AttentionScope::Tile, |graph, input| {
                let normed = graph.patch_norm("layer_norm1", input, norm);
                let projections = ["q", "k", "v"].map(|name| Projection::new(format!("self_attn.{name}_proj"), width));
                let projected = graph.split_linear(&projections, normed, true);
                let attended = graph.patch_attention(projected, attention);
                let update = graph.linear("self_attn.out_proj", attended, width, true);
                let middle = graph.add(input, update);

                let normed = graph.patch_norm("layer_norm2", middle, norm);
                let mixed = graph.gelu_mlp(["mlp.fc1", "mlp.fc2"], normed, mlp_widths, gelu);
                graph.add(middle, mixed)
            })?;
        }
        encoder.merger("model", |graph, patches| {
            let normed = graph.patch_norm("vision_model.post_layernorm", patches, norm);
            graph.linear("connector.modality_projection.proj", normed, output_size, false)
        })?;
        Ok(Some(encoder))
    }
}

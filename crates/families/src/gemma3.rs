//! The text model of Gemma 3: a norm before and after each block, and five sliding-window layers to each full one.
//!
//! The larger releases also take images. Their text model is read from within them.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, Family, GatedMlp, Graph, Norm, Outline, QueryKeyNorm, RopeOptions, Value,
};

/// The prefixes of the text model's tensors in a multimodal checkpoint, as released and as transformers names them.
const TEXT_PREFIXES: [(&str, &str); 3] =
    [("language_model.model.", "model."), ("language_model.lm_head.", "lm_head."), ("model.language_model.", "model.")];
const IMAGE_PREFIXES: [&str; 4] =
    ["vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."];

pub struct Gemma3 {
    dimensions: Dimensions,
    norm: Norm,
    /// By layer.
    attention: Vec<Attention>,
    mlp: GatedMlp,
    logit_cap: Option<f64>,
    /// Whether its files are those of a model that also takes images.
    is_multimodal: bool,
}

impl Family for Gemma3 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        let is_multimodal = config.enter_text_model("gemma3_text")?;
        config.set_defaults(json!({
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "max_position_embeddings": 131_072,
            "num_attention_heads": 8,
            "num_hidden_layers": 26,
            "num_key_value_heads": 4,
            "pad_token_id": 0,
            "query_pre_attn_scalar": 256,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": true,
            "vocab_size": 262_208,
        }));
        let dimensions = Dimensions::read(config)?;
        let norm = config.rms_norm()?.adding_one();
        Ok(Self {
            attention: read_attention(config, &dimensions, norm)?,
            mlp: GatedMlp::new(dimensions.intermediate_size, config.activation("hidden_activation")?),
            logit_cap: read_logit_cap(config, is_multimodal)?,
            dimensions,
            norm,
            is_multimodal,
        })
    }

    fn outline(&self) -> Outline {
        let mut outline = self.dimensions.outline();
        outline.embedding_scale = (self.dimensions.hidden_size as f64).sqrt();
        outline.logit_cap = self.logit_cap;
        outline.overflows_f16 = true;
        // The text model alone needs these too, for an adapter that was made on the whole.
        outline.stored_prefixes = TEXT_PREFIXES.map(|(stored, own)| (stored.into(), own.into())).into();
        outline.skipped_prefixes = IMAGE_PREFIXES.map(String::from).into();
        if self.is_multimodal {
            outline.layers_module_in_peft = Some("model.language_model.layers".into());
        }
        outline
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("input_layernorm", input, self.norm);
        let attended = graph.attention("self_attn", normed, &self.attention[index]);
        let update = graph.rms_norm("post_attention_layernorm", attended, self.norm);
        let middle = graph.add(input, update);

        let normed = graph.rms_norm("pre_feedforward_layernorm", middle, self.norm);
        let mixed = graph.gated_mlp("mlp", normed, self.mlp);
        let update = graph.rms_norm("post_feedforward_layernorm", mixed, self.norm);
        graph.add(middle, update)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, self.norm)
    }
}

/// The attention of each layer.
fn read_attention(config: &mut ConfigFile, dimensions: &Dimensions, norm: Norm) -> Result<Vec<Attention>> {
    if config.flag("use_bidirectional_attention")? {
        return Err(config.refusal("use_bidirectional_attention", "is not supported; use a causal model"));
    }
    if config.optional::<f64>("attn_logit_softcapping")?.is_some() {
        return Err(config.refusal("attn_logit_softcapping", "must be null, since transformers does not apply it"));
    }
    let options = RopeOptions::new(dimensions.head_dim, 1_000_000.0).counting_linear_scaling();
    let ropes = config.ropes_by_layer_type(options, Some("rope_local_base_freq"), 10_000.0)?;
    let scale = config.positive("query_pre_attn_scalar")?.powf(-0.5);
    let has_bias = config.flag("attention_bias")?;
    let of_layer = |window| {
        let mut attention = dimensions.attention(ropes.of_layer(window)).with_window(window);
        attention.scale = Some(scale);
        attention.query_key_norm = Some(QueryKeyNorm::PerHead(norm));
        attention.has_qkv_bias = has_bias;
        attention.has_output_bias = has_bias;
        attention
    };

    Ok(layer_windows(config, dimensions.num_hidden_layers)?.into_iter().map(of_layer).collect())
}

/// The window of each layer. Unless the file lists their types, the last of every few layers has none.
fn layer_windows(config: &mut ConfigFile, num_layers: usize) -> Result<Vec<Option<usize>>> {
    let window = config.sliding_window()?;
    if config.lists_layer_types(num_layers)? {
        return config.layer_windows(num_layers, window, |_| false);
    }
    let period = config.size("sliding_window_pattern", 1 << 12)? as usize;
    config.layer_windows(num_layers, window, |index| (index + 1) % period != 0)
}

fn read_logit_cap(config: &mut ConfigFile, is_multimodal: bool) -> Result<Option<f64>> {
    const KEY: &str = "final_logit_softcapping";
    match config.optional::<f64>(KEY)? {
        None => Ok(None),
        Some(_) if is_multimodal => {
            Err(config.refusal(KEY, "must be null, since transformers does not apply it in a multimodal model"))
        }
        Some(_) => config.positive(KEY).map(Some),
    }
}

//! Nemotron-H and Nemotron 3 Nano. A layer is one norm and one block: Mamba-2, attention with no rope, an MLP or experts.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{
    Attention, ConfigFile, Dimensions, ExpertActivation, Experts, Family, Graph, Mamba2, Norm, Outline, RecurrenceRule,
    Rope, Value,
};

const LISTED_BLOCKS: &str = "layers_block_type";
const PATTERN: &str = "hybrid_override_pattern";

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

pub struct NemotronH {
    dimensions: Dimensions,
    max_positions: usize,
    norm: Norm,
    /// By layer.
    blocks: Vec<Block>,
    mamba: Mamba2,
    attention: Attention,
    has_mlp_bias: bool,
    /// The routed experts and the width of the shared one, if any layer has them.
    mixture: Option<(Experts, i64)>,
}

impl Family for NemotronH {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        let blocks = read_blocks(config)?;
        config.set_defaults(json!({
            "head_dim": 128,
            "layer_norm_epsilon": 1e-5,
            "max_position_embeddings": 4096,
            "num_hidden_layers": blocks.len(),
            "num_key_value_heads": 8,
            "pad_token_id": 0,
        }));
        let dimensions = Dimensions::read(config)?;
        if dimensions.num_hidden_layers != blocks.len() {
            return Err(config.refusal("num_hidden_layers", &format!("must be {}, one for each block", blocks.len())));
        }
        if config.optional::<String>("mlp_hidden_act")?.is_some_and(|name| name != "relu2") {
            return Err(config.refusal("mlp_hidden_act", "must be relu2"));
        }
        let norm = config.rms_norm_from("layer_norm_epsilon")?;
        Ok(Self {
            max_positions: config.size("max_position_embeddings", 1 << 30)? as usize,
            mamba: read_mamba(config, norm)?,
            attention: dimensions.attention(Rope::none()),
            has_mlp_bias: config.flag("mlp_bias")?,
            mixture: blocks.contains(&Block::Experts).then(|| read_mixture(config)).transpose()?,
            dimensions,
            norm,
            blocks,
        })
    }

    fn outline(&self) -> Outline {
        let mut outline = self.dimensions.outline();
        outline.max_positions = Some(self.max_positions);
        // The releases call the model `backbone`, and transformers renames that as it loads them.
        outline.embedding_module = "backbone.embeddings".into();
        outline.layers_module = "backbone.layers".into();
        outline.layers_module_in_peft = Some("model.layers".into());
        outline.stored_prefixes = vec![("model.".into(), "backbone.".into())];
        outline.skipped_prefixes = vec!["mtp.".into()];
        outline
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("norm", input, self.norm);
        let mut stream = input;
        let update = match (self.blocks[index], self.mixture) {
            (Block::Mamba, _) => graph.mamba2("mixer", normed, self.mamba),
            (Block::Attention, _) => graph.attention("mixer", normed, &self.attention),
            (Block::Experts, Some((experts, shared_size))) => {
                let routed = graph.experts("mixer", normed, experts);
                stream = graph.add(input, routed);
                graph.squared_relu_mlp("mixer.shared_experts", normed, shared_size, self.has_mlp_bias)
            }
            _ => graph.squared_relu_mlp("mixer", normed, self.dimensions.intermediate_size, self.has_mlp_bias),
        };
        graph.add(stream, update)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("backbone.norm_f", input, self.norm)
    }
}

/// The block of each layer. The releases give one character for each, and transformers saves a list of names.
fn read_blocks(config: &mut ConfigFile) -> Result<Vec<Block>> {
    let (key, names) = match config.optional::<Vec<String>>(LISTED_BLOCKS)? {
        Some(names) => (LISTED_BLOCKS, names),
        None => (PATTERN, config.required::<String>(PATTERN)?.chars().map(String::from).collect()),
    };
    let block = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Block::Mamba),
        "*" | "attention" | "full_attention" => Ok(Block::Attention),
        "-" | "mlp" => Ok(Block::Mlp),
        "E" | "moe" => Ok(Block::Experts),
        other => Err(config.refusal(key, &format!("has {other:?}, which is no known kind of layer"))),
    };
    names.iter().map(block).collect()
}

fn read_mamba(config: &mut ConfigFile, norm: Norm) -> Result<Mamba2> {
    config.set_defaults(json!({
        "conv_kernel": 4,
        "mamba_head_dim": 64,
        "mamba_num_heads": 128,
        "n_groups": 8,
        "ssm_state_size": 128,
        "use_conv_bias": true,
    }));
    if config.optional::<String>("mamba_hidden_act")?.is_some_and(|name| name != "silu") {
        return Err(config.refusal("mamba_hidden_act", "must be silu"));
    }
    // An upper limit that is no number is infinity, which JSON has to spell in some other way.
    let limits = config.stored::<[serde_json::Value; 2]>("time_step_limit")?;
    if limits.is_some_and(|[lowest, highest]| lowest.as_f64() != Some(0.0) || highest.is_number()) {
        return Err(config.refusal("time_step_limit", "must be from 0 to infinity, since decoding does not apply it"));
    }
    let shape_keys = ["n_groups", "ssm_state_size", "mamba_num_heads", "mamba_head_dim", "conv_kernel"];
    let mut mamba = Mamba2::new(config.recurrent_shape(RecurrenceRule::Mamba2, shape_keys)?, norm);
    mamba.has_bias = config.flag("use_bias")?;
    mamba.has_convolution_bias = config.flag("use_conv_bias")?;
    Ok(mamba)
}

fn read_mixture(config: &mut ConfigFile) -> Result<(Experts, i64)> {
    config.set_defaults(json!({ "n_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0, "topk_group": 1 }));
    if config.optional::<i64>("moe_latent_size")?.is_some() {
        return Err(
            config.refusal("moe_latent_size", "is not supported; use a model whose experts read the residual stream")
        );
    }
    let counts = config.expert_counts("n_routed_experts")?;
    let mut experts =
        Experts::new(counts, config.size("moe_intermediate_size", 1 << 22)?, ExpertActivation::SquaredRelu);
    experts.renormalises = config.flag("norm_topk_prob")?;
    experts.sigmoid = Some(config.sigmoid_router(counts)?);
    Ok((experts, config.size("moe_shared_expert_intermediate_size", 1 << 22)?))
}

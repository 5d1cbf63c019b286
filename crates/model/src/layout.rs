//! Where each parameter lies in its shard's flat buffer. Gradients and moments have the same layout.

use std::fmt;
use std::ops::Range;

use tch::Tensor;
use tidepool_world::Portion;

use crate::split::Split;
use crate::{Architecture, Output};

/// A part of a model that is placed as a whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Shard {
    /// The token embeddings, which are also the output weights when the two are tied.
    Embedding,
    /// One decoder layer.
    Layer(usize),
    /// The final norm, and the output weights unless they are tied.
    Head,
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedding => formatter.write_str("embedding"),
            Self::Layer(index) => write!(formatter, "layer {index}"),
            Self::Head => formatter.write_str("head"),
        }
    }
}

/// What a parameter is to the model. Optimizers group parameters by it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParameterRole {
    /// The weight of a projection within a layer, or a factor of its adapter.
    Matrix,
    /// The token embeddings, whether or not the output weights are tied to them.
    Embedding,
    /// The projection to logits or to a value.
    Output,
    /// The weight of a norm.
    Norm,
    /// A bias.
    Bias,
}

/// One tensor of a Hugging Face checkpoint.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the checkpoint.
    pub name: String,
    /// The shape of what this rank holds of it.
    pub shape: Vec<i64>,
    /// Its first element's place in the buffer.
    pub offset: i64,
    /// What it is to the model.
    pub role: ParameterRole,
    pub(crate) split: Option<Split>,
}

impl Parameter {
    /// A whole one, with a buffer to itself.
    pub(crate) fn alone(name: impl Into<String>, shape: impl Into<Vec<i64>>) -> Self {
        Self { name: name.into(), shape: shape.into(), offset: 0, role: ParameterRole::Matrix, split: None }
    }

    /// How many elements it has.
    pub fn elements(&self) -> i64 {
        self.shape.iter().product()
    }

    /// Whether it belongs to a value head, which a base model's files do not hold.
    pub fn is_of_value_head(&self) -> bool {
        self.name.starts_with(VALUE_HEAD)
    }

    /// Its part of a shard's buffer.
    pub fn view(&self, buffer: &Tensor) -> Tensor {
        buffer.narrow(0, self.offset, self.elements()).view(&self.shape[..])
    }
}

/// A shard's parameters, in order. Projections that are computed as one are neighbours.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Layout {
    /// The parameters, with no gaps between them.
    pub parameters: Vec<Parameter>,
    /// The length of the buffer.
    pub elements: i64,
    prefix: String,
}

impl Layout {
    /// Each parameter's name, and its shape in a checkpoint.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<i64>)> {
        self.parameters.iter().map(|parameter| (parameter.name.clone(), parameter.whole_shape()))
    }

    /// What the elements `slice` of the buffer are of each parameter.
    pub fn portions(&self, slice: &Range<i64>) -> impl Iterator<Item = Portion> {
        self.parameters.iter().map(|parameter| {
            let within = |at: i64| (at - parameter.offset).clamp(0, parameter.elements()) as u64;
            let mut portion = parameter.portion();
            portion.held = within(slice.start)..within(slice.end);
            portion
        })
    }

    pub(crate) fn with_prefix(prefix: String) -> Self {
        Self { prefix, ..Self::default() }
    }

    /// The view of `modules`, which are neighbours, as one tensor joined along the first axis. None if they are absent.
    fn fused(&self, buffer: &Tensor, modules: &[&str], suffix: &str) -> Option<Tensor> {
        let is_first = |parameter: &Parameter| {
            let rest = parameter.name[self.prefix.len()..].strip_prefix(modules[0]);
            rest.and_then(|rest| rest.strip_prefix('.')) == Some(suffix)
        };
        let first = self.parameters.iter().position(is_first)?;
        let parts = &self.parameters[first..first + modules.len()];
        let mut fused = parts[0].clone();
        fused.shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        Some(fused.view(buffer))
    }

    pub(crate) fn push(&mut self, module: &str, suffix: &str, shape: &[i64]) {
        let name = format!("{}{module}.{suffix}", self.prefix);
        let role = match (module, shape.len()) {
            _ if suffix == "bias" => ParameterRole::Bias,
            (EMBED_TOKENS, _) => ParameterRole::Embedding,
            (LM_HEAD | VALUE_HEAD | SCORE, _) => ParameterRole::Output,
            (_, 1) => ParameterRole::Norm,
            _ => ParameterRole::Matrix,
        };
        let parameter = Parameter { offset: self.elements, role, ..Parameter::alone(name, shape) };
        self.elements += parameter.elements();
        self.parameters.push(parameter);
    }

    pub(crate) fn push_value_head(&mut self, hidden_size: i64) {
        self.push_projections(&[VALUE_HEAD], &[1], hidden_size, true);
    }

    fn push_projections(&mut self, modules: &[&str], outputs: &[i64], inputs: i64, has_bias: bool) {
        modules.iter().zip(outputs).for_each(|(module, &rows)| self.push(module, "weight", &[rows, inputs]));
        if has_bias {
            modules.iter().zip(outputs).for_each(|(module, &rows)| self.push(module, "bias", &[rows]));
        }
    }
}

/// The buffers in which an operation finds its parameters, or their gradients. A frozen parameter has no gradient.
#[derive(Debug, Default)]
pub struct Buffers<'a>(pub Vec<(&'a Layout, Tensor)>);

impl Buffers<'_> {
    pub(crate) fn get(&self, modules: &[&str], suffix: &str) -> Option<Tensor> {
        self.0.iter().find_map(|(layout, buffer)| layout.fused(buffer, modules, suffix))
    }
}

pub(crate) const EMBED_TOKENS: &str = "model.embed_tokens";
pub(crate) const FINAL_NORM: &str = "model.norm";
pub(crate) const LM_HEAD: &str = "lm_head";
pub(crate) const VALUE_HEAD: &str = "value_head";
pub(crate) const SCORE: &str = "score";
pub(crate) const INPUT_NORM: &str = "input_layernorm";
pub(crate) const QKV: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
pub(crate) const QK_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];
pub(crate) const O_PROJ: [&str; 1] = ["self_attn.o_proj"];
pub(crate) const MLP_NORM: &str = "post_attention_layernorm";
pub(crate) const GATE_UP: [&str; 2] = ["mlp.gate_proj", "mlp.up_proj"];
pub(crate) const DOWN_PROJ: [&str; 1] = ["mlp.down_proj"];

/// The start of the names in a layer.
pub(crate) fn layer_prefix(index: usize) -> String {
    format!("model.layers.{index}.")
}

impl Architecture {
    /// Every shard, in the order of a forward pass.
    pub fn shards(&self) -> impl Iterator<Item = Shard> + use<> {
        [Shard::Embedding].into_iter().chain((0..self.num_hidden_layers).map(Shard::Layer)).chain([Shard::Head])
    }

    /// The shards that the head computes with.
    pub fn head_shards(&self) -> impl Iterator<Item = Shard> + use<> {
        [Shard::Head].into_iter().chain(self.tie_word_embeddings.then_some(Shard::Embedding))
    }

    /// The parameters of `shard`.
    pub fn layout(&self, shard: Shard) -> Layout {
        let (hidden, intermediate) = (self.hidden_size, self.intermediate_size);
        let (queries, keys) = (self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim);
        let mut layout = Layout::default();
        match shard {
            Shard::Embedding => layout.push(EMBED_TOKENS, "weight", &[self.vocab_size, hidden]),
            Shard::Layer(index) => {
                layout.prefix = layer_prefix(index);
                layout.push(INPUT_NORM, "weight", &[hidden]);
                layout.push_projections(&QKV, &[queries, keys, keys], hidden, self.qkv_bias);
                if self.qk_norm {
                    QK_NORMS.iter().for_each(|norm| layout.push(norm, "weight", &[self.head_dim]));
                }
                layout.push_projections(&O_PROJ, &[hidden], queries, self.o_bias);
                layout.push(MLP_NORM, "weight", &[hidden]);
                layout.push_projections(&GATE_UP, &[intermediate; 2], hidden, self.mlp_bias);
                layout.push_projections(&DOWN_PROJ, &[hidden], intermediate, self.mlp_bias);
            }
            Shard::Head => {
                layout.push(FINAL_NORM, "weight", &[hidden]);
                match self.output {
                    Output::Tokens if self.tie_word_embeddings => {}
                    Output::Tokens => layout.push(LM_HEAD, "weight", &[self.vocab_size, hidden]),
                    Output::Value => layout.push_value_head(hidden),
                    Output::Score => layout.push(SCORE, "weight", &[1, hidden]),
                }
            }
        }
        layout
    }

    /// The parameters of every shard, in order.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.shards().flat_map(|shard| self.layout(shard).parameters)
    }

    /// How many parameters the model has.
    pub fn parameter_count(&self) -> u64 {
        self.shards().map(|shard| self.layout(shard).elements as u64).sum()
    }
}

//! Where each parameter lies in its shard's flat buffer. Gradients and moments have the same layout.

use std::fmt;

use tch::Tensor;

use crate::Architecture;

/// A part of a model that is placed as a whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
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

/// One tensor of a Hugging Face checkpoint.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the checkpoint.
    pub name: String,
    /// Its shape.
    pub shape: Vec<i64>,
    /// Its first element's place in the buffer.
    pub offset: i64,
}

impl Parameter {
    /// How many elements it has.
    pub fn elements(&self) -> i64 {
        self.shape.iter().product()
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
    /// The view of `modules`, which are neighbours, as one tensor joined along the first axis. None if they are absent.
    pub(crate) fn fused(&self, buffer: &Tensor, modules: &[&str], suffix: &str) -> Option<Tensor> {
        let name = format!("{}{}.{suffix}", self.prefix, modules[0]);
        let first = self.parameters.iter().position(|parameter| parameter.name == name)?;
        let parts = &self.parameters[first..first + modules.len()];
        let mut fused = parts[0].clone();
        fused.shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        Some(fused.view(buffer))
    }

    fn push(&mut self, module: &str, suffix: &str, shape: &[i64]) {
        let name = format!("{}{module}.{suffix}", self.prefix);
        let parameter = Parameter { name, shape: shape.into(), offset: self.elements };
        self.elements += parameter.elements();
        self.parameters.push(parameter);
    }

    fn push_projections(&mut self, modules: &[&str], outputs: &[i64], inputs: i64, has_bias: bool) {
        modules.iter().zip(outputs).for_each(|(module, &rows)| self.push(module, "weight", &[rows, inputs]));
        if has_bias {
            modules.iter().zip(outputs).for_each(|(module, &rows)| self.push(module, "bias", &[rows]));
        }
    }
}

pub(crate) const EMBED_TOKENS: &str = "model.embed_tokens";
pub(crate) const FINAL_NORM: &str = "model.norm";
pub(crate) const LM_HEAD: &str = "lm_head";
pub(crate) const INPUT_NORM: &str = "input_layernorm";
pub(crate) const QKV: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
pub(crate) const QK_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];
pub(crate) const O_PROJ: [&str; 1] = ["self_attn.o_proj"];
pub(crate) const MLP_NORM: &str = "post_attention_layernorm";
pub(crate) const GATE_UP: [&str; 2] = ["mlp.gate_proj", "mlp.up_proj"];
pub(crate) const DOWN_PROJ: [&str; 1] = ["mlp.down_proj"];

impl Architecture {
    /// Every shard, in the order of a forward pass.
    pub fn shards(&self) -> impl Iterator<Item = Shard> + use<> {
        [Shard::Embedding].into_iter().chain((0..self.num_hidden_layers).map(Shard::Layer)).chain([Shard::Head])
    }

    /// The shard that holds the output weights.
    pub fn output_shard(&self) -> Shard {
        if self.tie_word_embeddings { Shard::Embedding } else { Shard::Head }
    }

    /// The parameters of `shard`.
    pub fn layout(&self, shard: Shard) -> Layout {
        let (hidden, intermediate) = (self.hidden_size, self.intermediate_size);
        let (queries, keys) = (self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim);
        let mut layout = Layout::default();
        match shard {
            Shard::Embedding => layout.push(EMBED_TOKENS, "weight", &[self.vocab_size, hidden]),
            Shard::Layer(index) => {
                layout.prefix = format!("model.layers.{index}.");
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
                if !self.tie_word_embeddings {
                    layout.push(LM_HEAD, "weight", &[self.vocab_size, hidden]);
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

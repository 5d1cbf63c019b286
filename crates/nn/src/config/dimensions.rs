//! The settings that most decoders have, under the same keys.

use anyhow::Result;
use serde_json::json;
use tidepool_config::input_error;
use tidepool_kernels::{RecurrenceRule, RecurrentShape};

use super::file::ConfigFile;
use crate::operations::{Attention, Norm, SigmoidRouter};
use crate::outline::Outline;
use crate::rope::Rope;
use crate::routing::ExpertCounts;

/// The sizes of a decoder. Fields are named as in `config.json`.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[expect(missing_docs, reason = "transformers documents these names")]
pub struct Dimensions {
    pub vocab_size: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: usize,
    pub num_attention_heads: i64,
    pub num_key_value_heads: i64,
    pub head_dim: i64,
    pub tie_word_embeddings: bool,
    pub pad_token_id: Option<i64>,
}

impl Dimensions {
    /// Reads and checks them. Without a value or a default, there are as many key-value heads as query heads, and the
    /// heads divide the hidden size among them.
    pub fn read(config: &mut ConfigFile) -> Result<Self> {
        let hidden_size = config.size("hidden_size", 1 << 18)?;
        let num_attention_heads = config.size("num_attention_heads", 1 << 12)?;
        let mut size_or = |key: &str, usual: i64| {
            if config.required::<serde_json::Value>(key).is_err() {
                config.set_defaults(json!({ key: usual }));
            }
            config.size(key, 1 << 12)
        };
        let num_key_value_heads = size_or("num_key_value_heads", num_attention_heads)?;
        let head_dim = size_or("head_dim", hidden_size / num_attention_heads)?;
        if num_attention_heads % num_key_value_heads != 0 || head_dim % 2 != 0 {
            return Err(input_error!(
                "config.json: `num_attention_heads` must be a multiple of `num_key_value_heads`, and `head_dim` even"
            ));
        }
        let vocab_size = config.size("vocab_size", 1 << 24)?;
        let pad_token_id = config.optional("pad_token_id")?;
        if pad_token_id.is_some_and(|id| !(-vocab_size..vocab_size).contains(&id)) {
            return Err(input_error!("config.json: `pad_token_id` must be below `vocab_size`"));
        }
        Ok(Self {
            vocab_size,
            hidden_size,
            intermediate_size: config.size("intermediate_size", 1 << 22)?,
            num_hidden_layers: config.size("num_hidden_layers", 1 << 12)? as usize,
            num_attention_heads,
            num_key_value_heads,
            head_dim,
            tie_word_embeddings: config.flag("tie_word_embeddings")?,
            pad_token_id,
        })
    }

    /// The outline of a model of these sizes, with Llama's names.
    pub fn outline(&self) -> Outline {
        let mut outline = Outline::new(self.vocab_size, self.hidden_size, self.num_hidden_layers);
        outline.tie_word_embeddings = self.tie_word_embeddings;
        outline.pad_token_id = self.pad_token_id;
        outline
    }

    /// Plain attention with these heads.
    pub fn attention(&self, rope: Rope) -> Attention {
        Attention::new(self.num_attention_heads, self.num_key_value_heads, self.head_dim, rope)
    }
}

impl ConfigFile {
    /// The number of experts under `total_key`, of which each token goes through `num_experts_per_tok`.
    pub fn expert_counts(&mut self, total_key: &str) -> Result<ExpertCounts> {
        let total = self.size(total_key, ExpertCounts::MOST)?;
        Ok(ExpertCounts { total, per_token: self.size("num_experts_per_tok", total)? })
    }

    /// The sigmoid router of experts with these `counts`: `n_group`, `topk_group` and `routed_scaling_factor`.
    pub fn sigmoid_router(&mut self, counts: ExpertCounts) -> Result<SigmoidRouter> {
        let groups = self.size("n_group", counts.total)?;
        let chosen_groups = self.size("topk_group", groups)?;
        let group_size = counts.total / groups;
        if counts.total % groups != 0 || group_size < 2 || chosen_groups * group_size < counts.per_token {
            return Err(input_error!(
                "config.json: `n_group` must divide the experts into groups of two or more, and `topk_group` of those \
                 must hold `num_experts_per_tok`"
            ));
        }
        Ok(SigmoidRouter { groups, chosen_groups, scale: self.positive("routed_scaling_factor")? })
    }

    /// The heads of a recurrent layer with `rule`. `keys` are those of its key heads, their size, its value heads, their
    /// size, and the width of its convolution.
    pub fn recurrent_shape(&mut self, rule: RecurrenceRule, keys: [&str; 5]) -> Result<RecurrentShape> {
        let [key_heads, key_dim, value_heads, value_dim, width] = keys;
        let shape = RecurrentShape {
            rule,
            key_heads: self.size(key_heads, 1 << 12)?,
            key_dim: self.size(key_dim, RecurrentShape::MOST_KEY_DIM)?,
            value_heads: self.size(value_heads, 1 << 12)?,
            value_dim: self.size(value_dim, 1 << 12)?,
            convolution_width: self.size(width, 16)?,
        };
        if shape.value_heads % shape.key_heads != 0 {
            Err(self.refusal(value_heads, &format!("must be a multiple of `{key_heads}`")))
        } else if shape.convolution_width < 2 {
            Err(self.refusal(width, "must be at least 2"))
        } else {
            Ok(shape)
        }
    }

    /// The RMS norm whose epsilon is `rms_norm_eps`.
    pub fn rms_norm(&mut self) -> Result<Norm> {
        self.rms_norm_from("rms_norm_eps")
    }

    /// The RMS norm whose epsilon is under `key`.
    pub fn rms_norm_from(&mut self, key: &str) -> Result<Norm> {
        match self.required(key)? {
            eps if eps >= 0.0 => Ok(Norm::new(eps)),
            _ => Err(self.refusal(key, "must not be negative")),
        }
    }
}

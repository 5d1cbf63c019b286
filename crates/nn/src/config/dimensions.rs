//! The settings that most decoders have, under the same keys.

use anyhow::Result;
use serde_json::json;
use tidepool_config::input_error;

use super::file::ConfigFile;
use crate::operations::{Attention, Norm};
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

    /// The RMS norm whose epsilon is `rms_norm_eps`.
    pub fn rms_norm(&mut self) -> Result<Norm> {
        match self.required("rms_norm_eps")? {
            eps if eps >= 0.0 => Ok(Norm::new(eps)),
            _ => Err(input_error!("config.json: `rms_norm_eps` must not be negative")),
        }
    }
}

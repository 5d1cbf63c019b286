//! The shape of a server's model. No route gives its `config.json`, but a worker prints its modules as PyTorch does:
//!
//! ```text
//! LlamaForCausalLM(
//!   (model): LlamaModel(
//!     (embed_tokens): VocabParallelEmbedding(embedding_dim=576, org_vocab_size=49152, tp_size=1)
//!     (layers): ModuleList(
//!       (0-29): 30 x LlamaDecoderLayer(
//! ```

use tidepool_model::Architecture;

#[derive(Debug, Default)]
pub(super) struct ModuleTree(pub String);

impl ModuleTree {
    /// Whether it is in the form above.
    pub fn is_readable(&self) -> bool {
        self.size("embed_tokens", "embedding_dim").is_some()
    }

    /// Among how many devices each tensor is split.
    pub fn tensor_parallel_size(&self) -> i64 {
        self.size("down_proj", "tp_size").unwrap_or(1)
    }

    /// The first way in which it is known to differ from `ours`.
    pub fn difference(&self, ours: &Architecture) -> Option<String> {
        if let Some(family) = self.family().filter(|family| *family != ours.model_type) {
            return Some(format!("`model_type` is {family} and not {}", ours.model_type));
        }
        let devices = self.tensor_parallel_size();
        let whole = |module, key| self.size(module, key)?.checked_mul(devices);
        let sizes = [
            ("vocab_size", self.size("embed_tokens", "org_vocab_size"), ours.vocab_size),
            ("hidden_size", self.size("embed_tokens", "embedding_dim"), ours.hidden_size),
            ("num_hidden_layers", self.num_layers(), ours.num_hidden_layers as i64),
            ("intermediate_size", whole("down_proj", "in_features"), ours.intermediate_size),
            ("head_dim", self.size("attn", "head_size"), ours.head_dim),
            ("num_attention_heads", whole("attn", "num_heads"), ours.num_attention_heads),
            // Each device has at least one.
            ("num_key_value_heads", whole("attn", "num_kv_heads"), ours.num_key_value_heads.max(devices)),
        ];
        sizes.into_iter().find_map(|(key, theirs, ours)| {
            theirs.filter(|&theirs| theirs != ours).map(|theirs| format!("`{key}` is {theirs} and not {ours}"))
        })
    }

    /// None where one class of vLLM's stands for many families.
    fn family(&self) -> Option<String> {
        let name = self.0.split_once("ForCausalLM(")?.0.to_lowercase();
        (name != "transformers" && name.chars().all(|c| c.is_ascii_alphanumeric())).then_some(name)
    }

    /// Layers that another stage of a pipeline holds are listed too, under another class.
    fn num_layers(&self) -> Option<i64> {
        let last_index = |line: &str| {
            let (indices, _) = line.trim_start().strip_prefix('(')?.split_once("): ")?;
            indices.rsplit(['-', ' ']).next()?.parse::<i64>().ok()
        };
        self.0.lines().filter_map(last_index).max()?.checked_add(1)
    }

    /// The argument `key` of the first module named `module`.
    fn size(&self, module: &str, key: &str) -> Option<i64> {
        let arguments = self.0.split_once(&format!("({module}): "))?.1.lines().next()?;
        arguments.split(['(', ',', ' ', ')']).find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
    }
}

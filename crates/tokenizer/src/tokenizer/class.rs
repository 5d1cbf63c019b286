//! The steps that transformers 5 takes from a tokenizer's Python class rather than from `tokenizer.json`.
//!
//! The two can disagree. SmolLM2's file splits off digits first and its class does not, which changes the ids of
//! `"a  1"`. The class is followed, because an exported model will be run with it.

use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer};

use super::settings::TokenizerSettings;

/// How Qwen's tokenizers cut text into words.
const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Qwen3.5's rule differs in keeping combining marks within a word, which Hindi and Thai are full of.
const QWEN3_5_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// The types of model for which transformers' `AutoTokenizer` ignores the declared class, and keeps to the file.
/// Types that no built-in family has are listed too, so that a plugin's family gets the right ids.
const TYPES_WITHOUT_CLASS: &[&str] = &[
    "ernie4_5",
    "ernie4_5_moe",
    "flex_olmo",
    "glm",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_bigcode",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "granitemoeshared",
    "hyperclovax",
    "internlm3",
    "iquestcoder",
    "jamba",
    "kimi_linear",
    "mimo_v2_flash",
    "minicpm3",
    "minimax_m2",
    "ministral",
    "ministral3",
    "mistral",
    "mixtral",
    "nemotron",
    "olmo2",
    "olmo3",
    "olmo_hybrid",
    "persimmon",
    "phi3",
    "phimoe",
    "stablelm",
];

/// Gives `backend` the normalizer and pre-tokenizer of its class, if it has its own and they suit the vocabulary.
pub(super) fn apply(backend: &mut Tokenizer, settings: &TokenizerSettings) -> tokenizers::Result<()> {
    let is_bpe = matches!(backend.get_model(), ModelWrapper::BPE(_));
    if !is_bpe || TYPES_WITHOUT_CLASS.contains(&settings.model_type.as_str()) {
        return Ok(());
    }
    let class = match (settings.model_type.as_str(), settings.config["tokenizer_class"].as_str()) {
        ("qwen2", _) | ("qwen3" | "qwen3_moe" | "qwen3_next", None) => "Qwen2Tokenizer",
        ("qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text", _) => "Qwen3_5Tokenizer",
        (_, declared) => declared.unwrap_or_default().trim_end_matches("Fast"),
    };
    let add_prefix_space = settings.config["add_prefix_space"].as_bool();
    let byte_level = ByteLevel::default().add_prefix_space(add_prefix_space.unwrap_or(false));
    let is_byte_level = backend.get_pre_tokenizer().is_some_and(maps_bytes);

    let (normalizer, pre_tokenizer): (Option<NormalizerWrapper>, PreTokenizerWrapper) = match class {
        "GPT2Tokenizer" if is_byte_level => (None, byte_level.into()),
        "Qwen2Tokenizer" | "Qwen3_5Tokenizer" if is_byte_level => {
            let pattern = if class == "Qwen2Tokenizer" { QWEN_WORDS } else { QWEN3_5_WORDS };
            let words = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false)?;
            (Some(NFC.into()), Sequence::new(vec![words.into(), byte_level.use_regex(false).into()]).into())
        }
        "LlamaTokenizer" if !is_byte_level => {
            let prepend = match add_prefix_space {
                Some(false) => PrependScheme::Never,
                _ if settings.config["legacy"] == true => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            (None, Metaspace::new('▁', prepend, false).into())
        }
        _ => return Ok(()),
    };
    backend.with_normalizer(normalizer)?.with_pre_tokenizer(Some(pre_tokenizer));
    Ok(())
}

fn maps_bytes(pre_tokenizer: &PreTokenizerWrapper) -> bool {
    match pre_tokenizer {
        PreTokenizerWrapper::ByteLevel(_) => true,
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().any(maps_bytes),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tidepool_config::Data;

    use crate::Prompt;
    use crate::testing::tokenizer;

    fn encode(file: &Value, model_type: &str, class: &str, text: &str) -> Vec<u32> {
        let file = file.to_string();
        let config = json!({"model_type": model_type}).to_string();
        let settings = json!({"tokenizer_class": class}).to_string();
        let files = [("tokenizer.json", &*file), ("config.json", &config), ("tokenizer_config.json", &settings)];
        tokenizer(&files, &Data::default()).unwrap().encode_prompt(&Prompt::Text(text.into())).unwrap()
    }

    #[test]
    fn byte_level_classes_replace_the_files_rules() {
        let file = json!({
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Digits", "individual_digits": true},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
            ]},
            "model": {"type": "BPE", "vocab": {"a": 0, "Ġ": 1, "1": 2, "ĠĠ": 3, "11": 4}, "merges": ["Ġ Ġ", "1 1"]},
        });
        assert_eq!(encode(&file, "llama", "PreTrainedTokenizerFast", "a  11"), [0, 3, 2, 2]);
        assert_eq!(encode(&file, "llama", "GPT2Tokenizer", "a  11"), [0, 1, 1, 4]);
        assert_eq!(encode(&file, "qwen2", "LlamaTokenizerFast", "a  11"), [0, 1, 1, 2, 2]);
        for model_type in ["granite", "olmo2", "olmo3", "phi3"] {
            assert_eq!(encode(&file, model_type, "GPT2Tokenizer", "a  11"), [0, 3, 2, 2], "{model_type}");
        }
    }

    #[test]
    fn qwen3_5_keeps_a_combining_mark_with_its_letter() {
        // These are the bytes of U+0332, a combining low line.
        let file = json!({
            "added_tokens": [],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
            "model": {"type": "BPE", "vocab": {"a": 0, "Ì": 1, "²": 2, "aÌ": 3}, "merges": ["a Ì"]},
        });
        assert_eq!(encode(&file, "qwen3_next", "Qwen2Tokenizer", "a\u{332}"), [0, 1, 2]);
        for model_type in ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"] {
            assert_eq!(encode(&file, model_type, "Qwen2Tokenizer", "a\u{332}"), [3, 2], "{model_type}");
        }
    }

    #[test]
    fn llamas_class_does_not_double_a_leading_space() {
        let file = json!({
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]},
            "model": {"type": "BPE", "vocab": {"a": 0, "▁": 1, "▁a": 2}, "merges": ["▁ a"]},
        });
        assert_eq!(encode(&file, "llama", "PreTrainedTokenizerFast", " a"), [1, 2]);
        assert_eq!(encode(&file, "llama", "LlamaTokenizer", " a"), [2]);
        for model_type in ["mistral", "phi3"] {
            assert_eq!(encode(&file, model_type, "LlamaTokenizer", " a"), [1, 2], "{model_type}");
        }
    }
}

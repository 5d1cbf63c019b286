//! Turns prompts into the ids that transformers would give, and ids back into text.

mod chat_template;
mod class;
mod conversation;
pub(crate) mod jinja;
mod python_json;
mod settings;
mod transcript;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value, json};
use tidepool_config::{Data, input_error};

use self::chat_template::ChatTemplate;
use self::settings::TokenizerSettings;
pub use self::transcript::Transcript;
use crate::quote::{quote, shorten_message};
use crate::source::{damaged, read_text};
use crate::{ModelSource, Prompt};

/// A model's tokenizer and chat template.
#[derive(Clone)]
pub struct Tokenizer {
    backend: Arc<tokenizers::Tokenizer>,
    template: Option<ChatTemplate>,
    text_is_chat: bool,
    vocabulary_size: usize,
    end_of_sequence_ids: Vec<u32>,
    /// The one among them that ends a text.
    end_of_text_id: Option<u32>,
}

impl Tokenizer {
    /// Loads the tokenizer of `source`, with the chat settings of `data`.
    ///
    /// This fetches all of [`ModelSource::companion_files`], so that exporting later needs no network.
    pub fn load(source: &ModelSource, data: &Data) -> Result<Self> {
        source.companion_files()?;
        let path = source.file("tokenizer.json")?.ok_or_else(|| {
            source.lacks("tokenizer.json", "load its tokenizer in transformers and call `save_pretrained` to write one")
        })?;
        let settings = TokenizerSettings::load(source)?;
        let backend = configure(&read_text(&path)?, &settings).map_err(|error| damaged(&path, error))?;
        let end_of_sequence_ids = find_end_of_sequence_ids(source, &settings, &backend)?;
        let named_end = settings.special_token("eos_token").and_then(|token| backend.token_to_id(token));
        Ok(Self {
            end_of_text_id: named_end.or(end_of_sequence_ids.first().copied()),
            template: ChatTemplate::load(source, &settings, data)?,
            text_is_chat: data.chat,
            vocabulary_size: backend.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1),
            end_of_sequence_ids,
            backend: Arc::new(backend),
        })
    }

    /// The ids from which the model continues `prompt`.
    ///
    /// They equal those of transformers' `apply_chat_template(messages, add_generation_prompt=True)`, or those of
    /// `tokenizer(text)` for a string when `data.chat` is off or there is no template.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let encoding = match (prompt, &self.template) {
            // A template writes its own special tokens, so none are added to its text.
            (Prompt::Text(text), Some(template)) if self.text_is_chat => {
                self.backend.encode_fast(template.render(&[json!({"role": "user", "content": text})])?, false)
            }
            (Prompt::Messages(messages), Some(template)) => self.backend.encode_fast(template.render(messages)?, false),
            (Prompt::Text(text), _) => return self.encode_plain(text),
            (Prompt::Messages(_), None) => return Err(no_template()),
        };
        Ok(encoding.map_err(|error| cannot_encode(prompt.text(), &error))?.get_ids().to_vec())
    }

    /// The ids of `text` with no chat template, as `tokenizer(text)` gives them.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.backend.encode_fast(text, true).map_err(|error| cannot_encode(text, &error))?.get_ids().to_vec())
    }

    /// The same tokenizer, whose chat template also has `variables`, such as `tools`.
    pub fn with_variables(&self, variables: &Map<String, Value>) -> Cow<'_, Self> {
        match &self.template {
            Some(template) if !variables.is_empty() => {
                Cow::Owned(Self { template: Some(template.with(variables)), ..self.clone() })
            }
            _ => Cow::Borrowed(self),
        }
    }

    /// The text of one token, even a special one.
    pub fn spell(&self, id: u32) -> String {
        self.backend.decode(&[id], false).unwrap_or_default()
    }

    /// Whether every id means the same to `other`. It may have more.
    pub fn is_read_by(&self, other: &Self) -> bool {
        self.backend.get_vocab(true).into_iter().all(|(token, id)| other.backend.token_to_id(&token) == Some(id))
    }

    /// The text of `ids`, without special tokens. Ids outside the vocabulary are left out too.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.backend.decode(ids, true).map_err(|error| anyhow!("cannot decode a completion: {error}"))
    }

    /// The highest id plus one, added tokens included. A model's output head may have more rows.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    /// In ascending order, every id that `generation_config.json`, `config.json` or the tokenizer says ends a sequence.
    pub fn end_of_sequence_ids(&self) -> &[u32] {
        &self.end_of_sequence_ids
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Tokenizer")
            .field("vocabulary_size", &self.vocabulary_size)
            .field("end_of_sequence_ids", &self.end_of_sequence_ids)
            .finish_non_exhaustive()
    }
}

fn no_template() -> anyhow::Error {
    input_error!(
        "the prompt is a list of messages, but the model has no chat template; \
         set data.chat_template to a Jinja file, or write prompts as strings"
    )
}

fn cannot_encode(text: &str, error: &tokenizers::Error) -> anyhow::Error {
    let (text, cause) = (quote(text), shorten_message(&error.to_string()));
    input_error!("the model's tokenizer cannot encode {text}: {cause}; change or remove that prompt")
}

/// Parses `tokenizer.json`, and changes in it what transformers changes.
fn configure(json: &str, settings: &TokenizerSettings) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut backend: tokenizers::Tokenizer = json.parse()?;
    backend.with_padding(None).with_truncation(None)?;
    class::apply(&mut backend, settings)?;
    settings.add_tokens_to(&mut backend)?;
    Ok(backend)
}

fn find_end_of_sequence_ids(
    source: &ModelSource,
    settings: &TokenizerSettings,
    backend: &tokenizers::Tokenizer,
) -> Result<Vec<u32>> {
    let mut ids = BTreeSet::from_iter(settings.special_token("eos_token").and_then(|token| backend.token_to_id(token)));
    let generation_config = source.json("generation_config.json")?.unwrap_or_default();
    for (file, config) in [("generation_config.json", &generation_config), ("config.json", source.config())] {
        let listed = match &config["eos_token_id"] {
            Value::Null => &[],
            Value::Array(list) => list.as_slice(),
            one => std::slice::from_ref(one),
        };
        for id in listed {
            ids.insert(id.as_u64().and_then(|id| u32::try_from(id).ok()).ok_or_else(|| {
                let (model, id) = (source.name(), quote(&id.to_string()));
                input_error!("`eos_token_id` in {file} of {model} holds {id}; make it a token id or a list of them")
            })?);
        }
    }
    if ids.is_empty() {
        tracing::warn!("the model {} has no end-of-sequence token, so no completion stops early", source.name());
    }
    Ok(ids.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_mentions, folder, refusal, tokenizer};

    const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}\
        {% endfor %}{% if add_generation_prompt %}assistant{% endif %}";
    const CHAT_MODEL: [(&str, &str); 2] = [
        ("chat_template.jinja", TEMPLATE),
        ("tokenizer_config.json", r#"{"bos_token": "<s>", "eos_token": {"content": "</s>"}}"#),
    ];

    fn encode(files: &[(&str, &str)], data: &Data, prompt: Value) -> Result<Vec<u32>> {
        tokenizer(files, data)?.encode_prompt(&serde_json::from_value(prompt).unwrap())
    }

    fn conversation() -> Value {
        json!([{"role": "system", "content": "c"}, {"role": "user", "content": "a b"}])
    }

    #[test]
    fn a_chat_prompt_has_one_beginning_of_sequence_token() {
        let data = Data::default();
        assert_eq!(encode(&CHAT_MODEL, &data, json!("a b")).unwrap(), [0, 4, 6, 7, 1, 5]);
        assert_eq!(encode(&CHAT_MODEL, &data, conversation()).unwrap(), [0, 3, 8, 1, 4, 6, 7, 1, 5]);
    }

    #[test]
    fn plain_text_is_neither_truncated_nor_padded() {
        let mut data = Data::default();
        assert_eq!(encode(&[], &data, json!("a b c a")).unwrap(), [0, 6, 7, 8, 6]);
        assert_mentions(&refusal(encode(&[], &data, conversation())), &["no chat template", "data.chat_template"]);
        data.chat = false;
        assert_eq!(encode(&CHAT_MODEL, &data, json!("a b c a")).unwrap(), [0, 6, 7, 8, 6]);
        assert_eq!(encode(&CHAT_MODEL, &data, conversation()).unwrap().len(), 9);
    }

    #[test]
    fn the_users_template_comes_before_the_file_and_the_file_before_the_config() {
        let mut data = Data::default();
        let named =
            r#"{"chat_template": [{"name": "tool_use", "template": "c"}, {"name": "default", "template": "a"}]}"#;
        let config = ("tokenizer_config.json", named);
        let file = ("chat_template.jinja", "b");
        assert_eq!(encode(&[("tokenizer_config.json", r#"{"chat_template": "c"}"#)], &data, json!("")).unwrap(), [8]);
        assert_eq!(encode(&[config], &data, json!("")).unwrap(), [6]);
        assert_eq!(encode(&[config, file], &data, json!("")).unwrap(), [7]);

        let own = folder(&[("own.jinja", "{% if enable_thinking is false %}a {% endif %}c")]);
        data.chat_template = Some(own.path().join("own.jinja"));
        assert_eq!(encode(&[config, file], &data, json!("")).unwrap(), [8]);
        data.chat_template_args.insert("enable_thinking".into(), false.into());
        assert_eq!(encode(&[config, file], &data, json!("")).unwrap(), [6, 8]);
    }

    #[test]
    fn special_tokens_may_be_in_the_older_file() {
        let files = [("chat_template.jinja", TEMPLATE), ("special_tokens_map.json", CHAT_MODEL[1].1)];
        assert_eq!(encode(&files, &Data::default(), json!("a")).unwrap(), [0, 4, 6, 1, 5]);
    }

    #[test]
    fn unusable_chat_settings_are_refused() {
        let mut data = Data::default();
        let broken = [("chat_template.jinja", "a\n{% if %}")];
        assert_mentions(&refusal(tokenizer(&broken, &data)), &["chat_template.jinja", "line 2"]);
        let raising = [("chat_template.jinja", "{{ raise_exception('No system role') }}")];
        assert_mentions(&refusal(encode(&raising, &data, conversation())), &["No system role"]);

        data.chat_template_args.insert("messages".into(), 1.into());
        assert_mentions(&refusal(tokenizer(&[], &data)), &["data.chat_template_args", "no chat template"]);
        assert_mentions(&refusal(tokenizer(&CHAT_MODEL, &data)), &["data.chat_template_args", "`messages`"]);
    }

    #[test]
    fn end_of_sequence_ids_are_gathered_from_every_file() {
        let files = [
            CHAT_MODEL[1],
            ("config.json", r#"{"eos_token_id": 7}"#),
            ("generation_config.json", r#"{"eos_token_id": [8, 7]}"#),
        ];
        assert_eq!(tokenizer(&files, &Data::default()).unwrap().end_of_sequence_ids(), [1, 7, 8]);
        let files = [("config.json", r#"{"eos_token_id": "</s>"}"#)];
        assert_mentions(&refusal(tokenizer(&files, &Data::default())), &["`eos_token_id` in config.json"]);
    }

    #[test]
    fn tokens_that_only_the_config_adds_are_in_the_vocabulary() {
        let config =
            r#"{"added_tokens_decoder": {"10": {"content": "<x>", "special": true}, "9": {"content": "<t>"}}}"#;
        let tokenizer = tokenizer(&[("tokenizer_config.json", config)], &Data::default()).unwrap();
        assert_eq!(tokenizer.vocabulary_size(), 11);
        assert_eq!(tokenizer.encode_prompt(&Prompt::Text("<t>a<x>".into())).unwrap(), [0, 9, 6, 10]);
        assert_eq!(tokenizer.decode(&[0, 9, 6, 10, 500, 1]).unwrap(), "<t> a");
    }

    #[test]
    fn a_truncated_file_is_named() {
        let files = [("tokenizer.json", r#"{"model": {"type": "BPE", "vocab": {"a"#)];
        assert_mentions(&refusal(tokenizer(&files, &Data::default())), &["tokenizer.json is damaged"]);
    }
}

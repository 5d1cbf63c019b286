//! A model's tokenizer, with its chat template: the one path from rows, episodes and requests to ids, and back.

#[cfg(test)]
mod channel_tests;
mod class;
mod client;
mod decode;
#[cfg(test)]
mod deepseek_tests;
mod episode;
#[cfg(test)]
mod episode_tests;
mod images;
mod markup;
mod prompt;
mod settings;
#[cfg(test)]
mod tests;
mod transcript;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value};
use tidepool_config::{Data, input_error};
use tidepool_hub::{ModelSource, damaged, read_text};
use tidepool_quote::quote;

use self::images::ImageTokens;
use self::markup::Markup;
use self::settings::TokenizerSettings;
pub use self::transcript::Transcript;
use crate::template::ChatTemplate;

/// A model's tokenizer and chat template.
#[derive(Clone)]
pub struct Tokenizer {
    backend: Arc<tokenizers::Tokenizer>,
    template: Option<ChatTemplate>,
    markup: Arc<Markup>,
    text_is_chat: bool,
    vocabulary_size: usize,
    end_of_sequence_ids: Vec<u32>,
    /// The end-of-sequence id that ends a plain text, as opposed to a turn.
    end_of_text_id: Option<u32>,
    /// The token that the tokenizer puts before plain text.
    added_bos_id: Option<u32>,
    lead_in: Vec<u32>,
    /// None unless the model takes images.
    images: Option<ImageTokens>,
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

        let special_tokens = settings.special_tokens().map(|(name, text)| (name.into(), text.into())).collect();
        let template = ChatTemplate::load(source, &settings.config, special_tokens, data)?;
        let listed_end_ids = listed_end_of_sequence_ids(source, &settings, &backend)?;
        let probe = |template| Markup::probe(template, &backend, settings.special_token("bos_token"), &listed_end_ids);
        let markup = template.as_ref().map(probe).unwrap_or_default();
        let end_ids = BTreeSet::from_iter(listed_end_ids.iter().chain(&markup.unlisted_end_ids).copied());
        if end_ids.is_empty() {
            tracing::warn!("the model {} has no end-of-sequence token, so no completion stops early", source.name());
        }

        let named_end = settings.special_token("eos_token").and_then(|token| backend.token_to_id(token));
        let encode = |text, with_special_tokens| {
            backend
                .encode_fast(text, with_special_tokens)
                .map(|encoding| encoding.get_ids().to_vec())
                .unwrap_or_default()
        };
        let lead_in = encode("a", false);
        Ok(Self {
            template,
            markup: Arc::new(markup),
            text_is_chat: data.chat,
            vocabulary_size: backend.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1),
            end_of_sequence_ids: end_ids.into_iter().collect(),
            end_of_text_id: named_end.or(listed_end_ids.first().copied()),
            added_bos_id: encode("a", true).first().copied().filter(|first| lead_in.first() != Some(first)),
            lead_in,
            images: None,
            backend: Arc::new(backend),
        })
    }

    /// This tokenizer, with `variables` such as `tools` added to those of its chat template.
    pub fn with_variables(&self, variables: &Map<String, Value>) -> Cow<'_, Self> {
        match &self.template {
            Some(template) if !variables.is_empty() => {
                Cow::Owned(Self { template: Some(template.with(variables)), ..self.clone() })
            }
            _ => Cow::Borrowed(self),
        }
    }

    /// Whether every id means the same to `other`. It may have more.
    pub fn is_read_by(&self, other: &Self) -> bool {
        self.backend.get_vocab(true).into_iter().all(|(token, id)| other.backend.token_to_id(&token) == Some(id))
    }

    /// The highest id plus one, added tokens included. A model's output head may have more rows.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    /// The number of tokens, without the added ones.
    pub fn ordinary_vocabulary_size(&self) -> usize {
        self.backend.get_vocab_size(false)
    }

    /// In ascending order, the ids that end a completion: those that `generation_config.json`, `config.json` or the
    /// tokenizer lists, and those with which the chat template ends a turn.
    pub fn end_of_sequence_ids(&self) -> &[u32] {
        &self.end_of_sequence_ids
    }

    /// The token with which the chat template ends a turn.
    pub fn end_of_turn_id(&self) -> Option<u32> {
        self.markup.end_of_turn_id
    }

    /// Where the chat template comes from, if there is one.
    pub fn template_origin(&self) -> Option<&str> {
        self.template.as_ref().map(ChatTemplate::origin)
    }

    /// Whether the chat template keeps an assistant's reasoning once the user has spoken again.
    pub fn keeps_earlier_reasoning(&self) -> bool {
        self.template.as_ref().is_some_and(|template| template.dialect().keeps_earlier_reasoning)
    }

    /// Whether the chat template prints the date, so that a run has to fix `data.template_date`.
    pub fn prints_date(&self) -> bool {
        self.template.as_ref().is_some_and(ChatTemplate::prints_date)
    }

    /// Whether the model replies on harmony's channels.
    fn writes_channels(&self) -> bool {
        self.template.as_ref().is_some_and(|template| template.dialect().writes_channels)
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

/// Parses `tokenizer.json`, and changes in it what transformers changes.
fn configure(json: &str, settings: &TokenizerSettings) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut backend: tokenizers::Tokenizer = json.parse()?;
    backend.with_padding(None).with_truncation(None)?;
    class::apply(&mut backend, settings)?;
    settings.add_tokens_to(&mut backend)?;
    backend.set_encode_special_tokens(settings.config["split_special_tokens"] == true);
    Ok(backend)
}

/// The ids that the model's files say end a sequence, in ascending order.
fn listed_end_of_sequence_ids(
    source: &ModelSource,
    settings: &TokenizerSettings,
    backend: &tokenizers::Tokenizer,
) -> Result<Vec<u32>> {
    let mut ids = BTreeSet::from_iter(settings.special_token("eos_token").and_then(|token| backend.token_to_id(token)));
    let generation_config = source.json("generation_config.json")?.unwrap_or_default();
    let text_config = &source.config()["text_config"];
    let configs = [
        ("generation_config.json", &generation_config),
        ("config.json", source.config()),
        ("config.json", text_config),
    ];
    for (file, config) in configs {
        let listed = match &config["eos_token_id"] {
            Value::Null => &[],
            Value::Array(list) => list.as_slice(),
            one => std::slice::from_ref(one),
        };
        for id in listed {
            ids.insert(id.as_u64().and_then(|id| u32::try_from(id).ok()).ok_or_else(|| {
                let model = source.name();
                let id = quote(&id.to_string());
                input_error!("`eos_token_id` in {file} of {model} holds {id}; make it a token id or a list of them")
            })?);
        }
    }
    Ok(ids.into_iter().collect())
}

//! What a model says about its tokenizer outside `tokenizer.json`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;
use tidepool_hub::ModelSource;
use tokenizers::AddedToken;

/// `tokenizer_config.json`, completed from the files that older models use instead.
pub(super) struct TokenizerSettings {
    /// The settings, as a JSON object.
    pub config: Value,
    /// The architecture, which can decide the tokenizer's class.
    pub model_type: String,
}

impl TokenizerSettings {
    pub fn load(source: &ModelSource) -> Result<Self> {
        let mut config = source.json("tokenizer_config.json")?.unwrap_or_else(|| Value::Object(Default::default()));
        // A config that lists its added tokens is complete. An older one is overridden by the map, as in transformers.
        let is_complete = config.get("added_tokens_decoder").is_some();
        if let Some(Value::Object(map)) = source.json("special_tokens_map.json")? {
            for (name, token) in map {
                if !is_complete || config.get(&name).is_none() {
                    config[name] = token;
                }
            }
        }
        Ok(Self { config, model_type: source.config()["model_type"].as_str().unwrap_or_default().into() })
    }

    /// The text of the token called `name`, such as `eos_token`.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        content(&self.config[name])
    }

    /// The name and text of every special token that has a name.
    pub fn special_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = entries(&self.config).filter(|(name, _)| name.ends_with("_token"));
        let all = named.chain(entries(&self.config["extra_special_tokens"]));
        all.filter_map(|(name, token)| Some((name, content(token)?)))
    }

    /// Adds the tokens that are declared here but that `tokenizer.json` lacks.
    pub fn add_tokens_to(&self, backend: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let by_id: BTreeMap<u32, AddedToken> = entries(&self.config["added_tokens_decoder"])
            .filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token)?)))
            .collect();
        backend.add_tokens(by_id.into_values())?;

        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let unnamed = lists.iter().filter_map(|list| self.config[list].as_array()).flatten().filter_map(content);
        let added = backend.get_added_vocabulary().get_vocab();
        let special = self.special_tokens().map(|(_, text)| text).chain(unnamed);
        let missing = special.filter(|text| !added.contains_key(*text));
        let missing: Vec<_> = missing.map(|text| AddedToken::from(text, true)).collect();
        backend.add_tokens(missing)?;
        Ok(())
    }
}

fn entries(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

/// A token is stored as its text, or as an object that also has flags.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

fn added_token(token: &Value) -> Option<AddedToken> {
    let flag = |name| token[name] == true;
    let added = AddedToken::from(content(token)?, flag("special"))
        .single_word(flag("single_word"))
        .lstrip(flag("lstrip"))
        .rstrip(flag("rstrip"));
    Some(added.normalized(token["normalized"].as_bool().unwrap_or(!flag("special"))))
}

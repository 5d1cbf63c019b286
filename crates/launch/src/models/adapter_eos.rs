//! The end-of-sequence tokens that an adapter was saved with, which need not be those of its base model.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tidepool_config::{Run, input_error};
use tidepool_hub::ModelSource;
use tidepool_tokenizer::Tokenizer;

use super::adapter_base::read_json;

const EOS: &str = "eos_token";

/// Has `run`, whose policy is the base of `adapter`, end completions and turns as the files beside the adapter say.
pub(super) fn use_adapter_eos(run: &mut Run, adapter: &Path) -> Result<()> {
    let token = named_token(adapter)?;
    let mut ids = listed_ids(adapter)?;
    if token.is_none() && ids.is_empty() {
        return Ok(());
    }
    let base = ModelSource::open(&run.policy.model, run.policy.revision.as_deref())?;
    // A plan needs no tokenizer.
    if base.file("tokenizer.json")?.is_none() {
        return Ok(());
    }
    let tokenizer = Tokenizer::load(&base, &run.data)?;
    if let Some(token) = token {
        let [id] = tokenizer.encode_rendered(&token)?[..] else {
            return Err(input_error!(
                "the adapter {} ends sequences with {token:?}, which is no token of {}; check that this is its base",
                adapter.display(),
                base.name()
            ));
        };
        ids.push(id);
        if changes_prompts(&tokenizer, &token) {
            run.data.chat_template_args.entry(EOS).or_insert(token.into());
        }
    }
    for id in ids {
        if !tokenizer.end_of_sequence_ids().contains(&id) && !run.rollout.stop_token_ids.contains(&id) {
            run.rollout.stop_token_ids.push(id);
        }
    }
    Ok(())
}

/// The value of `key` in the adapter's `file`, or null if it has no such file.
fn setting(adapter: &Path, file: &str, key: &str) -> Result<Value> {
    let file = adapter.join(file);
    Ok(if file.exists() { read_json(&file)?[key].clone() } else { Value::Null })
}

/// The `eos_token` of the tokenizer that was saved with `adapter`. It is stored as text, or as an object with flags.
fn named_token(adapter: &Path) -> Result<Option<String>> {
    for file in ["tokenizer_config.json", "special_tokens_map.json"] {
        let token = setting(adapter, file, EOS)?;
        if let Some(text) = token.as_str().or(token["content"].as_str()) {
            return Ok(Some(text.into()));
        }
    }
    Ok(None)
}

fn listed_ids(adapter: &Path) -> Result<Vec<u32>> {
    let ids = match setting(adapter, "generation_config.json", "eos_token_id")? {
        Value::Null => json!([]),
        Value::Array(ids) => ids.into(),
        id => json!([id]),
    };
    serde_json::from_value(ids).map_err(|_| {
        input_error!("`eos_token_id` in {}/generation_config.json must be a token id or a list", adapter.display())
    })
}

/// Whether the chat template writes another conversation with `token` as its `eos_token`.
fn changes_prompts(tokenizer: &Tokenizer, token: &str) -> bool {
    let messages = ["user", "assistant", "user"].map(|role| json!({"role": role, "content": "Hello."}));
    let changed = tokenizer.with_variables(&Map::from_iter([(EOS.into(), token.into())]));
    changed.render_messages(&messages).ok() != tokenizer.render_messages(&messages).ok()
}

//! A few rows that stand for a data set, so that it can be checked and planned for without tokenising it all.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result};
use tidepool_data::{Dataset, EncodedPrompt, Prompt, Tokenizer};

/// How many rows are taken from the start, and how many of the longest.
pub const ROWS: usize = 64;
/// With no tokenizer at hand, a token is taken to be this many bytes, which is few for prose.
const BYTES_PER_TOKEN: usize = 3;

/// The first rows, the longest, and one of each sequence of roles, since templates refuse some. Longest first.
pub fn sample(dataset: &Dataset, tokenizer: Option<&Tokenizer>) -> Result<Vec<EncodedPrompt>> {
    let mut by_length: Vec<_> = dataset.iter().map(|example| Reverse(text_bytes(&example.prompt))).zip(0..).collect();
    by_length.sort_unstable();
    let mut seen = HashSet::new();
    let new_shapes = (0..dataset.len()).filter(|&row| seen.insert(roles(&dataset.get(row).prompt))).take(ROWS);
    let rows: BTreeSet<usize> = (0..dataset.len().min(ROWS))
        .chain(by_length.iter().take(ROWS).map(|&(_, row)| row))
        .chain(new_shapes)
        .collect();

    let encode = |row| {
        let example = dataset.get(row).clone();
        let ids = match tokenizer {
            Some(tokenizer) => tokenizer.encode_prompt(&example.prompt).with_context(|| example.origin.clone())?,
            None => vec![row as u32; text_bytes(&example.prompt).div_ceil(BYTES_PER_TOKEN)],
        };
        Ok(EncodedPrompt { example, ids })
    };
    let mut prompts = rows.into_iter().map(encode).collect::<Result<Vec<_>>>()?;
    prompts.sort_by_key(|prompt| Reverse(prompt.ids.len()));
    Ok(prompts)
}

fn text_bytes(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Messages(messages) => messages
            .iter()
            .map(|message| message["content"].as_str().map_or_else(|| message.to_string().len(), str::len))
            .sum(),
        _ => prompt.text().len(),
    }
}

fn roles(prompt: &Prompt) -> Option<Vec<Option<&str>>> {
    let Prompt::Messages(messages) = prompt else { return None };
    Some(messages.iter().map(|message| message["role"].as_str()).collect())
}

//! A few rows that stand for a data set, so that it can be checked and planned for without tokenising it all.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use tidepool_data::{Dataset, EncodedPrompt, Example, Prompt, Tokenizer};

/// How many rows are taken from the start, and how many of the longest.
pub const ROWS: usize = 64;
/// With no tokenizer at hand, a token is taken to be this many bytes, which is few for prose.
const BYTES_PER_TOKEN: usize = 3;

/// The first rows, the longest, and one of each sequence of roles, since templates refuse some. Longest first, with their indices.
pub fn sample(
    dataset: &Dataset,
    tokenizer: Option<&Tokenizer>,
    most_tokens: usize,
) -> Result<Vec<(usize, EncodedPrompt)>> {
    let mut by_length: Vec<_> = dataset.iter().map(|example| Reverse(row_bytes(example))).zip(0..).collect();
    by_length.sort_unstable();
    let mut seen = HashSet::new();
    let new_shapes = (0..dataset.len()).filter(|&row| seen.insert(roles(&dataset.get(row).prompt))).take(ROWS);
    let rows: BTreeSet<usize> = (0..dataset.len().min(ROWS))
        .chain(by_length.iter().take(ROWS).map(|&(_, row)| row))
        .chain(new_shapes)
        .collect();

    let encode = |row| {
        let example = dataset.get(row);
        let guess = || EncodedPrompt {
            example: example.clone(),
            ids: vec![row as u32; row_bytes(example).div_ceil(BYTES_PER_TOKEN)],
            transcripts: Vec::new(),
        };
        tokenizer.map_or_else(
            || Ok(guess()),
            |tokenizer| EncodedPrompt::new(example, dataset.schema(), tokenizer, most_tokens),
        )
    };
    let mut prompts = rows.into_iter().map(|row| Ok((row, encode(row)?))).collect::<Result<Vec<_>>>()?;
    prompts.sort_by_key(|(_, prompt)| Reverse(prompt.ids.len()));
    Ok(prompts)
}

fn row_bytes(example: &Example) -> usize {
    text_bytes(&example.prompt) + example.responses.iter().map(text_bytes).max().unwrap_or(0)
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

//! A few rows that stand for a data set, so that it can be checked and planned for without tokenising it all.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashSet};

use anyhow::Result;
use tidepool_dataset::{Dataset, EncodedPrompt, Example};
use tidepool_image::PlacedImages;
use tidepool_tokenizer::{Prompt, Tokenizer};

/// How many rows are taken from the start, and how many of the longest.
pub const ROWS: usize = 64;
/// With no tokenizer at hand, a token is taken to be this many bytes, which is few for prose.
const BYTES_PER_TOKEN: usize = 3;

/// Tokenises the first rows, the longest rows, and one row of each sequence of roles, since templates refuse some.
///
/// They are returned longest first, each with its index.
pub fn sample(
    dataset: &Dataset,
    tokenizer: Option<&Tokenizer>,
    most_tokens: usize,
) -> Result<Vec<(usize, EncodedPrompt)>> {
    let mut prompts = Vec::new();
    for row in choose_rows(dataset, tokenizer)? {
        let example = dataset.get(row)?;
        let prompt = match tokenizer {
            Some(tokenizer) => EncodedPrompt::new(&example, dataset.schema(), tokenizer, most_tokens)?,
            None => {
                let ids = vec![row as u32; row_bytes(&example).div_ceil(BYTES_PER_TOKEN)];
                EncodedPrompt { example, ids, images: PlacedImages::default(), transcripts: Vec::new() }
            }
        };
        prompts.push((row, prompt));
    }
    prompts.sort_by_key(|(_, prompt)| Reverse(prompt.ids.len()));
    Ok(prompts)
}

/// Reads every row once, and keeps only the indices of those that are chosen.
fn choose_rows(dataset: &Dataset, tokenizer: Option<&Tokenizer>) -> Result<BTreeSet<usize>> {
    let mut chosen = BTreeSet::from_iter(0..dataset.len().min(ROWS));
    let mut seen_roles = HashSet::new();
    // The top of the heap is the shortest row in it, or the last of the shortest.
    let mut longest = BinaryHeap::new();
    for (row, example) in dataset.iter().enumerate() {
        let example = example?;
        if seen_roles.len() < ROWS && seen_roles.insert(roles(&example.prompt)) {
            chosen.insert(row);
        }
        let image_tokens = |size| tokenizer.map_or(0, |tokenizer| tokenizer.num_image_tokens(size));
        let image_bytes = example.image_sizes().map(image_tokens).sum::<usize>() * BYTES_PER_TOKEN;
        longest.push((Reverse(row_bytes(&example) + image_bytes), row));
        if longest.len() > ROWS {
            longest.pop();
        }
    }
    chosen.extend(longest.into_iter().map(|(_, row)| row));
    Ok(chosen)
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

fn roles(prompt: &Prompt) -> Option<Vec<Option<String>>> {
    let Prompt::Messages(messages) = prompt else { return None };
    Some(messages.iter().map(|message| message["role"].as_str().map(String::from)).collect())
}

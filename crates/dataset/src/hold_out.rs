//! Chooses the rows that `data.eval_fraction` holds out, so that no prompt is on both sides.

use std::collections::BTreeSet;

use anyhow::Result;
use tidepool_config::{Purpose, RandomKey, Schema, setting_error};
use tidepool_tokenizer::{Message, Prompt, Role};
use twox_hash::XxHash3_128;

use crate::dataset::SourceRows;
use crate::images::RowImage;
use crate::{Dataset, Example};

/// A hash that is the same for rows which ask the same.
type PromptKey = u128;

/// The prompts that have been given a side. An ordered set grows without the copy that a hash table makes.
#[derive(Default)]
struct PromptSplit {
    trained: BTreeSet<PromptKey>,
    held_out: BTreeSet<PromptKey>,
}

/// The rows of one source that share a prompt.
struct PromptGroup {
    /// Its place in a fixed random order, which is that of its first row.
    place: usize,
    first_row: usize,
    num_rows: usize,
}

impl Dataset {
    /// Splits `fraction` off each source, as the second of the two. The seed has no say, so runs can be compared.
    ///
    /// Rows with the same prompt stay together, in whichever sources they are.
    pub fn split(self, fraction: f64) -> Result<[Self; 2]> {
        let mut sides = PromptSplit::default();
        let empty = || Self { parts: Vec::new(), checksum: self.checksum.clone(), schema: self.schema };
        let mut halves = [empty(), empty()];
        for part in &self.parts {
            let keys = self.prompt_keys(part)?;
            sides.choose(&keys, fraction);
            let mut trained = Vec::new();
            let mut held_out = Vec::new();
            for (key, &stored_index) in keys.iter().zip(&part.stored_indices) {
                let side = if sides.held_out.contains(key) { &mut held_out } else { &mut trained };
                side.push(stored_index);
            }
            if trained.is_empty() {
                return Err(setting_error!(
                    "data.eval_fraction",
                    "leaves nothing to train on of a source with {} row(s); lower it",
                    keys.len()
                ));
            }
            if held_out.len() > 2 * wanted_rows(fraction, keys.len()) {
                let origin = self.get(part.rows.start)?.origin;
                tracing::warn!(
                    "data.eval_fraction holds out {} of the {} rows from {origin} on, because rows that share a \
                     prompt stay together",
                    held_out.len(),
                    keys.len()
                );
            }
            for (half, stored_indices) in halves.iter_mut().zip([trained, held_out]) {
                if !stored_indices.is_empty() {
                    half.push(part.with_only(stored_indices));
                }
            }
        }
        Ok(halves)
    }

    /// The key of each row of `part`.
    fn prompt_keys(&self, part: &SourceRows) -> Result<Vec<PromptKey>> {
        let examples = || part.rows.clone().map(|index| self.get(index));
        let keys = examples().map(|example| Ok(prompt_key(&example?, self.schema))).collect::<Result<Vec<_>>>()?;
        if keys.iter().any(|key| *key != keys[0]) {
            return Ok(keys);
        }
        // One prompt for all rows, as in a game, does not say what a row asks. Its other columns do.
        examples().map(|example| Ok(XxHash3_128::oneshot(example?.origin.as_bytes()))).collect()
    }
}

impl SourceRows {
    /// A copy of this source that has only the rows at `stored_indices`.
    fn with_only(&self, stored_indices: Vec<usize>) -> Self {
        Self {
            rows: 0..stored_indices.len(),
            weight: self.weight,
            answer_column: self.answer_column.clone(),
            store: self.store.clone(),
            stored_indices,
        }
    }
}

impl PromptSplit {
    /// Gives a side to each prompt that has none yet, among the `keys` of one source's rows.
    fn choose(&mut self, keys: &[PromptKey], fraction: f64) {
        let wanted = wanted_rows(fraction, keys.len());
        let mut num_held_out = keys.iter().filter(|key| self.held_out.contains(key)).count();
        for PromptGroup { first_row, num_rows, .. } in groups_in_random_order(keys) {
            let key = keys[first_row];
            if self.trained.contains(&key) || self.held_out.contains(&key) {
                continue;
            }
            // The last prompt would go far past the fraction, and leave nothing to train on.
            let overshoots = num_held_out + num_rows == keys.len() && wanted < keys.len();
            if num_held_out < wanted && !overshoots {
                num_held_out += num_rows;
                self.held_out.insert(key);
            } else {
                self.trained.insert(key);
            }
        }
    }
}

fn wanted_rows(fraction: f64, rows: usize) -> usize {
    (fraction * rows as f64).round().max(1.0) as usize
}

fn groups_in_random_order(keys: &[PromptKey]) -> Vec<PromptGroup> {
    let places = RandomKey::new(0, Purpose::HoldOut).permutation(keys.len());
    let mut rows = Vec::from_iter(0..keys.len());
    rows.sort_unstable_by_key(|&row| (keys[row], row));
    let group = |rows: &[usize]| PromptGroup { place: places[rows[0]], first_row: rows[0], num_rows: rows.len() };
    let mut groups = Vec::from_iter(rows.chunk_by(|&left, &right| keys[left] == keys[right]).map(group));
    groups.sort_unstable_by_key(|group| group.place);
    groups
}

/// Images count. System messages do not, and neither does the last reply of a whole conversation.
fn prompt_key(row: &Example, schema: Schema) -> PromptKey {
    let mut messages = Message::read_all(&row.prompt.as_messages("user")).unwrap_or_default();
    if !schema.is_generated() && row.responses.is_empty() && matches!(row.prompt, Prompt::Messages(_)) {
        let last_question = messages.iter().rposition(|message| message.role == Role::User);
        messages.truncate(last_question.map_or(messages.len(), |last| last + 1));
    }
    let asked = messages.iter().filter(|message| !message.role.is_system());
    let mut key = String::from_iter(asked.flat_map(|message| [message.content.trim(), "\0"]));
    key.extend(row.images.iter().map(RowImage::name));
    XxHash3_128::oneshot(key.as_bytes())
}

//! Chooses the rows that `data.eval_fraction` holds out, so that no prompt is on both sides.

use std::collections::HashMap;

use anyhow::Result;
use tidepool_checkpoint::Checksum;
use tidepool_config::{Purpose, RandomKey, Schema, setting_error};

use super::{Dataset, Example, Part, Prompt};
use crate::conversation::{Message, Role};

impl Dataset {
    /// Splits `fraction` off each source, as the second of the two. The seed has no say, so runs can be compared.
    ///
    /// Rows with the same prompt stay together, in whichever sources they are.
    pub fn split(self, fraction: f64) -> Result<[Self; 2]> {
        let mut side_of_prompt = HashMap::new();
        let mut is_held_out = Vec::new();
        for part in &self.parts {
            let keys = prompt_keys(&self.examples[part.rows.clone()], self.schema);
            choose_sides(&keys, fraction, &mut side_of_prompt);
            if keys.iter().all(|key| side_of_prompt[key]) {
                return Err(setting_error!(
                    "data.eval_fraction",
                    "leaves nothing to train on of a source with {} row(s); lower it",
                    keys.len()
                ));
            }
            let held_out = keys.iter().filter(|key| side_of_prompt[*key]).count();
            if held_out > 2 * wanted_rows(fraction, keys.len()) {
                let origin = &self.examples[part.rows.start].origin;
                tracing::warn!(
                    "data.eval_fraction holds out {held_out} of the {} rows from {origin} on, because rows that share a \
                     prompt stay together",
                    keys.len()
                );
            }
            is_held_out.extend(keys.iter().map(|key| side_of_prompt[key]));
        }

        let empty =
            || Self { examples: Vec::new(), parts: Vec::new(), checksum: self.checksum.clone(), schema: self.schema };
        let mut halves = [empty(), empty()];
        let mut rows = self.examples.into_iter().zip(is_held_out);
        for part in self.parts {
            let starts = halves.each_ref().map(Self::len);
            for (example, is_held_out) in rows.by_ref().take(part.rows.len()) {
                halves[usize::from(is_held_out)].examples.push(example);
            }
            for (half, start) in halves.iter_mut().zip(starts).filter(|(half, start)| half.len() > *start) {
                half.parts.push(Part { rows: start..half.len(), ..part.clone() });
            }
        }
        Ok(halves)
    }
}

fn wanted_rows(fraction: f64, rows: usize) -> usize {
    (fraction * rows as f64).round().max(1.0) as usize
}

/// Gives a side to each of one source's prompts that has none yet. True is held out.
fn choose_sides(keys: &[String], fraction: f64, side_of_prompt: &mut HashMap<String, bool>) {
    let wanted = wanted_rows(fraction, keys.len());
    // For each prompt, its place in a fixed random order, which is that of its first row, and how many rows have it.
    let mut prompts: HashMap<&String, (usize, usize)> = HashMap::new();
    for (key, place) in keys.iter().zip(RandomKey::new(0, Purpose::HoldOut).permutation(keys.len())) {
        prompts.entry(key).or_insert((place, 0)).1 += 1;
    }
    let mut prompts = Vec::from_iter(prompts);
    prompts.sort_unstable_by_key(|&(_, (place, _))| place);

    let mut held_out = keys.iter().filter(|key| side_of_prompt.get(*key) == Some(&true)).count();
    for (key, (_, rows)) in prompts {
        if !side_of_prompt.contains_key(key) {
            // The last prompt would go far past the fraction, and leave nothing to train on.
            let overshoots = held_out + rows == keys.len() && wanted < keys.len();
            let is_held_out = held_out < wanted && !overshoots;
            held_out += if is_held_out { rows } else { 0 };
            side_of_prompt.insert(key.clone(), is_held_out);
        }
    }
}

/// For each row, a key that is the same for rows which ask the same.
fn prompt_keys(rows: &[Example], schema: Schema) -> Vec<String> {
    let keys = Vec::from_iter(rows.iter().map(|row| prompt_key(row, schema)));
    if keys.iter().any(|key| *key != keys[0]) {
        return keys;
    }
    // One prompt for all rows, as in a game, does not say what a row asks. Its other columns do.
    rows.iter().map(|row| row.origin.clone()).collect()
}

/// System messages do not count, and neither does the last reply of a whole conversation.
fn prompt_key(row: &Example, schema: Schema) -> String {
    let mut messages = Message::read_all(&row.prompt.as_messages("user")).unwrap_or_default();
    if schema != Schema::Rollouts && row.responses.is_empty() && matches!(row.prompt, Prompt::Messages(_)) {
        let last_question = messages.iter().rposition(|message| message.role == Role::User);
        messages.truncate(last_question.map_or(messages.len(), |last| last + 1));
    }
    let mut checksum = Checksum::default();
    for message in messages.iter().filter(|message| !message.role.is_system()) {
        checksum.add(message.content.trim().as_bytes());
        checksum.add(b"\0");
    }
    checksum.text()
}

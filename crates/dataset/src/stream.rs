//! The endless sequence of prompts that a run trains on.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tidepool_config::{Overlong, Schema, input_error};
use tidepool_image::PlacedImages;
use tidepool_tokenizer::{Tokenizer, Transcript};

use crate::images::RowImage;
use crate::order::{RowOrder, RowSequence};
use crate::sync::lock;
use crate::{Dataset, Example};

/// A row with the ids of its prompt.
#[derive(Debug, Clone, PartialEq)]
pub struct EncodedPrompt {
    /// The row that was tokenised.
    pub example: Example,
    /// The ids from which the model continues, or those of the longest transcript. In a stream there is at least one.
    pub ids: Vec<u32>,
    /// The images among those ids.
    pub images: PlacedImages,
    /// The sequences of a row of given responses.
    pub transcripts: Vec<Transcript>,
}

/// What the limit on length makes of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LengthCheck {
    /// The row is used as it is.
    Whole,
    /// The prompt is used without its start, or a given response without its end.
    Truncated,
    /// The row is over the limit, and cannot be used.
    TooLong,
    /// The row has no tokens, or none to learn.
    Empty,
}

impl EncodedPrompt {
    /// Tokenises a row of `schema`. Plain text is cut into pieces of at most `most_tokens`.
    pub fn new(example: &Example, schema: Schema, tokenizer: &Tokenizer, most_tokens: usize) -> Result<Self> {
        if schema == Schema::Tasks {
            return Ok(Self::of_task(example.clone()));
        }
        let tokenizer = example.tokenizer(tokenizer);
        let prompt = example.prompt_for(&tokenizer);
        let origin = || example.origin.clone();
        let images = example.images()?;
        tokenizer.require_vision_for(&images).with_context(origin)?;
        // Rewards must get the pictures that the policy saw, even if a file changes meanwhile.
        let example = Example { images: images.iter().cloned().map(RowImage::Loaded).collect(), ..example.clone() };
        let encode = || {
            if schema == Schema::Rollouts {
                let (ids, images) = tokenizer.place_images(tokenizer.encode_prompt(prompt)?, &images)?;
                return Ok(Self { example, ids, images, transcripts: Vec::new() });
            }
            let mut transcripts = tokenizer.encode_transcripts(prompt, &example.responses, schema, most_tokens)?;
            transcripts.iter_mut().try_for_each(|transcript| tokenizer.place_images_in(transcript, &images))?;
            let longest = transcripts.iter().max_by_key(|transcript| transcript.ids.len());
            let (ids, images) = longest.map(|one| (one.ids.clone(), one.images.clone())).unwrap_or_default();
            anyhow::Ok(Self { example, ids, images, transcripts })
        };
        encode().and_then(|encoded| encoded.images.check().map(|()| encoded)).with_context(origin)
    }

    /// A row for an agent. No model reads it, so its one id only stands for the shortest prompt that a call may have.
    pub fn of_task(example: Example) -> Self {
        Self { example, ids: vec![0], images: PlacedImages::default(), transcripts: Vec::new() }
    }

    /// Applies `overlong` to a row of more than `most_tokens`.
    pub fn apply_length_limit(&mut self, most_tokens: usize, overlong: Overlong) -> LengthCheck {
        match overlong {
            _ if self.ids.is_empty() => LengthCheck::Empty,
            _ if self.ids.len() <= most_tokens => LengthCheck::Whole,
            Overlong::Truncate if self.truncate(most_tokens) => LengthCheck::Truncated,
            _ => LengthCheck::TooLong,
        }
    }

    /// Cuts the start off a prompt, or the ends off given responses.
    /// It gives false if a response has nothing left to learn, or if the prompt would lose any of an image.
    pub fn truncate(&mut self, most_tokens: usize) -> bool {
        let excess = self.ids.len().saturating_sub(most_tokens);
        if self.transcripts.is_empty() {
            let Some(images) = self.images.without_first(excess) else { return false };
            self.images = images;
        }
        self.ids.drain(..excess);
        self.transcripts.iter_mut().all(|transcript| transcript.truncate(most_tokens))
    }
}

/// Once this many prompts have been skipped or truncated, later ones are only counted.
const MOST_WARNINGS: usize = 8;
/// A batch that meets more unusable rows than this is an error, and is not filled with other rows.
const MOST_REFUSED_ROWS: usize = 1024;

/// A batch from a [`PromptStream`].
#[derive(Debug)]
pub struct PromptBatch {
    /// As many prompts as were asked for.
    pub prompts: Vec<EncodedPrompt>,
    /// The position of each prompt, at which it can be taken again.
    pub positions: Vec<u64>,
    /// Where the next batch starts.
    pub next_position: u64,
    /// The error for the first row that could not be used, at which a run should stop.
    ///
    /// Later rows fill the batch, because a step that other ranks or an update depend on has to end before a run can
    /// save.
    pub refusal: Option<anyhow::Error>,
}

/// A data set repeated epoch after epoch, and tokenised only as its rows are reached.
///
/// The stream has no cursor. The caller holds the position, so one number is all that a checkpoint needs.
#[derive(Debug)]
pub struct PromptStream {
    dataset: Arc<Dataset>,
    tokenizer: Arc<Tokenizer>,
    sequence: RowSequence,
    max_prompt_tokens: usize,
    overlong: Overlong,
    reported: Mutex<WarnedRows>,
}

#[derive(Debug, Default)]
struct WarnedRows {
    skipped: HashSet<usize>,
    truncated: HashSet<usize>,
}

impl PromptStream {
    /// A stream that skips prompts with no tokens, and treats those over `max_prompt_tokens` as `overlong` says.
    pub fn new(
        dataset: Arc<Dataset>,
        tokenizer: Arc<Tokenizer>,
        order: RowOrder,
        max_prompt_tokens: usize,
        overlong: Overlong,
    ) -> Result<Self> {
        Ok(Self {
            sequence: RowSequence::new(&dataset, order)?,
            dataset,
            tokenizer,
            max_prompt_tokens,
            overlong,
            reported: Mutex::default(),
        })
    }

    /// Reports now those of `rows` that do not fit, rather than when they are reached.
    pub fn check(&self, rows: &[usize]) -> Result<()> {
        rows.iter().try_for_each(|&row| self.encode(row).map(drop))
    }

    /// The `count` usable prompts from `position` on.
    ///
    /// A position counts the rows consumed over all epochs, skipped ones included. The result depends on nothing else.
    pub fn take(&self, position: u64, count: usize) -> Result<PromptBatch> {
        let mut batch =
            PromptBatch { prompts: Vec::new(), positions: Vec::new(), next_position: position, refusal: None };
        let mut refused_rows = 0;
        while batch.prompts.len() < count {
            match self.encode(self.sequence.row_at(batch.next_position)) {
                Ok(None) => {}
                Ok(Some(prompt)) => {
                    batch.prompts.push(prompt);
                    batch.positions.push(batch.next_position);
                }
                Err(error) if refused_rows == MOST_REFUSED_ROWS => return Err(batch.refusal.unwrap_or(error)),
                Err(error) => {
                    batch.refusal.get_or_insert(error);
                    refused_rows += 1;
                }
            }
            batch.next_position += 1;
        }
        Ok(batch)
    }

    /// Each usable prompt once, in file order.
    pub fn all(&self) -> Result<Vec<EncodedPrompt>> {
        (0..self.dataset.len()).filter_map(|row| self.encode(row).transpose()).collect()
    }

    /// The prompt of `row`, or `None` if it is skipped. Fails once every row has been skipped.
    fn encode(&self, row: usize) -> Result<Option<EncodedPrompt>> {
        let limit = self.max_prompt_tokens;
        if !lock(&self.reported).skipped.contains(&row) {
            let example = self.dataset.get(row)?;
            let mut prompt = EncodedPrompt::new(&example, self.dataset.schema(), &self.tokenizer, limit)?;
            let length = prompt.ids.len();
            let check = prompt.apply_length_limit(limit, self.overlong);
            if check == LengthCheck::Whole {
                return Ok(Some(prompt));
            }
            let cause = match length {
                0 => "the prompt has no tokens, or its response none to learn".into(),
                _ => format!(
                    "the prompt has {length} tokens; `max_prompt_tokens`, the model's context, `rollout.kv_cache_tokens` or `devices.memory` leaves {limit}"
                ),
            };
            if check == LengthCheck::TooLong && self.overlong == Overlong::Refuse {
                return Err(input_error!(
                    "{}: {cause}. Shorten it, or set `data.overlong` to `Skip` or `Truncate`",
                    example.origin
                ));
            }
            let is_kept = check == LengthCheck::Truncated;
            let mut reported = lock(&self.reported);
            let (rows, fate) =
                if is_kept { (&mut reported.truncated, "truncated") } else { (&mut reported.skipped, "skipped") };
            match rows.insert(row).then_some(rows.len()) {
                Some(..=MOST_WARNINGS) => tracing::warn!("{}: {fate}, because {cause}", example.origin),
                Some(count) if count.is_power_of_two() => tracing::warn!("{count} prompts have now been {fate}"),
                _ => {}
            }
            if is_kept {
                return Ok(Some(prompt));
            }
        }
        if lock(&self.reported).skipped.len() == self.dataset.len() {
            return Err(input_error!(
                "every prompt from {} on is empty or longer than {limit} tokens; \
                 shorten the prompts, or allow longer ones",
                self.dataset.get(0)?.origin
            ));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tidepool_config::Data;
    use tidepool_testing::{assert_mentions, refusal};

    use super::*;
    use crate::testing::{dataset, tokenizer};

    /// A stream of prompts of at most two words, in which each row's answer is its index.
    fn stream(prompts: &[impl Clone + Into<Value>], order: RowOrder) -> PromptStream {
        let line = |(row, prompt): (usize, Value)| format!("{}\n", json!({"prompt": prompt, "answer": row}));
        let rows = dataset(prompts.iter().cloned().map(Into::into).enumerate().map(line).collect::<String>());
        let files = [("chat_template.jinja", "{{ messages[0].content + '' }}")];
        PromptStream::new(
            Arc::new(rows.unwrap()),
            Arc::new(tokenizer(&files, &Data::default()).unwrap()),
            order,
            2,
            Overlong::Skip,
        )
        .unwrap()
    }

    fn rows(prompts: &[EncodedPrompt]) -> Vec<usize> {
        prompts.iter().map(|prompt| prompt.example.answers[0].parse().unwrap()).collect()
    }

    #[test]
    fn skips_empty_and_long_prompts_and_wraps_around() {
        let stream = stream(&["a", "a b c", "", "b c"], RowOrder::File);
        let PromptBatch { prompts, positions, next_position: next, .. } = stream.take(0, 3).unwrap();
        assert_eq!(positions, [0, 3, 4]);
        assert_eq!((rows(&prompts), next), (vec![0, 3, 0], 5));
        assert_eq!(prompts[1].ids, [7, 8]);
        assert_eq!(rows(&stream.all().unwrap()), [0, 3]);
    }

    #[test]
    fn a_long_prompt_is_truncated_or_refused_if_asked() {
        let with = |overlong| PromptStream { overlong, ..stream(&["a", "a b c"], RowOrder::File) };
        assert_eq!(with(Overlong::Truncate).take(1, 1).unwrap().prompts[0].ids, [7, 8]);
        assert_mentions(
            &refusal(with(Overlong::Refuse).check(&[0, 1])),
            &["rows.jsonl:2", "3 tokens", "data.overlong"],
        );
    }

    #[test]
    fn each_epoch_and_seed_has_its_own_permutation() {
        let epoch = |seed, epoch: u64| {
            rows(&stream(&["a"; 9], RowOrder::Shuffled { seed }).take(9 * epoch, 9).unwrap().prompts)
        };
        let mut orders = [epoch(0, 0), epoch(0, 1), epoch(1, 0)];
        assert_eq!(HashSet::<_>::from_iter(&orders).len(), 3);
        for order in &mut orders {
            order.sort();
            assert_eq!(*order, Vec::from_iter(0..9));
        }
    }

    #[test]
    fn resuming_at_any_step_gives_the_same_prompts() {
        let fresh = || stream(&["a", "b", "a b c", "c", "a", "b"], RowOrder::Shuffled { seed: 3 });
        let unbroken = fresh();
        let PromptBatch { prompts: expected, next_position: end, .. } = unbroken.take(0, 16).unwrap();
        let mut position = 0;
        for step in expected.chunks(2) {
            assert_eq!(rows(&unbroken.take(position, 2).unwrap().prompts), rows(step));
            let PromptBatch { prompts: resumed, next_position: next, .. } = fresh().take(position, 2).unwrap();
            assert_eq!(rows(&resumed), rows(step));
            position = next;
        }
        assert_eq!(position, end);
    }

    #[test]
    fn no_usable_row_is_an_error_every_time() {
        let stream = stream(&["", "a b c"], RowOrder::Shuffled { seed: 0 });
        assert_mentions(&refusal(stream.take(1, 1)), &["every prompt", "2 tokens"]);
        assert_mentions(&refusal(stream.all()), &["every prompt"]);
    }

    #[test]
    fn a_row_is_tokenised_only_when_reached() {
        let stream = stream(
            &[json!("a"), json!([{"role": "system", "content": "b"}, {"role": "user", "content": "c"}])],
            RowOrder::File,
        );
        assert!(stream.take(0, 1).unwrap().refusal.is_none());
        let PromptBatch { prompts, refusal: error, .. } = stream.take(1, 1).unwrap();
        assert_eq!(rows(&prompts), [0]);
        assert_mentions(&refusal(error.map_or(Ok(()), Err)), &["rows.jsonl:2", "chat template", "leaves out `c`"]);
    }
}

//! Decides which samples share a micro-batch. It copies no token, so that packing a whole step is quick.

use std::cmp::Ordering;
use std::collections::HashSet;

use tidepool_algorithm::{Routes, Sample};
use tidepool_image::{ImageId, PlacedImages};

use crate::batch_size::BatchSize;
use crate::token_tree::common_prefix;
use crate::tree_attention::MOST_MASKED_NODES;

/// Identical responses add no node to a tree, so the loss's columns need a limit of their own. It is this many
/// elements for each token that a micro-batch may have.
const COLUMN_ELEMENTS_PER_TOKEN: usize = 16;

/// How large a micro-batch may be. A [`unit`](Self::unit) of samples that exceeds the limits gets one to itself.
#[derive(Debug, Clone, Copy)]
pub struct MicroBatchLimits {
    /// The most nodes in its tree.
    pub tokens: usize,
    /// The most sequences.
    pub rows: usize,
    /// How many consecutive samples must stay together, as those of a pair do.
    pub unit: usize,
    /// How many tokens all prompts start with in common. It is set only in a simulation.
    ///
    /// Real responses vary in length, and pack fuller than a simulation's even ones. So the first simulated micro-batch
    /// claims the [largest size](Self::largest_size) that any could have, which depends on this number.
    pub simulated_shared_tokens: Option<usize>,
}

/// The samples of one micro-batch.
#[derive(Debug, Default)]
pub(crate) struct Packed {
    /// Their indices in the batch, in the order of their tokens.
    pub rows: Vec<usize>,
    /// The nodes that their tree will have.
    pub tokens: usize,
}

/// What bounds the size of any micro-batch of some samples.
#[derive(Debug, Clone, Copy)]
pub struct SampleBounds {
    pub(crate) longest_prompt: usize,
    pub(crate) longest_response: usize,
    pub(crate) num_samples: usize,
    pub(crate) num_prompts: usize,
}

impl SampleBounds {
    /// The tightest bounds that hold for `samples`.
    pub fn of<'a>(samples: impl Iterator<Item = &'a Sample> + Clone) -> Self {
        Self {
            longest_prompt: samples.clone().map(|sample| sample.prompt.len()).max().unwrap_or(1),
            longest_response: samples.clone().map(|sample| sample.response.len()).max().unwrap_or(1),
            num_samples: samples.clone().count(),
            num_prompts: samples.map(prompt_key).collect::<HashSet<_>>().len(),
        }
    }
}

/// What the samples of one prompt have in common. Prompts with the same ids may differ in their pictures.
fn prompt_key(sample: &Sample) -> (&[u32], Vec<ImageId>) {
    let images = sample.images.iter().filter(|placed| placed.tile_starts[0] < sample.prompt.len());
    (&sample.prompt, images.map(|placed| placed.image.id()).collect())
}

/// The tokens that are computed for a sample. Its last token predicts nothing, and is left out.
#[derive(Clone, Copy, Default)]
pub(crate) struct InputTokens<'a> {
    prompt: &'a [u32],
    response: &'a [u32],
    /// None only if there are no tokens.
    routes: Option<&'a Routes>,
    /// None only if there are no tokens.
    images: Option<&'a PlacedImages>,
}

impl<'a> InputTokens<'a> {
    pub fn of(sample: &'a Sample) -> Self {
        Self {
            prompt: &sample.prompt,
            response: &sample.response[..sample.response.len() - 1],
            routes: Some(&sample.routes),
            images: Some(&sample.images),
        }
    }

    pub fn to_vec(self) -> Vec<u32> {
        [self.prompt, self.response].concat()
    }

    fn len(self) -> usize {
        self.prompt.len() + self.response.len()
    }

    fn tokens(self) -> impl Iterator<Item = &'a u32> {
        self.prompt.iter().chain(self.response)
    }

    /// How many nodes it can share with `other`. Equal tokens are not one node if they stand for different pictures, or
    /// were sent through different experts.
    pub fn common_prefix(self, other: Self) -> usize {
        let images = self.images.zip(other.images);
        let shared = images.map_or(0, |(own, theirs)| own.common_prefix(theirs, self.common_tokens(other)));
        self.routes.zip(other.routes).map_or(0, |(own, theirs)| own.common_prefix(theirs, shared))
    }

    fn common_tokens(self, other: Self) -> usize {
        // The samples of a group have one prompt, and comparing it whole is far quicker than token by token.
        if self.prompt == other.prompt {
            return self.prompt.len() + common_prefix(self.response, other.response);
        }
        self.tokens().zip(other.tokens()).take_while(|(own, theirs)| own == theirs).count()
    }

    /// How many nodes it adds to a tree in which it follows `previous`.
    fn nodes_after(self, previous: Self) -> usize {
        self.len() - self.common_prefix(previous)
    }

    fn order(self, other: Self) -> Ordering {
        let shared = self.common_prefix(other);
        let first_own_node = |sequence: Self| {
            let image = sequence.images.and_then(|images| images.id_at(shared));
            (sequence.tokens().nth(shared), image, sequence.routes.and_then(|routes| routes.of_token(shared)))
        };
        first_own_node(self).cmp(&first_own_node(other))
    }
}

/// How many nodes the samples `rows` of `batch` add to a tree in which they follow `previous`.
fn count_nodes<'a>(
    batch: &'a [Sample],
    mut previous: InputTokens<'a>,
    rows: impl IntoIterator<Item = &'a usize>,
) -> usize {
    let sequences = rows.into_iter().map(|&row| InputTokens::of(&batch[row]));
    sequences.map(|sequence| sequence.nodes_after(std::mem::replace(&mut previous, sequence))).sum()
}

/// The tokens of the group `rows` of `batch`, with its prompt counted once.
pub(crate) fn group_tokens(batch: &[Sample], rows: &[usize]) -> usize {
    let prompt = rows.iter().map(|&row| batch[row].prompt.len()).max().unwrap_or(0);
    prompt + rows.iter().map(|&row| batch[row].response.len()).sum::<usize>()
}

impl MicroBatchLimits {
    /// Packs the samples `rows` of `batch` into micro-batches.
    pub(crate) fn pack(&self, batch: &[Sample], rows: &[usize]) -> Vec<Packed> {
        // Neighbours in the order of their tokens share the longest prefixes.
        let mut units = Vec::from_iter(rows.chunks(self.unit));
        units.sort_by(|first, second| {
            let [own, other] = [first, second].map(|unit| &batch[unit[0]]);
            let by_temperature = own.temperature.map(f64::to_bits).cmp(&other.temperature.map(f64::to_bits));
            by_temperature
                .then_with(|| InputTokens::of(own).order(InputTokens::of(other)))
                .then(first[0].cmp(&second[0]))
        });

        let mut all = Vec::new();
        let mut current = Packed::default();
        let mut longest_response = 0;
        for (index, &unit) in units.iter().enumerate() {
            let own_longest = unit.iter().map(|&row| batch[row].response.len()).max().unwrap_or(0);
            longest_response = longest_response.max(own_longest);
            if !self.has_room(batch, &current, longest_response, &units[index..]) {
                all.push(std::mem::take(&mut current));
                longest_response = own_longest;
            }
            let last = current.rows.last().map_or(InputTokens::default(), |&row| InputTokens::of(&batch[row]));
            current.tokens += count_nodes(batch, last, unit);
            current.rows.extend(unit);
        }
        all.extend((!current.rows.is_empty()).then_some(current));
        all
    }

    /// Whether the first of `units` fits in `current`, whose longest response would then be `longest_response`.
    fn has_room(&self, batch: &[Sample], current: &Packed, longest_response: usize, units: &[&[usize]]) -> bool {
        let Some(last) = current.rows.last().map(|&row| &batch[row]) else { return true };
        // The head divides all of a pass's logits by one temperature.
        if last.temperature != batch[units[0][0]].temperature {
            return false;
        }
        let added = count_nodes(batch, InputTokens::of(last), units[0]);
        let is_too_long = added > 0 && current.tokens + added > self.tokens;

        let num_rows = current.rows.len() + units[0].len();
        let most_elements = self.tokens.saturating_mul(COLUMN_ELEMENTS_PER_TOKEN);
        let is_too_wide = num_rows > self.rows || num_rows * longest_response > most_elements;

        !is_too_long && !is_too_wide && !self.ends_before_group(batch, current, last, units)
    }

    /// Whether `current` should end with `last`, so that the group that `units` start with is not split, and its prompt
    /// computed twice. It does not leave more than a third of its room empty for that.
    fn ends_before_group(&self, batch: &[Sample], current: &Packed, last: &Sample, units: &[&[usize]]) -> bool {
        let prompt = prompt_key(&batch[units[0][0]]);
        if prompt_key(last) == prompt || current.tokens < self.tokens - self.tokens / 3 {
            return false;
        }
        let group =
            || units.iter().take_while(|unit| prompt_key(&batch[unit[0]]) == prompt).flat_map(|unit| unit.iter());
        let would_be_split = current.tokens + count_nodes(batch, InputTokens::of(last), group()) > self.tokens;
        would_be_split && count_nodes(batch, InputTokens::default(), group()) <= self.tokens
    }

    /// A size that no micro-batch exceeds in any count, if its samples are within `bounds` and its prompts all start
    /// with the same `shared` tokens.
    pub fn largest_size(&self, bounds: SampleBounds, shared: usize) -> BatchSize {
        let SampleBounds { longest_prompt, longest_response, .. } = bounds;
        let sequences = bounds.num_samples.min(self.rows.max(self.unit));
        let prompts = bounds.num_prompts.clamp(1, sequences.max(1));
        let all_targets = sequences * longest_response;
        let prompt_nodes = longest_prompt + (prompts - 1) * longest_prompt.saturating_sub(shared);
        let all_nodes = prompt_nodes + all_targets - sequences;
        // A single unit may exceed the limits, since it is never split.
        let unit_nodes = longest_prompt + self.unit * (longest_response - 1);
        let unit_targets = self.unit * longest_response;
        let tokens = self.tokens.max(unit_nodes).min(all_nodes);
        let column_elements = (COLUMN_ELEMENTS_PER_TOKEN * self.tokens).max(unit_targets).min(all_targets) as u64;
        BatchSize {
            tokens: tokens as u64,
            image_tokens: tokens as u64,
            head_rows: tokens.min(all_targets) as u64,
            sequences: sequences as u64,
            targets: column_elements,
            mask_elements: (tokens * tokens.min(MOST_MASKED_NODES)) as u64,
            column_elements,
        }
    }
}

//! Cuts an update's completions into trees of bounded size.

use crate::token_tree::common_prefix;
use crate::tree_attention::MOST_MASKED_NODES;
use crate::{TokenTree, TreeAttention};

/// Identical completions add no node, so the loss's columns have a limit of their own: this many elements for each.
const COLUMN_ELEMENTS_PER_TOKEN: usize = 16;

/// A prompt and one of its completions. Neither is empty.
#[derive(Debug, Clone)]
pub struct Sequence {
    /// The prompt's ids, then the completion's.
    pub tokens: Vec<u32>,
    /// The sampler's log-probability of each completion token.
    pub sampled_logprobs: Vec<f32>,
    /// The completion's advantage.
    pub advantage: f64,
}

impl Sequence {
    /// The completion's ids.
    pub fn completion(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.sampled_logprobs.len()..]
    }

    /// The last token predicts nothing, so it is not computed.
    fn inputs(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }
}

/// The sequences of one forward pass. Its targets are their completions' tokens, in order.
#[derive(Debug)]
#[non_exhaustive]
pub struct MicroBatch {
    /// The sequences, sorted by their tokens.
    pub sequences: Vec<Sequence>,
    /// The tokens that are computed.
    pub tree: TokenTree,
    /// How they attend to each other.
    pub attention: TreeAttention,
    /// The nodes that predict a target, in order. Only these go through the head.
    pub head_nodes: Vec<usize>,
    /// For each target, its node's index in `head_nodes`.
    pub target_rows: Vec<usize>,
    /// What its memory depends on.
    pub size: BatchSize,
}

/// The counts that decide how much memory a micro-batch's stages take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchSize {
    /// The tree's nodes.
    pub tokens: u64,
    /// Those that go through the head.
    pub head_rows: u64,
    /// The completions' tokens.
    pub targets: u64,
    /// The elements of attention's masks.
    pub mask_elements: u64,
    /// The sequences, times the longest completion.
    pub column_elements: u64,
}

impl BatchSize {
    /// A size that no micro-batch exceeds in any count, if it is [cut](MicroBatch::cut) from prompts of at most
    /// `longest_prompt` whose tree has `prompt_nodes`, with `sequences` completions of at most `new_tokens`.
    pub fn most(
        most_tokens: usize,
        (longest_prompt, prompt_nodes): (usize, usize),
        (sequences, new_tokens): (usize, usize),
    ) -> Self {
        let all_targets = sequences * new_tokens;
        let tokens = most_tokens.max(longest_prompt + new_tokens - 1).min(prompt_nodes + all_targets - sequences);
        let column_elements = (COLUMN_ELEMENTS_PER_TOKEN * most_tokens).max(new_tokens).min(all_targets) as u64;
        Self {
            tokens: tokens as u64,
            head_rows: tokens.min(all_targets) as u64,
            targets: column_elements,
            mask_elements: (tokens * tokens.min(MOST_MASKED_NODES)) as u64,
            column_elements,
        }
    }
}

impl MicroBatch {
    /// Cuts `sequences` into trees of at most `most_tokens` nodes. A longer sequence gets a tree to itself.
    pub fn cut(mut sequences: Vec<Sequence>, most_tokens: usize) -> Vec<Self> {
        sequences.sort_by(|a, b| a.inputs().cmp(b.inputs()));
        let mut batches = Vec::new();
        let (mut current, mut tokens, mut longest) = (Vec::<Sequence>::new(), 0, 0);
        for sequence in sequences {
            let shared = current.last().map_or(0, |last| common_prefix(last.inputs(), sequence.inputs()));
            let added = sequence.inputs().len() - shared;
            tokens += added;
            longest = sequence.completion().len().max(longest);
            let has_too_many_columns =
                (current.len() + 1) * longest > most_tokens.saturating_mul(COLUMN_ELEMENTS_PER_TOKEN);
            if ((tokens > most_tokens && added > 0) || has_too_many_columns) && !current.is_empty() {
                batches.push(Self::new(std::mem::take(&mut current)));
                (tokens, longest) = (sequence.inputs().len(), sequence.completion().len());
            }
            current.push(sequence);
        }
        batches.extend((!current.is_empty()).then(|| Self::new(current)));
        batches
    }

    fn new(sequences: Vec<Sequence>) -> Self {
        let tree = TokenTree::new(sequences.iter().map(Sequence::inputs));
        let predictors = tree
            .paths
            .iter()
            .zip(&sequences)
            .flat_map(|(path, sequence)| &path[path.len() - sequence.completion().len()..]);
        let mut head_nodes: Vec<usize> = predictors.clone().copied().collect();
        head_nodes.sort_unstable();
        head_nodes.dedup();
        let target_rows: Vec<_> = predictors.map(|node| head_nodes.partition_point(|other| other < node)).collect();
        let attention = TreeAttention::new(&tree);
        let longest = sequences.iter().map(|sequence| sequence.completion().len()).max().unwrap_or(0);
        let size = BatchSize {
            tokens: tree.tokens.len() as u64,
            head_rows: head_nodes.len() as u64,
            targets: target_rows.len() as u64,
            mask_elements: attention.mask_elements() as u64,
            column_elements: (sequences.len() * longest) as u64,
        };
        Self { sequences, tree, attention, head_nodes, target_rows, size }
    }
}

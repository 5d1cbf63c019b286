//! Cuts an update's completions into trees of bounded size.

use crate::token_tree::common_prefix;
use crate::{TokenTree, TreeAttention};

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
}

impl MicroBatch {
    /// Cuts `sequences` into trees of at most `most_tokens` nodes. A longer sequence gets a tree to itself.
    pub fn cut(mut sequences: Vec<Sequence>, most_tokens: usize) -> Vec<Self> {
        sequences.sort_by(|a, b| a.inputs().cmp(b.inputs()));
        let mut batches = Vec::new();
        let (mut current, mut tokens) = (Vec::<Sequence>::new(), 0);
        for sequence in sequences {
            let shared = current.last().map_or(0, |last| common_prefix(last.inputs(), sequence.inputs()));
            let added = sequence.inputs().len() - shared;
            tokens += added;
            if tokens > most_tokens && added > 0 && !current.is_empty() {
                batches.push(Self::new(std::mem::take(&mut current)));
                tokens = sequence.inputs().len();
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
        let target_rows = predictors.map(|node| head_nodes.partition_point(|other| other < node)).collect();
        Self { attention: TreeAttention::new(&tree), sequences, tree, head_nodes, target_rows }
    }
}

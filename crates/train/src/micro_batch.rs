//! The samples of one pass, merged into a tree.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use tidepool_algorithm::{RouteShape, Sample};
use tidepool_image::{ImageToken, PlacedImage};
use tidepool_kernels::Ancestry;

use crate::batch_size::BatchSize;
use crate::packing::InputTokens;
use crate::token_tree::TokenTree;
use crate::tree_attention::TreeAttention;

/// The sequences of one forward pass. Its targets are their responses' tokens, in order.
#[derive(Debug)]
#[non_exhaustive]
pub struct MicroBatch {
    batch: Arc<[Sample]>,
    rows: Vec<usize>,
    /// The tokens that are computed.
    pub tree: TokenTree,
    /// How the tree's nodes attend to each other.
    pub attention: TreeAttention,
    /// It is made at its first use, since only recurrent layers need it.
    ancestry: OnceLock<Ancestry>,
    /// The nodes that predict a target, in order. Only these go through the head.
    pub head_nodes: Vec<usize>,
    /// For each target, the index in `head_nodes` of the node before it.
    pub target_rows: Vec<usize>,
    /// What its memory depends on.
    pub size: BatchSize,
    /// The most nodes that another replica has in the same pass.
    tokens_of_others: usize,
}

impl MicroBatch {
    /// Its samples, in the order of its targets.
    pub fn samples(&self) -> impl Iterator<Item = &Sample> + Clone {
        self.rows.iter().map(|&row| &self.batch[row])
    }

    /// The temperature at which all its samples were drawn, if that is not the run's.
    pub(crate) fn temperature(&self) -> Option<f64> {
        self.samples().next()?.temperature
    }

    /// The route that each node of its tree was sampled with, where that is known and has `shape`.
    pub fn node_routes(&self, shape: RouteShape) -> Vec<Option<&[u8]>> {
        self.map_nodes(|sample, position| sample.routes.of_token(position).filter(|_| sample.routes.shape() == shape))
    }

    /// What each node of its tree stands for in an image, unless it is text.
    pub(crate) fn node_images(&self) -> Vec<Option<ImageToken<'_>>> {
        self.map_nodes(|sample, position| sample.images.token_at(position))
    }

    /// Each of its images once, in order.
    pub(crate) fn images(&self) -> impl Iterator<Item = &PlacedImage> {
        let mut seen = HashSet::new();
        self.samples().flat_map(|sample| sample.images.iter()).filter(move |placed| seen.insert(placed.image.id()))
    }

    /// What `of_token` gives for each node of its tree, from the first sample that has the node and its position there.
    pub(crate) fn map_nodes<'a, T>(&'a self, of_token: impl Fn(&'a Sample, usize) -> T) -> Vec<T> {
        let mut values = Vec::with_capacity(self.tree.tokens.len());
        for (sample, path) in self.samples().zip(&self.tree.paths) {
            let num_shared = path.partition_point(|&node| node < values.len());
            values.extend((num_shared..path.len()).map(|position| of_token(sample, position)));
        }
        values
    }

    /// Records that another replica has up to `tokens_of_others` nodes in the same pass.
    pub(crate) fn beside(self, tokens_of_others: usize) -> Self {
        Self { tokens_of_others, ..self }
    }

    /// The most nodes that any replica has in its pass.
    pub(crate) fn most_tokens(&self) -> usize {
        self.tokens_of_others.max(self.size.tokens as usize)
    }

    /// The order in which recurrent layers take the tree's nodes.
    pub(crate) fn ancestry(&self) -> &Ancestry {
        self.ancestry.get_or_init(|| Ancestry::new(&self.tree.subtree_ends))
    }

    /// Each target's index in the score columns, which cover the whole batch.
    pub(crate) fn places(&self) -> impl Iterator<Item = usize> {
        self.samples().flat_map(|sample| sample.offset..sample.offset + sample.response.len())
    }

    /// Merges the samples `rows` of `batch`, which are in the order of their tokens.
    pub(crate) fn new(batch: &Arc<[Sample]>, rows: &[usize]) -> Self {
        let mut sequences = Vec::new();
        let mut previous = InputTokens::default();
        for own in rows.iter().map(|&row| InputTokens::of(&batch[row])) {
            sequences.push((own.to_vec(), own.common_prefix(previous)));
            previous = own;
        }
        let tree = TokenTree::sharing(sequences.iter().map(|(tokens, shared)| (&tokens[..], *shared)));
        let lengths = rows.iter().map(|&row| batch[row].response.len());
        let predictors = tree.paths.iter().zip(lengths.clone()).flat_map(|(path, length)| &path[path.len() - length..]);
        let mut is_predictor = vec![false; tree.tokens.len()];
        predictors.clone().for_each(|&node| is_predictor[node] = true);
        let head_nodes = Vec::from_iter((0..tree.tokens.len()).filter(|&node| is_predictor[node]));
        let mut row_of_node = vec![0; tree.tokens.len()];
        head_nodes.iter().enumerate().for_each(|(row, &node)| row_of_node[node] = row);
        let target_rows = Vec::from_iter(predictors.map(|&node| row_of_node[node]));
        let attention = TreeAttention::new(&tree);
        let size = BatchSize {
            tokens: tree.tokens.len() as u64,
            image_tokens: 0,
            head_rows: head_nodes.len() as u64,
            sequences: rows.len() as u64,
            targets: target_rows.len() as u64,
            mask_elements: attention.mask_elements() as u64,
            column_elements: (rows.len() * lengths.max().unwrap_or(0)) as u64,
        };
        let mut merged = Self {
            batch: batch.clone(),
            rows: rows.into(),
            tree,
            attention,
            ancestry: OnceLock::new(),
            head_nodes,
            target_rows,
            size,
            tokens_of_others: 0,
        };
        if merged.images().next().is_some() {
            merged.size.image_tokens = merged.node_images().iter().flatten().count() as u64;
        }
        merged
    }
}

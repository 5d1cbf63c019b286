//! Sequences with their common prefixes merged.

/// A forest with one node for each distinct prefix, in depth-first order.
///
/// In that order a node's descendants follow it directly, so node `j` is visible to node `i` exactly when
/// `j <= i < subtree_ends[j]`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenTree {
    /// Each node's token.
    pub tokens: Vec<u32>,
    /// Each node's position in its sequences.
    pub positions: Vec<usize>,
    /// For each node, the first later one that is not its descendant.
    pub subtree_ends: Vec<usize>,
    /// For each sequence, the node of each of its tokens.
    pub paths: Vec<Vec<usize>>,
}

impl TokenTree {
    /// Merges each sequence with the one before it. In sorted order, that merges every common prefix.
    pub fn new<'a>(sequences: impl IntoIterator<Item = &'a [u32]>) -> Self {
        let mut previous: &[u32] = &[];
        let with_shared = |sequence| (sequence, common_prefix(std::mem::replace(&mut previous, sequence), sequence));
        Self::sharing(sequences.into_iter().map(with_shared))
    }

    /// Merges the given number of each sequence's first tokens with those of the sequence before it.
    pub(crate) fn sharing<'a>(sequences: impl IntoIterator<Item = (&'a [u32], usize)>) -> Self {
        let mut tree = Self::default();
        let mut path: Vec<usize> = Vec::new();
        for (sequence, shared) in sequences {
            path.truncate(shared);
            for (position, &token) in sequence.iter().enumerate().skip(path.len()) {
                path.push(tree.tokens.len());
                tree.tokens.push(token);
                tree.positions.push(position);
            }
            tree.subtree_ends.resize(tree.tokens.len(), 0);
            path.iter().for_each(|&node| tree.subtree_ends[node] = tree.tokens.len());
            tree.paths.push(path.clone());
        }
        tree
    }
}

/// How many tokens `first` and `second` have in common at their start.
pub fn common_prefix(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

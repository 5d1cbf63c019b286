//! Divides a tree of tokens into chunks, so that each branch starts from its own parent's state.
//!
//! A chunk need not be a chain. It may hold whole subtrees, which a mask keeps apart. So the number of chunks and of
//! kept states grows with the nodes, however often the tree branches.

use std::collections::HashMap;

use tch::Device;

use super::chunks::{CHUNK_TOKENS, Chunk, ChunkedScan};
use super::convolution::Predecessors;

/// Which nodes of a forest of tokens come before which, as recurrent layers need to know it.
#[derive(Debug)]
pub struct Ancestry {
    parents: Vec<Option<usize>>,
    subtree_ends: Vec<usize>,
    chunks: Vec<Chunk>,
}

/// Nodes that all start from the state of one node outside them.
#[derive(Default)]
struct Piece {
    nodes: Vec<usize>,
    /// The one among them, if any, whose children are in other chunks.
    exit: Option<usize>,
}

impl Ancestry {
    /// For nodes in depth-first order. `subtree_ends` has, for each, the first later one that is not its descendant.
    pub fn new(subtree_ends: &[usize]) -> Self {
        let parents = parents(subtree_ends);
        Self { chunks: in_waves(cut_into_pieces(&parents)), parents, subtree_ends: subtree_ends.into() }
    }

    /// The plan of a scan over the nodes.
    pub fn scan(&self, device: Device) -> ChunkedScan {
        ChunkedScan::new(&self.chunks, &self.subtree_ends, device)
    }

    /// The nodes that a convolution of `width` sees. Its earlier rows are one row of zeros.
    pub fn predecessors(&self, width: i64, device: Device) -> Predecessors {
        let mut ancestors = Vec::from_iter((0..self.parents.len()).map(Some));
        let mut rows = Vec::new();
        for _ in 1..width {
            ancestors.iter_mut().for_each(|node| *node = node.and_then(|node| self.parents[node]));
            rows.extend(ancestors.iter().map(|node| node.map_or(0, |node| 1 + node)));
        }
        Predecessors::new(rows, width, device)
    }

    /// How many states a scan keeps for chunks to start from, and how many chunks it has.
    pub fn counts(&self) -> (usize, usize) {
        (self.chunks.iter().filter(|chunk| chunk.exit.is_some()).count(), self.chunks.len())
    }
}

fn parents(subtree_ends: &[usize]) -> Vec<Option<usize>> {
    let mut path: Vec<usize> = Vec::new();
    let mut parents = Vec::with_capacity(subtree_ends.len());
    for node in 0..subtree_ends.len() {
        while path.pop_if(|ancestor| subtree_ends[*ancestor] <= node).is_some() {}
        parents.push(path.last().copied());
        path.push(node);
    }
    parents
}

/// Pieces that cover the forest, each with the node that it starts from. Each comes before the piece of that node.
///
/// From the leaves up, a node joins the open pieces of its children, unless they are too many nodes or have two exits.
/// They are then closed, and the node becomes an exit. The first cause closes a chunk's worth of nodes, and the second
/// cannot arise more often than the first. So there are at most two exits for each chunk's worth.
fn cut_into_pieces(parents: &[Option<usize>]) -> Vec<(Option<usize>, Piece)> {
    let mut open_below: HashMap<Option<usize>, Vec<Piece>> = HashMap::new();
    let mut closed = Vec::new();
    for (node, &parent) in parents.iter().enumerate().rev() {
        let children = open_below.remove(&Some(node)).unwrap_or_default();
        let num_nodes: usize = children.iter().map(|piece| piece.nodes.len()).sum();
        let num_exits = children.iter().filter(|piece| piece.exit.is_some()).count();
        let mut own = Piece { nodes: vec![node], exit: None };
        if num_nodes < CHUNK_TOKENS && num_exits <= 1 {
            children.into_iter().for_each(|child| own.absorb(child));
        } else {
            closed.extend(pack(children).into_iter().map(|piece| (Some(node), piece)));
            own.exit = Some(node);
        }
        open_below.entry(parent).or_default().push(own);
    }
    closed.extend(pack(open_below.remove(&None).unwrap_or_default()).into_iter().map(|piece| (None, piece)));
    closed
}

/// Joins `siblings` into as few pieces as first fit finds.
fn pack(siblings: Vec<Piece>) -> Vec<Piece> {
    let (mut packed, without_exit): (Vec<_>, Vec<_>) = siblings.into_iter().partition(|piece| piece.exit.is_some());
    for piece in without_exit {
        match packed.iter_mut().find(|other| other.nodes.len() + piece.nodes.len() <= CHUNK_TOKENS) {
            Some(other) => other.absorb(piece),
            None => packed.push(piece),
        }
    }
    packed
}

/// Gives each exit a slot from 1 on, and orders the pieces so that each comes in a later wave than its entry.
fn in_waves(pieces: Vec<(Option<usize>, Piece)>) -> Vec<Chunk> {
    // By exit, its slot and the wave that may start from it.
    let mut exits: HashMap<usize, (usize, usize)> = HashMap::new();
    let mut chunks = Vec::new();
    for (entry, Piece { mut nodes, exit }) in pieces.into_iter().rev() {
        let (entry_slot, wave) = entry.map_or((0, 0), |node| exits[&node]);
        let exit_slot = exits.len() + 1;
        exits.extend(exit.map(|node| (node, (exit_slot, wave + 1))));
        nodes.sort_unstable();
        chunks.push(Chunk { tokens: nodes, entry_slot, exit: exit.map(|node| (node, exit_slot)), wave });
    }
    chunks.sort_by_key(|chunk| chunk.wave);
    chunks
}

impl Piece {
    fn absorb(&mut self, other: Self) {
        self.nodes.extend(other.nodes);
        self.exit = self.exit.or(other.exit);
    }
}

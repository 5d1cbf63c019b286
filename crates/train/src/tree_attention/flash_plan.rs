//! Cuts a tree's attention into a few calls of flash attention, however many branches it has.
//!
//! In depth-first order the nodes fall into *runs*, in which each node is the child of the one before. A run is one
//! causal segment, whose keys are a copy of its ancestors' and then its own. Keys are far smaller than queries, so the
//! copies are usually cheap, and one call takes the whole tree.
//!
//! Many short runs below a long prompt would copy too much. Neighbouring runs then form a *group*, which attends to the
//! ancestors that it has in common as one segment of a second call.
//!
//! With a sliding window, a run copies only the ancestors that its first node sees. Runs are then never grouped,
//! because their nodes do not all see the same ancestors.

use std::ops::Range;

use tidepool_kernels::{Visibility, first_visible};

/// A call copies at most this many keys for each node of the tree, which bounds its memory.
pub(super) const MOST_KEYS_PER_NODE: usize = 3;
/// The backward pass pads each segment's queries to a whole block in f32, so their number is bounded too.
pub(super) const MOST_SEGMENTS: usize = 256;

/// The calls for one tree. Between them, they show each node each of its ancestors once, and itself.
#[derive(Debug, Clone)]
pub(super) struct FlashPlan {
    /// Their queries are all the nodes, in order.
    pub causal: Vec<Call>,
    /// No node is a query of more than one.
    pub shared: Vec<Call>,
}

/// Segments that lie end to end.
#[derive(Debug, Clone)]
pub(super) struct Call {
    pub visibility: Visibility,
    /// The nodes whose queries it takes.
    pub queries: Vec<usize>,
    /// The nodes whose keys and values it takes.
    pub keys: Vec<usize>,
    /// How many queries and keys each segment has.
    pub lengths: Vec<(usize, usize)>,
}

struct Run {
    nodes: Range<usize>,
    /// How many ancestors its first node has.
    depth: usize,
}

impl FlashPlan {
    /// For the tree in which node `j` is visible to the nodes from itself up to `subtree_ends[j]`.
    pub fn new(subtree_ends: &[usize], window: Option<usize>) -> Self {
        let runs = runs(subtree_ends);
        let most_keys = MOST_KEYS_PER_NODE * subtree_ends.len();
        let keys_if_ungrouped: usize = runs.iter().map(|run| run.depth + run.nodes.len()).sum();
        let groups = if window.is_some() || keys_if_ungrouped <= most_keys {
            (0..runs.len()).map(|index| index..index + 1).collect()
        } else {
            cheapest_groups(&runs)
        };

        let mut plan = Self { causal: Vec::new(), shared: Vec::new() };
        let mut path = Vec::new();
        for group in groups {
            let group = &runs[group];
            let common = if group.len() > 1 { group.iter().map(|run| run.depth).min().unwrap_or(0) } else { 0 };
            if common > 0 {
                let nodes = group[0].nodes.start..group[group.len() - 1].nodes.end;
                add_segment(&mut plan.shared, Visibility::Full, nodes, &path[..common], most_keys);
            }
            for run in group {
                path.truncate(run.depth);
                path.extend(run.nodes.clone());
                let keys = &path[common.max(first_visible(run.depth, window))..];
                add_segment(&mut plan.causal, Visibility::causal_within(window), run.nodes.clone(), keys, most_keys);
            }
        }
        plan
    }
}

/// Adds a segment to the last of `calls`, or to a new one if that is full.
fn add_segment(calls: &mut Vec<Call>, visibility: Visibility, queries: Range<usize>, keys: &[usize], most_keys: usize) {
    let has_room = |call: &Call| call.keys.len() + keys.len() <= most_keys && call.lengths.len() < MOST_SEGMENTS;
    if !calls.last().is_some_and(has_room) {
        calls.push(Call { visibility, queries: Vec::new(), keys: Vec::new(), lengths: Vec::new() });
    }
    let call = calls.last_mut().expect("there is one with room");
    call.lengths.push((queries.len(), keys.len()));
    call.queries.extend(queries);
    call.keys.extend(keys);
}

fn runs(subtree_ends: &[usize]) -> Vec<Run> {
    let mut runs = Vec::new();
    let mut path: Vec<usize> = Vec::new();
    let mut start = 0;
    for (node, &end) in subtree_ends.iter().enumerate() {
        let is_leaf = end == node + 1;
        if is_leaf {
            path.truncate(path.partition_point(|&ancestor| subtree_ends[ancestor] > start));
            runs.push(Run { nodes: start..end, depth: path.len() });
            path.extend(start..end);
            start = end;
        }
    }
    runs
}

/// The division of `runs` that copies the fewest keys. A group saves its common ancestors for each run but one.
fn cheapest_groups(runs: &[Run]) -> Vec<Range<usize>> {
    // For each number of runs: the most that they can save, and where their last group then starts.
    let mut best = vec![(0, 0)];
    for end in 1..=runs.len() {
        let mut common = usize::MAX;
        let choices = (end.saturating_sub(MOST_SEGMENTS)..end).rev().map(|start| {
            common = common.min(runs[start].depth);
            (best[start].0 + common * (end - start - 1), start)
        });
        let choice = choices.max().expect("the last run can be alone");
        best.push(choice);
    }

    let mut groups = Vec::new();
    let mut end = runs.len();
    while end > 0 {
        let start = best[end].1;
        groups.push(start..end);
        end = start;
    }
    groups.reverse();
    groups
}

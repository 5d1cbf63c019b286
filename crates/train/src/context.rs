//! Context parallelism: each rank of a process group takes a slice of a micro-batch's nodes through the model.
//!
//! Only attention and recurrences look across nodes. For them the ranks trade slices for heads, so each takes some of
//! the heads over the whole tree, by the usual kernels and with an equal share of the work. A target belongs to the
//! rank that has the node before it, so nothing else crosses a border.
//!
//! Shapes: N nodes, C ranks, M nodes in a slice, D head size.

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_collective::ProcessGroup;
use tidepool_model::{AttentionShape, Heads, Scores};
use tidepool_torch::indices;

use crate::micro_batch::MicroBatch;

/// One rank's slice of a micro-batch. Alone, it is all of it.
#[derive(Debug, Clone)]
pub(crate) struct Slice {
    process_group: ProcessGroup,
    /// The nodes of the whole tree.
    all_nodes: usize,
    /// The nodes of each slice. Past the tree's end, the last slices are filled with nodes that nothing sees or trains.
    width: usize,
    /// Which of the batch's head rows are here.
    pub rows: Range<usize>,
    /// How many head rows each rank has.
    row_counts: Vec<i64>,
    /// Which of the batch's targets its rows predict.
    pub targets: Vec<usize>,
    all_targets: usize,
}

/// The trade of one layer's slices for heads, and back.
pub(crate) struct HeadExchange<'a> {
    slice: &'a Slice,
    shape: AttentionShape,
    /// How many copies are made of each key-value head, so that there are enough to share out evenly.
    copies: i64,
}

impl Slice {
    /// This rank's slice of `batch`, among the ranks of `process_group`.
    pub fn new(process_group: &ProcessGroup, batch: &MicroBatch) -> Self {
        let all_nodes = batch.tree.tokens.len();
        let width = all_nodes.div_ceil(process_group.size());
        let first_row = |rank: usize| batch.head_nodes.partition_point(|&node| node < rank * width);
        let rows = first_row(process_group.index())..first_row(process_group.index() + 1);
        let all_targets = batch.target_rows.len();
        Self {
            row_counts: (0..process_group.size()).map(|rank| (first_row(rank + 1) - first_row(rank)) as i64).collect(),
            targets: (0..all_targets).filter(|&target| rows.contains(&batch.target_rows[target])).collect(),
            process_group: process_group.clone(),
            all_nodes,
            width,
            rows,
            all_targets,
        }
    }

    /// The trade for a layer whose attention has `shape`.
    pub fn head_exchange(&self, shape: AttentionShape) -> HeadExchange<'_> {
        HeadExchange { slice: self, shape, copies: share_heads(shape, self.process_group.size()).copies }
    }

    /// How many nodes it has, with any that only fill it.
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn first_node(&self) -> usize {
        self.process_group.index() * self.width
    }

    /// \[M\] Its part of a number for every node.
    pub fn of_nodes(&self, all: impl Iterator<Item = usize>, device: Device) -> Tensor {
        indices(all.skip(self.first_node()).chain(std::iter::repeat(0)).take(self.width), device)
    }

    /// Its part of a tensor with a number for every target.
    pub fn of_targets(&self, all: &Tensor) -> Tensor {
        all.index_select(0, &indices(self.targets.iter().copied(), all.device()))
    }

    /// Its part of the whole batch's scores.
    pub fn of_scores(&self, all: &Scores) -> Scores {
        let of_rows = |all: &Tensor| all.narrow(0, self.rows.start as i64, self.rows.len() as i64);
        Scores {
            logprobs: self.of_targets(&all.logprobs),
            log_totals: of_rows(&all.log_totals),
            entropies: all.entropies.as_ref().map(of_rows),
            squares: None,
        }
    }

    /// The whole batch's scores as they are stored, from every rank's `own`. Rows past its own are ignored.
    pub fn join_scores(&self, own: Scores) -> Result<Vec<Tensor>> {
        const PURPOSE: &str = "join the slices' scores";
        let mut tensors = own.into_tensors();
        let own = tensors.remove(0);
        let places = indices(self.targets.iter().copied(), own.device());
        let by_target =
            own.new_zeros(self.all_targets as i64, (own.kind(), own.device())).index_copy_(0, &places, &own);
        let by_row = tensors.into_iter().map(|own| {
            self.process_group
                .join(PURPOSE, own.narrow(0, 0, self.rows.len() as i64), 0, |index| self.row_counts[index])
        });
        [self.process_group.sum(PURPOSE, by_target)].into_iter().chain(by_row).collect()
    }

    /// From [M, heads, D] to [N, own heads, D], where each `group` stays together. Heads of zeros make up the number.
    pub fn to_tree(&self, slice: &Tensor, group: i64) -> Result<Tensor> {
        if self.process_group.is_alone() {
            return Ok(slice.shallow_clone());
        }
        let ranks = self.process_group.size() as i64;
        let heads = slice.size()[1];
        let padded = slice.constant_pad_nd([0, 0, 0, (-heads).rem_euclid(ranks * group)]);
        let slices =
            self.process_group.all_to_all("spread heads", &padded.unflatten(1, [ranks, -1]).transpose(0, 1))?;
        Ok(slices.flatten(0, 1).narrow(0, 0, self.all_nodes as i64))
    }

    /// From [N, own heads, D] back to [M, `heads`, D].
    pub fn to_slice(&self, tree: &Tensor, heads: i64) -> Result<Tensor> {
        if self.process_group.is_alone() {
            return Ok(tree.shallow_clone());
        }
        let padded =
            tree.constant_pad_nd([0, 0, 0, 0, 0, (self.process_group.size() * self.width - self.all_nodes) as i64]);
        let by_rank = self.process_group.all_to_all("collect heads", &padded.unflatten(0, [-1, self.width as i64]))?;
        Ok(by_rank.transpose(0, 1).flatten(1, 2).narrow(1, 0, heads).contiguous())
    }

    /// Which of `heads` this rank gets from [`to_tree`](Self::to_tree), with groups of 1. Any past the last are zeros.
    pub fn own_heads(&self, heads: i64) -> Range<i64> {
        let ranks = self.process_group.size();
        self.process_group.share((heads as usize).next_multiple_of(ranks) as i64)
    }
}

impl HeadExchange<'_> {
    /// What the trade adds to a layer's scratch, for each node of a slice among `ranks`.
    pub fn scratch_per_node(shape: AttentionShape, ranks: usize) -> u64 {
        // The inputs, the output and the gradient of each, and a collective's copies of the largest.
        const TENSORS: u64 = 12;
        let heads = share_heads(shape, ranks).own_heads as u64 * ranks as u64;
        u64::from(ranks > 1) * TENSORS * heads * shape.head_dim as u64 * size_of::<f32>() as u64
    }

    /// What the heads of zeros add to the log totals that a layer saves, for each node of a slice among `ranks`.
    pub fn padding_per_node(shape: AttentionShape, ranks: usize) -> u64 {
        let padding_heads = share_heads(shape, ranks).own_heads * ranks as i64 - shape.heads;
        padding_heads as u64 * size_of::<f32>() as u64
    }

    /// From all the heads of this slice to some heads of the whole tree.
    pub fn spread(&self, Heads { queries, keys, values }: &Heads) -> Result<Heads> {
        let [keys, values] = [keys, values].map(|heads| self.slice.to_tree(&self.copied(heads), 1));
        Ok(Heads { queries: self.spread_queries(queries)?, keys: keys?, values: values? })
    }

    /// Like [`spread`](Self::spread), for anything shaped like the queries.
    pub fn spread_queries(&self, queries: &Tensor) -> Result<Tensor> {
        self.slice.to_tree(queries, self.shape.heads / self.shape.kv_heads / self.copies)
    }

    /// The inverse of [`spread_queries`](Self::spread_queries).
    pub fn collect_queries(&self, queries: &Tensor) -> Result<Tensor> {
        self.slice.to_slice(queries, self.shape.heads)
    }

    /// The gradient of what [`spread`](Self::spread) took, from that of what it gave.
    pub fn collect(&self, Heads { queries, keys, values }: &Heads) -> Result<Heads> {
        let [keys, values] = [keys, values].map(|heads| self.slice.to_slice(heads, self.shape.kv_heads * self.copies));
        let [keys, values] = [keys?, values?].map(|heads| match self.copies {
            1 => heads,
            copies => heads.unflatten(1, [-1, copies]).sum_dim_intlist(2, false, None),
        });
        // Ranks may use different kernels, which give different types, and must send the same.
        let kind = if self.slice.process_group.is_alone() { queries.kind() } else { Kind::Float };
        Ok(Heads { queries: self.collect_queries(&queries.to_kind(kind))?, keys, values })
    }

    fn copied(&self, heads: &Tensor) -> Tensor {
        heads.unsqueeze(2).expand([-1, -1, self.copies, -1], false).flatten(1, 2)
    }
}

/// How ranks share out the heads of one layer.
struct HeadShare {
    /// The copies of each key-value head.
    copies: i64,
    /// The query heads that each rank attends with.
    own_heads: i64,
}

/// The fewest copies of each key-value head that leave the fewest query heads to each of `ranks`.
fn share_heads(shape: AttentionShape, ranks: usize) -> HeadShare {
    let group = shape.heads / shape.kv_heads;
    let with_copies = |copies: i64| {
        let own_kv_heads = ((shape.kv_heads * copies) as usize).div_ceil(ranks) as i64;
        HeadShare { copies, own_heads: own_kv_heads * (group / copies) }
    };
    let choices = (1..=group).filter(|copies| group % copies == 0).map(with_copies);
    choices.min_by_key(|share| share.own_heads).expect("one copy is a choice")
}

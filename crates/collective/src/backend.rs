//! What a process group asks of Gloo or NCCL.

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

/// Part `index` of `0..length` cut into `count` parts, whose lengths differ by at most 1.
pub fn even_share(length: i64, index: usize, count: usize) -> Range<i64> {
    let bound = |index: usize| (length as u64 * index as u64).div_ceil(count as u64) as i64;
    bound(index)..bound(index + 1)
}

/// One collective, on contiguous tensors. All but the all-to-all work in place.
#[derive(Debug)]
pub(crate) enum Collective {
    AllReduce(Tensor),
    /// The sum goes to the member `root`. The others' tensors are left undefined.
    Reduce {
        tensor: Tensor,
        root: usize,
    },
    Broadcast {
        tensor: Tensor,
        root: usize,
    },
    /// Each member gets the sum of its [share](even_share) of the first axis. The rest is left undefined.
    ReduceScatter(Tensor),
    /// Each share of the first axis is filled from its member.
    AllGather(Tensor),
    /// Both tensors are [members, ...]. Each member is sent its row of `sent`, and fills its row of `received`.
    AllToAll {
        sent: Tensor,
        received: Tensor,
    },
}

impl Collective {
    /// The tensor that it writes to.
    pub fn output(&self) -> &Tensor {
        match self {
            Self::AllReduce(tensor)
            | Self::Reduce { tensor, .. }
            | Self::Broadcast { tensor, .. }
            | Self::ReduceScatter(tensor)
            | Self::AllGather(tensor)
            | Self::AllToAll { received: tensor, .. } => tensor,
        }
    }
}

/// Each member's [share](even_share) of the first axis of `tensor`.
pub(crate) fn shares(tensor: &Tensor, num_members: usize) -> Vec<Tensor> {
    let length = tensor.size()[0];
    let ranges = (0..num_members).map(|index| even_share(length, index, num_members));
    ranges.map(|range| tensor.narrow(0, range.start, range.end - range.start)).collect()
}

/// The shares that hold something, each with the member that it belongs to.
pub(crate) fn filled_shares(tensor: &Tensor, num_members: usize) -> impl Iterator<Item = (usize, Tensor)> {
    shares(tensor, num_members).into_iter().enumerate().filter(|(_, share)| share.numel() > 0)
}

/// The library that carries out collectives: Gloo or NCCL.
pub(crate) trait Backend: Send + Sync {
    /// Starts `collective`. Every error of it begins with `label`.
    fn start(&self, collective: Collective, label: &str) -> Result<Box<dyn Work>>;
}

/// A collective that has been started.
pub(crate) trait Work: Send {
    /// Has all that the caller does with its tensors from here on come after it.
    fn wait(self: Box<Self>) -> Result<()>;
}

//! Divides groups among ranks. Every rank works the whole division out for itself.

use std::cmp::Reverse;
use std::sync::Arc;

use tidepool_algorithm::Sample;
use tidepool_collective::Team;

use crate::{Cut, MicroBatch};

/// For each of `sizes`, which of `count` ranks takes it. The largest go first, each to the rank that has least.
pub fn balance(sizes: &[usize], count: usize) -> Vec<usize> {
    let (mut order, mut loads, mut owners) = (Vec::from_iter(0..sizes.len()), vec![0; count], vec![0; sizes.len()]);
    order.sort_by_key(|&index| Reverse(sizes[index]));
    for index in order {
        owners[index] = (0..count).min_by_key(|&rank| loads[rank]).expect("there is a rank");
        loads[owners[index]] += sizes[index];
    }
    owners
}

impl Cut {
    /// This replica's micro-batches of `rows`, in which each group is whole. None stands where another has more.
    pub fn share(&self, batch: &Arc<[Sample]>, rows: &[usize], replicas: &Team) -> Vec<Option<Arc<MicroBatch>>> {
        let groups = Vec::from_iter(rows.chunk_by(|&a, &b| batch[a].group == batch[b].group));
        let tokens = |group: &&[usize]| {
            let prompt = group.iter().map(|&row| batch[row].prompt.len()).max().unwrap_or(0);
            prompt + group.iter().map(|&row| batch[row].response.len()).sum::<usize>()
        };
        let owners = balance(&Vec::from_iter(groups.iter().map(tokens)), replicas.size());
        let cut = |replica| {
            let own = groups.iter().zip(&owners).filter(|&(_, &owner)| owner == replica);
            self.apply(batch, &Vec::from_iter(own.flat_map(|(group, _)| *group).copied()))
        };
        let mut all = Vec::from_iter((0..replicas.size()).map(cut));
        let most = all.iter().map(Vec::len).max().unwrap_or(0);
        all.swap_remove(replicas.index()).into_iter().map(Some).chain(std::iter::repeat(None)).take(most).collect()
    }
}

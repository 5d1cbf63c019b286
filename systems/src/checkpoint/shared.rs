//! Several ranks fill one checkpoint. Each writes its slices to where they belong in the whole tensors.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use bevy_ecs::prelude::Entity;
use tidepool_api::checkpoint::{Draft, SharedFile};
use tidepool_api::device::Streamed;
use tidepool_api::distributed::ProcessGroup;
use tidepool_api::world::Saved;

/// By file, the checksum of the part that this rank has written.
pub(super) type Checksums = BTreeMap<String, u64>;

/// Writes the last of `resources`, which are those of `file` so far.
pub(super) fn write_portions(
    file: &mut SharedFile,
    resources: &[(Entity, Saved)],
    writers: &ProcessGroup,
    streamed: Streamed<'_>,
) -> Result<()> {
    let elements = |(_, shape): &(String, Vec<i64>)| shape.iter().product::<i64>() as u64;
    let ((_, saved), earlier) = resources.split_last().context("there is no resource")?;
    let mut next: u64 = earlier.iter().flat_map(|(_, saved)| &saved.tensors).map(elements).sum();
    let places = saved.tensors.iter().zip(saved.held()).flat_map(|(tensor, portion)| {
        let is_ours = if saved.portions.is_some() { !portion.is_replica } else { writers.index() == 0 };
        let origin = next;
        next += elements(tensor);
        portion.ranges().map(move |range| (origin + range.start..origin + range.end, is_ours))
    });
    let mut places = places.peekable();
    streamed.read_as_f32(saved.lengths.as_deref(), |mut bytes| {
        while !bytes.is_empty() {
            let (range, is_ours) = places.peek_mut().context("a resource is larger than its `Saved` says")?;
            let count = (range.end - range.start).min((bytes.len() / size_of::<f32>()) as u64);
            let piece = bytes.split_off(..count as usize * size_of::<f32>()).expect("it is no longer than that");
            if *is_ours {
                file.write(range.start, piece)?;
            }
            range.start += count;
            places.next_if(|(range, _)| range.is_empty());
        }
        Ok(())
    })?;
    ensure!(places.next().is_none(), "a resource is smaller than its `Saved` says");
    Ok(())
}

/// Waits for every writer's part, and has the first `commit` the whole. All get the same outcome.
pub(super) fn commit_together(
    writers: &ProcessGroup,
    draft: Result<Draft>,
    checksums: Checksums,
    commit: impl FnOnce(Draft) -> Result<()>,
) -> Result<()> {
    let own = draft.as_ref().map(|_| checksums).map_err(|error| format!("on rank {}: {error:#}", writers.index()));
    let parts = writers.exchange("write a checkpoint", &own)?.into_iter().collect::<Result<Vec<_>, _>>();
    let outcome = parts.map_err(|reason| anyhow!(reason)).and_then(|parts| {
        let mut draft = draft?;
        if writers.index() > 0 {
            return Ok(());
        }
        for name in parts[0].keys() {
            draft.add_shared(name, parts.iter().filter_map(|checksums| checksums.get(name).copied()))?;
        }
        commit(draft)
    });
    let outcome = outcome.map_err(|error| format!("{error:#}"));
    writers.exchange("commit a checkpoint", &outcome)?.swap_remove(0).map_err(|reason| anyhow!(reason))
}

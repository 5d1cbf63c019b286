//! Turns streamed resources into a checkpoint's files.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bevy_ecs::prelude::Entity;
use tidepool_api::checkpoint::{Draft, SharedFile, TensorFile, sync};
use tidepool_api::device::{StageContext, Streamed};
use tidepool_api::world::{Access, Saved, Stage};

use super::disk_thread::{DiskTasks, TaskOutcome};
use super::settings::CheckpointPlugin;
use super::shared::{Checksums, commit_together, write_portions};
use super::state::Snapshot;

/// The resources of each file, in the order in which they are written.
pub(super) type Files = BTreeMap<String, Vec<(Entity, Saved)>>;

#[derive(Clone)]
pub(super) struct StreamResources {
    pub plugin: CheckpointPlugin,
    pub disk_tasks: DiskTasks,
    pub snapshot: Snapshot,
    pub files: Arc<Files>,
}

impl StreamResources {
    pub fn into_stage(self) -> Stage {
        let resources: Vec<_> = self.files.values().flatten().map(|&(resource, _)| resource).collect();
        Stage::new(self).needs(Access::Stream, resources)
    }
}

/// One save. Its failure is reported once all its resources have passed, and does not stop the device.
struct CheckpointWriter {
    save: StreamResources,
    started: Instant,
    draft: Result<Draft>,
    open: Option<TensorFile>,
    /// The open file when several ranks write it, in place of `open`.
    shared: Option<SharedFile>,
    checksums: Checksums,
}

pub(super) fn stream_resources(save: &StreamResources, context: &mut StageContext<'_>) -> Result<()> {
    let open = if save.plugin.writers.index() == 0 { Draft::new } else { Draft::join };
    let started = Instant::now();
    let draft = open(&save.plugin.store, save.snapshot.record.step);
    let writer =
        CheckpointWriter { save: save.clone(), started, draft, open: None, shared: None, checksums: Checksums::new() };
    let writer = Arc::new(Mutex::new(Some(writer)));
    let last = save.files.values().flatten().last().map(|&(resource, _)| resource);
    for (file, resources) in save.files.iter() {
        for (index, &(resource, _)) in resources.iter().enumerate() {
            let writer = writer.clone();
            let file = file.clone();
            context.stream(resource, move |streamed| {
                let mut writer = writer.lock().unwrap_or_else(PoisonError::into_inner);
                let Some(open) = writer.as_mut() else { return };
                if let Err(error) = open.take_in(&file, index, streamed) {
                    open.draft = Err(error.context(file));
                }
                if let Some(full) = writer.take_if(|_| last == Some(resource)) {
                    let step = full.save.snapshot.record.step;
                    full.save.disk_tasks.clone().submit(move || {
                        let started = full.started;
                        TaskOutcome::Saved(step, full.commit().map(|()| started.elapsed()))
                    });
                }
            })?;
        }
    }
    Ok(())
}

impl CheckpointWriter {
    fn take_in(&mut self, name: &str, index: usize, streamed: Streamed<'_>) -> Result<()> {
        let Ok(draft) = &mut self.draft else { return Ok(()) };
        let resources = &self.save.files[name];
        let scalars = &streamed.scalars;
        let saved = &resources[index].1;
        ensure!(
            scalars.len() == saved.scalars.len() && scalars.iter().all(|scalar| scalar.is_finite()),
            "a saved resource's scalars must be named and finite"
        );
        for (scalar, &value) in saved.scalars.iter().zip(scalars) {
            self.save.snapshot.record.scalars.entry(name.into()).or_default().insert(scalar.clone(), value);
        }
        let writers = &self.save.plugin.writers;
        let tensors = || resources.iter().flat_map(|(_, saved)| saved.tensors.clone()).collect();
        if !writers.is_alone() {
            let mut file = self.shared.take().map_or_else(|| draft.share_tensors(name, tensors()), Ok)?;
            write_portions(&mut file, &resources[..=index], writers, streamed)?;
            if index + 1 == resources.len() {
                self.checksums.insert(name.into(), file.finish()?);
            } else {
                self.shared = Some(file);
            }
            return Ok(());
        }
        let mut file = self.open.take().map_or_else(|| draft.start_tensors(name, tensors()), Ok)?;
        streamed.read_as_f32(saved.lengths.as_deref(), |bytes| file.append(bytes))?;
        if index + 1 == resources.len() {
            return draft.add_tensors(name, file);
        }
        self.open = Some(file);
        Ok(())
    }

    fn commit(self) -> Result<()> {
        let save = &self.save;
        let writers = &self.save.plugin.writers;
        if writers.is_alone() {
            save.commit(self.draft?)
        } else {
            commit_together(writers, self.draft, self.checksums, |draft| save.commit(draft))
        }
    }
}

impl StreamResources {
    /// Adds everything but the tensors to `draft`, and commits it.
    fn commit(&self, mut draft: Draft) -> Result<()> {
        let Self { plugin, snapshot, .. } = self;
        plugin.files.iter().try_for_each(|(name, contents)| draft.write(name, contents))?;
        for (name, serialise) in &snapshot.resources {
            draft.write(name, serialise().with_context(|| name.clone())?.as_bytes())?;
        }
        plugin.logs.iter().filter(|log| log.exists()).try_for_each(|log| sync(log))?;
        draft.commit(&snapshot.record)
    }
}

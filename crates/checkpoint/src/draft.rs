//! A checkpoint while it is being written.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::format::{Entry, MANIFEST, Manifest, RECORD, stays_inside};
use crate::store::PARTIAL;
use crate::{
    Checksum, Dtype, Record, SharedFile, Store, TensorFile, shared_file, sync, sync_and_rename, wait_for_room,
    write_file,
};

/// A folder that no reader takes for a checkpoint. Dropping it before it is committed removes it.
pub struct Draft {
    folder: PathBuf,
    destination: PathBuf,
    files: BTreeMap<String, Entry>,
    is_rank_0: bool,
}

impl Draft {
    /// Starts the checkpoint of `step`.
    pub fn new(store: &Store, step: u64) -> Result<Self> {
        let destination = store.path(step);
        let folder = destination.with_added_extension(PARTIAL);
        wait_for_room(|| fs::create_dir_all(&folder))?;
        Ok(Self { folder, destination, files: BTreeMap::new(), is_rank_0: true })
    }

    /// Joins the checkpoint of `step` as a rank that only adds to [shared files](Self::share_tensors).
    ///
    /// Rank 0 commits the folder, or removes it.
    pub fn join(store: &Store, step: u64) -> Result<Self> {
        let mut draft = Self::new(store, step)?;
        draft.is_rank_0 = false;
        Ok(draft)
    }

    /// Adds a small file.
    pub fn write(&mut self, name: &str, contents: &[u8]) -> Result<()> {
        write_file(&self.prepare(name)?, contents).with_context(|| name.to_owned())?;
        self.files.insert(name.into(), Entry { bytes: contents.len() as u64, xxh3_128: Checksum::of(contents) });
        Ok(())
    }

    /// Starts a file of f32 `tensors`, for [`add_tensors`](Self::add_tensors) to take when it is full.
    pub fn start_tensors(&self, name: &str, tensors: Vec<(String, Vec<i64>)>) -> Result<TensorFile> {
        TensorFile::create(&self.prepare(name)?, Dtype::F32, tensors)
    }

    /// Adds the file that was started as `name`.
    pub fn add_tensors(&mut self, name: &str, file: TensorFile) -> Result<()> {
        self.files.insert(name.into(), file.into_entry()?);
        Ok(())
    }

    /// Opens a file of f32 `tensors` that several ranks fill.
    pub fn share_tensors(&self, name: &str, tensors: Vec<(String, Vec<i64>)>) -> Result<SharedFile> {
        SharedFile::open(&self.prepare(name)?, tensors, self.is_rank_0)
    }

    /// Adds the shared file `name`, given the sum that [finishing](SharedFile::finish) it returned on each rank.
    pub fn add_shared(&mut self, name: &str, sums: impl Iterator<Item = u64>) -> Result<()> {
        let entry = shared_file::verify(&self.folder.join(name), sums).with_context(|| name.to_owned())?;
        self.files.insert(name.into(), entry);
        Ok(())
    }

    /// Makes the draft a checkpoint, which is on disk when this returns.
    pub fn commit(mut self, record: &Record) -> Result<()> {
        self.write(RECORD, &serde_json::to_vec_pretty(record)?)?;
        let manifest = Manifest::new(std::mem::take(&mut self.files));
        write_file(&self.folder.join(MANIFEST), &serde_json::to_vec_pretty(&manifest)?)?;
        sync_and_rename(&self.folder, &self.destination)?;
        // The store's own name may be new too.
        Ok(self.destination.ancestors().nth(2).filter(|run| run.is_dir()).map_or(Ok(()), sync)?)
    }

    fn prepare(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            stays_inside(name) && !self.files.contains_key(name),
            "{name:?} is taken, or is no plain relative path"
        );
        let path = self.folder.join(name);
        wait_for_room(|| fs::create_dir_all(path.parent().expect("it is inside the folder")))?;
        Ok(path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After a commit it has another name. What cannot be removed now is swept at the next start.
        if self.is_rank_0 {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

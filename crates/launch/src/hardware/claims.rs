//! What the runs on one machine have claimed of its memory, in a folder that they share.
//!
//! A run allocates long after it has planned, so what is free says nothing of what another run is about to take. Each
//! process keeps a file locked for as long as it lives. A file with no lock is that of a run that has ended.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::budget::RankMemory;

/// Far longer than a plan takes. A process that was suspended while it planned holds up others for no longer.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
const LOCK_POLL: Duration = Duration::from_millis(10);
const EXTENSION: &str = "json";

/// One process's claims. A pool is one GPU's memory, or the main memory that some processes compete for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Claims {
    /// The run's name, which all its ranks share.
    pub run: String,
    /// The claims, by the name of their pool. Each is `None` while the run is starting, and has yet to take its share.
    pub pools: BTreeMap<String, Option<PoolClaim>>,
    /// What the run found for each of its ranks. Its shapes were chosen for that, so the other ranks take the same.
    pub available: Option<RankMemory>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PoolClaim {
    /// The most that the run will take.
    pub bytes: u64,
    /// The size of the pool as the run found it, for all runs together.
    pub pool_bytes: u64,
}

/// This process's file, which goes when this is dropped.
#[derive(Debug)]
pub struct ClaimsFile {
    folder: PathBuf,
    file: NamedTempFile,
}

impl ClaimsFile {
    /// Makes `claims` known to other runs.
    pub fn create(claims: &Claims) -> io::Result<Self> {
        let user = rustix::process::getuid().as_raw();
        let folder = std::env::temp_dir().join(format!("tidepool-runs-{user}"));
        if let Err(error) = DirBuilder::new().mode(0o700).create(&folder)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(io::Error::other(format!("cannot create {}: {error}", folder.display())));
        }
        if folder.symlink_metadata()?.uid() != user {
            return Err(io::Error::other(format!("{} belongs to another user", folder.display())));
        }
        // Others read only names with the extension, so they never find this file empty or unlocked.
        let draft = NamedTempFile::new_in(&folder)?;
        draft.as_file().lock()?;
        write(draft.as_file(), claims)?;
        let path = draft.path().with_extension(EXTENSION);
        let file = NamedTempFile::from_parts(draft.persist(&path)?, tempfile::TempPath::try_from_path(path)?);
        Ok(Self { folder, file })
    }

    /// Waits until no other run is taking its share. The next may begin when the result is dropped.
    pub fn wait_for_turn(&self) -> io::Result<File> {
        let folder = File::open(&self.folder)?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        while matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
            std::thread::sleep(LOCK_POLL);
        }
        Ok(folder)
    }

    /// Replaces its claims. Call it during the turn, when no other run reads them.
    pub fn update(&self, claims: &Claims) -> io::Result<()> {
        write(self.file.as_file(), claims)
    }

    /// The claims of every process that is alive, this one included.
    pub fn read_all(&self) -> io::Result<Vec<Claims>> {
        let paths = self.folder.read_dir()?.filter_map(|entry| Some(entry.ok()?.path()));
        let published = paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        Ok(published.filter_map(|path| read_if_alive(&path)).collect())
    }
}

fn write(file: &File, claims: &Claims) -> io::Result<()> {
    let text = serde_json::to_vec(claims)?;
    file.write_all_at(&text, 0)?;
    file.set_len(text.len() as u64)
}

fn read_if_alive(path: &Path) -> Option<Claims> {
    let file = File::open(path).ok()?;
    if file.try_lock().is_ok() {
        let _ = std::fs::remove_file(path);
        return None;
    }
    serde_json::from_reader(io::BufReader::new(file)).ok()
}

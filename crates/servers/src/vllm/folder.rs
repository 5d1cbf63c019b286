//! The folder through which weights go. It holds the last push, and the next while that is written.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tidepool_config::input_error;
use tidepool_rollout::updates::Probe;

/// The folder that holds the pushes. It exists from the first push until it is dropped.
pub(super) struct SharedFolder(PathBuf);

/// One push, whose files go when it is dropped.
pub(super) struct PushFolder {
    /// What a replica that holds it gives as its weight version. No other push, of any run, has the same.
    pub weight_version: String,
    pub path: PathBuf,
    pub probe: Option<Probe>,
}

impl SharedFolder {
    /// Takes over `path`, and removes what a process that was killed left there.
    pub fn claim(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        if path.to_str().is_none() {
            return Err(input_error!("{path:?} is not valid UTF-8, so vLLM cannot be sent there; use another folder"));
        }
        match fs::remove_dir_all(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(input_error!("cannot leave weights in {}: {error}", path.display()))
            }
            _ => Ok(Self(path)),
        }
    }

    /// The place of a push that has yet to be written.
    pub fn next(&self, version: u64) -> PushFolder {
        let weight_version = format!("{version}-{:016x}", RandomState::new().hash_one(version));
        PushFolder { path: self.0.join(&weight_version), weight_version, probe: None }
    }
}

impl Drop for SharedFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Drop for PushFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

//! The `vllm` section of a config, as an [`EngineConnector`].

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tidepool_checkpoint::Checksum;
use tidepool_config::{Vllm, setting_error};
use tidepool_rollout::updates::GenerationServer;

use super::engine::VllmServers;
use crate::connector::{EngineConnection, EngineConnector};
use crate::requirements::EngineRequirements;

/// Reaches the servers that a config lists under `vllm`.
pub struct VllmConnector(pub Vllm);

struct VllmConnection {
    servers: VllmServers,
    /// The setting `vllm.folder`.
    shared_folder: Option<PathBuf>,
}

impl EngineConnector for VllmConnector {
    fn connect(&self, requirements: &EngineRequirements<'_>) -> Result<Box<dyn EngineConnection>> {
        let Self(settings) = self;
        let api_key = settings.api_key_env.as_deref().map(read_api_key).transpose()?;
        if let Some(folder) = &settings.folder {
            require_writable(folder)?;
        }
        let servers = VllmServers::connect(settings, api_key.as_deref(), requirements)?;
        Ok(Box::new(VllmConnection { servers, shared_folder: settings.folder.clone() }))
    }
}

impl EngineConnection for VllmConnection {
    fn open(self: Box<Self>, run_folder: &Path) -> Result<Arc<dyn GenerationServer>> {
        // The folder is named after the run, so that runs can share a parent, and a resumed run clears what it left.
        let run_name = Checksum::of(run_folder.canonicalize()?.as_os_str().as_encoded_bytes());
        let parent = self.shared_folder.as_deref().unwrap_or(run_folder);
        let weights_folder = parent.join(format!("pushed-{run_name}"));
        Ok(Arc::new(self.servers.into_engine(&weights_folder)?))
    }
}

fn read_api_key(variable: &str) -> Result<String> {
    let key = std::env::var(variable).ok().filter(|key| !key.trim().is_empty());
    key.ok_or_else(|| setting_error!("vllm.api_key_env", "the variable {variable:?} holds no API key; set it"))
}

fn require_writable(folder: &Path) -> Result<()> {
    let written = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    written
        .map(drop)
        .map_err(|error| setting_error!("vllm.folder", "cannot write to {}: {error}; name another", folder.display()))
}

//! How `run`, `plan` and `preview` name a config.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use tidepool_config::{Config, Resume};

#[derive(Args)]
pub struct ConfigArgs {
    /// A RON config [default: that of the run being continued, or else the quick start, which teaches SmolLM2 to add]
    config: Option<PathBuf>,
    /// Change a setting, as in `--set policy.optimizer.lr=3e-6`; VALUE is RON or a bare string
    #[arg(long = "set", value_name = "PATH=VALUE")]
    overrides: Vec<String>,
    /// Start from no settings at all, as `tidepool.train` does for its keywords
    #[arg(long, hide = true, conflicts_with = "config")]
    no_config: bool,
}

impl ConfigArgs {
    /// The config of a run in the folder `out`, which branches from the checkpoint `from` if that is given.
    pub fn for_run(mut self, out: Option<&Path>, from: Option<&Path>) -> Result<Config> {
        if self.config.is_none() && !self.no_config {
            self.config = tidepool_launch::stored_config(out, from)?;
        }
        let mut config = self.load()?;
        if let Some(checkpoint) = from {
            config.run.checkpoint.resume = Resume::Branch(std::path::absolute(checkpoint)?);
        }
        Ok(config)
    }

    pub fn load(&self) -> Result<Config> {
        match &self.config {
            Some(path) => Config::from_file(path, &self.overrides),
            None if self.no_config => Config::from_text("<keywords>", "()", Path::new(""), &self.overrides),
            None => Config::quick_start(&self.overrides),
        }
    }
}

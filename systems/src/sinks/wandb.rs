//! Logs to Weights & Biases, through its own Python package.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use tidepool_checkpoint::{Checksum, replace_file};
use tidepool_config::{self as config, setting_error};
use tidepool_python::{Handler, Worker};

use super::{MetricSink, StepRecord};

const PATIENCE: Duration = Duration::from_secs(600);
const ID_FILE: &str = "wandb_id";

/// What a sink says of the run as a whole.
#[derive(Debug, Clone)]
pub struct RunCard {
    /// The run folder.
    pub folder: PathBuf,
    /// The run's name.
    pub name: String,
    /// Its tags.
    pub labels: Vec<String>,
    /// Its settings.
    pub config: Value,
}

/// The sink. A run folder keeps one id, so every launch adds to the same run.
pub struct Wandb {
    card: RunCard,
    settings: config::Wandb,
    worker: Option<Worker>,
}

impl Wandb {
    /// Fails unless the package is installed.
    pub fn check() -> Result<()> {
        Worker::start(Handler::Wandb, &json!({})).map(drop).map_err(|fault| setting_error!("log.wandb", "{fault}"))
    }

    /// Nothing happens until the first step.
    pub fn new(card: RunCard, settings: config::Wandb) -> Self {
        Self { card, settings, worker: None }
    }

    fn connect(&self) -> Result<Worker> {
        let (RunCard { folder, name, labels, config }, path) = (&self.card, self.card.folder.join(ID_FILE));
        if !path.exists() {
            let mut id = Checksum::default();
            id.add(format!("{:?} {folder:?} {}", SystemTime::now(), std::process::id()).as_bytes());
            let id = id.text();
            replace_file(&path, &id.as_bytes()[id.len() - 12..])?;
        }
        let config::Wandb { project, entity, group, offline, .. } = &self.settings;
        let arguments = json!({
            "id": std::fs::read_to_string(path)?.trim(), "dir": folder.to_str().context("the run folder's path is not UTF-8")?,
            "name": name, "tags": labels, "config": config, "project": project, "entity": entity, "group": group, "offline": offline,
        });
        let mut worker = Worker::start(Handler::Wandb, &json!({}))?;
        worker.call::<()>("open", &arguments, PATIENCE)?;
        Ok(worker)
    }
}

impl MetricSink for Wandb {
    fn record(&mut self, record: &StepRecord) -> Result<()> {
        let worker = self.worker.take().filter(Worker::is_alive).map_or_else(|| self.connect(), Ok)?;
        let metrics = Map::from_iter(
            record.metrics.iter().filter(|(_, value)| value.is_finite()).map(|(key, value)| (key.into(), value.into())),
        );
        Ok(self.worker.insert(worker).call(
            "record",
            &json!({"step": record.step, "metrics": metrics, "samples": record.samples}),
            PATIENCE,
        )?)
    }

    fn close(&mut self) -> Result<()> {
        Ok(self.worker.take().map_or(Ok(()), |mut worker| worker.call("close", &json!({}), PATIENCE))?)
    }
}

//! One commit of a model on the hub, read through the cache that Python's `huggingface_hub` also uses.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use hf_hub::{HFClient, HFClientBuilder, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use tidepool_config::input_error;

use super::download::{Patience, download, resolve_commit};
use super::hub_error::HubError;
use super::{CONFIG, stays_inside};
use crate::quote::quote;

/// How to reach the hub.
pub(super) struct HubSettings {
    /// Whatever is left unset here, hf-hub takes from `HF_ENDPOINT`, `HF_TOKEN`, `HF_HOME` and `HF_HUB_CACHE`.
    pub client: HFClientBuilder,
    pub offline: bool,
    pub patience: Patience,
}

impl HubSettings {
    /// Reads the variables that hf-hub itself ignores.
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default().trim().to_lowercase();
        let seconds = |name, default: u64| Duration::from_secs(variable(name).parse().unwrap_or(default).clamp(1, 600));
        Self {
            client: HFClientBuilder::new().retry_max_attempts(3),
            offline: matches!(variable("HF_HUB_OFFLINE").as_str(), "1" | "true" | "yes" | "on"),
            patience: Patience {
                answer: seconds("HF_HUB_ETAG_TIMEOUT", 15),
                // Xet reports progress in blocks of many megabytes, so a slow line looks idle for a long time.
                progress: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 120),
            },
        }
    }
}

enum Access {
    Online,
    /// `HF_HUB_OFFLINE` is set.
    Offline,
    /// The first request failed, so no other is tried.
    Failed(HubError),
}

/// A model on the hub, pinned to a commit.
pub(super) struct HubModel {
    id: String,
    /// The commit, once `open` has returned.
    pub revision: String,
    endpoint: String,
    repository: HFRepositorySync<RepoTypeModel>,
    patience: Patience,
    access: Access,
    /// Files that the hub said it lacks. The cache notes that too, but only for servers that name the commit in a 404.
    absent: Mutex<HashSet<String>>,
}

impl HubModel {
    /// Pins the commit that `revision` names: the hub's if it answers, and otherwise the cache's.
    pub fn open(id: &str, revision: &str, settings: HubSettings) -> Result<Self> {
        let client = connect("model", id, revision, settings.client)?;
        let endpoint = client.endpoint().to_owned();
        let branch_file = client.cache_dir().join(format!("models--{}/refs/{revision}", id.replace('/', "--")));
        let (owner, name) = hf_hub::split_id(id);
        let mut model = Self {
            id: id.into(),
            revision: revision.into(),
            endpoint,
            repository: HFClientSync::from_inner(client)?.model(owner, name),
            patience: settings.patience,
            access: if settings.offline { Access::Offline } else { Access::Online },
            absent: Mutex::default(),
        };

        let cached_commit = model.cached_commit();
        if settings.offline || cached_commit.as_deref() == Some(revision) {
            model.revision = cached_commit.unwrap_or(model.revision);
            return Ok(model);
        }
        match (resolve_commit(&model.repository, revision, model.patience), cached_commit) {
            (Ok(commit), cached_commit) => {
                let moved = commit != revision && cached_commit.as_ref() != Some(&commit);
                model.revision = commit;
                // hf-hub records where a branch points only when it downloads by branch, and we download by commit.
                if model.file(CONFIG)?.is_some() && moved {
                    remember(branch_file, &model.revision);
                }
            }
            (Err(error), Some(commit)) => {
                tracing::warn!("using the cached copy of {id}, because the request to the hub failed: {error}");
                model.revision = commit;
                model.access = Access::Failed(error);
            }
            (Err(error), None) => return Err(model.explain(&error, CONFIG)),
        }
        Ok(model)
    }

    /// The path of the file `name` in the cache, after downloading it if need be.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.cached(name) {
            Ok(path) => return Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            Err(_) => {}
        }
        if !matches!(self.access, Access::Online) || self.absent().contains(name) {
            return Ok(None);
        }
        match download(&self.repository, &self.revision, name, self.patience) {
            Ok(path) => Ok(Some(path)),
            Err(HubError::NoFile) => {
                self.absent().insert(name.into());
                Ok(None)
            }
            Err(error) => Err(self.explain(&error, name)),
        }
    }

    /// Whether the file `name` is known to exist. It is not downloaded.
    pub fn has(&self, name: &str) -> bool {
        let on_hub = || super::download::exists(&self.repository, &self.revision, name, self.patience);
        self.cached(name).is_ok() || matches!(self.access, Access::Online) && on_hub()
    }

    /// The names of the files directly in `folder`: the hub's if it answers, and otherwise the cache's.
    pub fn file_names_in(&self, folder: &str) -> Result<Vec<String>> {
        if matches!(self.access, Access::Online)
            && let Ok(files) = super::download::list_files(&self.repository, &self.revision, self.patience)
        {
            let names = files.iter().filter_map(|file| file.strip_prefix(folder)?.strip_prefix('/'));
            return Ok(names.filter(|name| !name.contains('/')).map(String::from).collect());
        }
        match self.cached(CONFIG) {
            Ok(config) => super::file_names_in(&config.with_file_name(folder)),
            Err(_) => Ok(Vec::new()),
        }
    }

    /// The error for a needed file that only the cache was asked for, or `None` if the hub was asked too.
    pub fn not_cached(&self, file: &str) -> Option<anyhow::Error> {
        match &self.access {
            Access::Online => None,
            Access::Offline => Some(input_error!(
                "{file} of the model {} is not in the cache, and HF_HUB_OFFLINE is set; \
                 unset it to download the model, or name a model folder",
                self.id
            )),
            Access::Failed(error) => Some(self.explain(error, file)),
        }
    }

    fn cached(&self, name: &str) -> Result<PathBuf, HFError> {
        self.repository.download_file().filename(name).revision(&self.revision).local_files_only(true).send()
    }

    /// The cache keeps each commit's files in a folder named after it.
    fn cached_commit(&self) -> Option<String> {
        Some(self.cached(CONFIG).ok()?.parent()?.file_name()?.to_str()?.to_owned())
    }

    fn absent(&self) -> MutexGuard<'_, HashSet<String>> {
        self.absent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn explain(&self, error: &HubError, file: &str) -> anyhow::Error {
        error.explain("model", &self.id, &self.revision, file, &self.endpoint)
    }
}

impl fmt::Debug for HubModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}@{}", self.id, self.revision)
    }
}

/// Checks the `id` and `revision` of a `kind` of repository. No request is made yet.
pub(super) fn connect(kind: &str, id: &str, revision: &str, client: HFClientBuilder) -> Result<HFClient> {
    if !is_hub_id(id) {
        let forms = if kind == "model" {
            "neither a folder nor a hub id such as `Qwen/Qwen3-0.6B`"
        } else {
            "not a hub id such as `openai/gsm8k`"
        };
        return Err(input_error!("the {kind} {} is {forms}; check the path or the id", quote(id)));
    }
    if !stays_inside(revision) {
        return Err(input_error!("the revision {} is not valid; name a branch, tag or commit", quote(revision)));
    }
    client.build().map_err(|error| match error {
        HFError::Url(error) => input_error!("HF_ENDPOINT is not a URL ({error}); correct it or unset it"),
        error => anyhow!(error).context("cannot set up a connection to the hub"),
    })
}

/// Lets a later offline run find a commit or its files. This run does not depend on it, so a read-only cache is no error.
pub(super) fn remember(file: PathBuf, text: &str) {
    let created = file.parent().map_or(Ok(()), std::fs::create_dir_all);
    if let Err(error) = created.and_then(|()| std::fs::write(&file, text)) {
        tracing::debug!("cannot write {}: {error}", file.display());
    }
}

/// Whether `id` has the form `name` or `owner/name`.
fn is_hub_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}

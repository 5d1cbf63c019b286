//! One commit of a model or a data set. A file counts as absent from it only if the hub has said so.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Result, anyhow};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeDataset, RepoTypeModel};
use tidepool_config::input_error;
use tidepool_quote::quote;

use super::HubSettings;
use super::cache::{Cache, Listing};
use super::error::HubError;
use super::request::{self, RepositoryKind};
use super::retry::Timeouts;
use crate::files::{CONFIG, stays_inside};

pub(crate) type ModelRepository = Repository<RepoTypeModel>;
pub(crate) type DataRepository = Repository<RepoTypeDataset>;

/// A repository on the hub, pinned to a commit.
pub(crate) struct Repository<K: RepositoryKind> {
    id: String,
    /// The branch, tag or commit that the user named.
    revision: String,
    /// What `revision` resolved to, once `open` has returned.
    commit: String,
    endpoint: String,
    client: HFRepositorySync<K>,
    cache: Cache,
    timeouts: Timeouts,
    listing: OnceLock<Listing>,
    /// Whether [`Self::listing`] has asked the hub, which it does only once.
    has_asked_for_listing: AtomicBool,
    /// Why the hub is out of use. Remembering it saves each later request from running into the same timeout.
    outage: Mutex<Option<HubError>>,
}

impl ModelRepository {
    /// Pins the commit that `revision` names: the hub's if it answers, and otherwise the cache's.
    pub fn open(id: &str, revision: &str, settings: HubSettings) -> Result<Self> {
        let mut model = Self::connect(id, revision, settings)?;
        let has_config = |commit: &String| model.cache.snapshot(commit).join(CONFIG).is_file();
        let cached_commit = model.cache.commit_of(revision).filter(has_config);
        let resolve = |timeouts| request::resolve_commit(&model.client, revision, timeouts);
        model.commit = model.pin(cached_commit.clone(), CONFIG, resolve)?;
        // hf-hub records where a branch points only when it downloads by branch, and we download by commit.
        let has_moved = model.commit != revision && cached_commit.as_ref() != Some(&model.commit);
        if has_moved && model.file(CONFIG)?.is_some() {
            model.cache.remember_ref(revision, &model.commit);
        }
        Ok(model)
    }

    /// Whether the file `name` is known to exist. It is not downloaded.
    pub fn has(&self, name: &str) -> bool {
        let on_hub = || request::exists(&self.client, &self.commit, name, self.timeouts.brief());
        self.cached(name).is_some() || (self.outage().is_none() && on_hub())
    }
}

impl DataRepository {
    /// Pins the commit that `revision` names: the hub's if it answers, and otherwise the cache's.
    pub fn open(id: &str, revision: &str, settings: HubSettings) -> Result<Self> {
        let mut data = Self::connect(id, revision, settings)?;
        let resolve = |timeouts| Ok(data.fetch_listing(revision, timeouts)?.commit.clone());
        data.commit = data.pin(data.cache.commit_of(revision), "the list of files", resolve)?;
        Ok(data)
    }

    /// Makes this commit the one that the revision names when the hub is out of use.
    ///
    /// It is called once the files are in the cache, so that a failed download leaves the earlier commit usable.
    pub fn remember_revision(&self) {
        if let Some(listing) = self.listing.get().filter(|_| self.revision != self.commit) {
            self.cache.remember_listing(&self.revision, listing);
        }
    }
}

impl<K: RepositoryKind> Repository<K> {
    /// Checks `id` and `revision`. No request is made yet.
    fn connect(id: &str, revision: &str, settings: HubSettings) -> Result<Self> {
        if !is_hub_id(id) {
            return Err(input_error!("the {} {} is {}; check the path or the id", K::NOUN, quote(id), K::NOT_AN_ID));
        }
        if !stays_inside(revision) {
            return Err(input_error!("the revision {} is not valid; name a branch, tag or commit", quote(revision)));
        }
        // hf-hub's own retries ignore `Retry-After`.
        let client = settings.client.retry_max_attempts(0).build().map_err(|error| match error {
            HFError::Url(error) => input_error!("HF_ENDPOINT is not a URL ({error}); correct it or unset it"),
            error => anyhow!(error).context("cannot set up a connection to the hub"),
        })?;
        let (owner, name) = hf_hub::split_id(id);
        Ok(Self {
            id: id.into(),
            revision: revision.into(),
            commit: revision.into(),
            endpoint: client.endpoint().into(),
            cache: Cache::new(client.cache_dir(), K::default().plural(), id),
            client: HFClientSync::from_inner(client)?.repository(K::default(), owner, name),
            timeouts: settings.timeouts,
            listing: OnceLock::new(),
            has_asked_for_listing: AtomicBool::new(false),
            outage: Mutex::new(settings.offline.then_some(HubError::Offline)),
        })
    }

    /// The commit to use. `resolve` asks the hub for it, by a request for what messages call `wanted`.
    fn pin(
        &self,
        cached_commit: Option<String>,
        wanted: &str,
        resolve: impl FnOnce(Timeouts) -> Result<String, HubError>,
    ) -> Result<String> {
        let Some(cached_commit) = cached_commit else {
            return self.ask(resolve).map_err(|error| self.explain(&error, wanted));
        };
        if cached_commit == self.revision || self.outage().is_some() {
            return Ok(cached_commit);
        }
        Ok(resolve(self.timeouts.brief()).unwrap_or_else(|error| {
            self.fall_back_on_cache(error);
            cached_commit
        }))
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The path of the file `name` in the cache, after downloading it if need be. `None` if the commit lacks it.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(known) = self.known(name) {
            return Ok(known);
        }
        if self.cache.was_not_found(&self.commit, name) {
            return Ok(self.dispensable_file(name));
        }
        self.ask(|timeouts| self.download(name, timeouts)).map_err(|error| self.explain(&error, name))
    }

    /// Like [`Self::file`], for a file that the run can do without. It is also `None` if the hub is out of use.
    pub fn dispensable_file(&self, name: &str) -> Option<PathBuf> {
        if let Some(known) = self.known(name) {
            return known;
        }
        if self.outage().is_some() {
            return None;
        }
        self.download(name, self.timeouts.brief()).unwrap_or_else(|error| {
            self.fall_back_on_cache(error);
            None
        })
    }

    /// All the files of the commit, or `None` if neither the cache nor the hub lists them.
    pub fn listing(&self) -> Option<&Listing> {
        if let Some(listing) = self.cached_listing() {
            return Some(listing);
        }
        if self.outage().is_some() || self.has_asked_for_listing.swap(true, Ordering::Relaxed) {
            return None;
        }
        match self.fetch_listing(&self.commit, self.timeouts) {
            Ok(listing) => return Some(listing),
            Err(error @ HubError::Silent(_)) => self.fall_back_on_cache(error),
            // A mirror may serve files and no listings, so this is no outage.
            Err(error) => tracing::warn!("cannot list the files of {} on the hub: {error}", self.id),
        }
        None
    }

    /// The paths of the files that are in the cache.
    pub fn downloaded_files(&self) -> Vec<String> {
        self.cache.downloaded_files(&self.commit)
    }

    /// What the cache says of the file `name`, if it says anything: its path, or `None` if the commit lacks it.
    fn known(&self, name: &str) -> Option<Option<PathBuf>> {
        if let Some(path) = self.cached(name) {
            return Some(Some(path));
        }
        let is_unlisted = self.cached_listing().is_some_and(|listing| !listing.has(name));
        (is_unlisted || self.cache.is_marked_absent(&self.commit, name)).then_some(None)
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.cache.snapshot(&self.commit).join(name)).filter(|path| path.is_file())
    }

    fn cached_listing(&self) -> Option<&Listing> {
        self.listing.get().or_else(|| {
            let listing = self.cache.listing(&self.commit)?;
            Some(self.listing.get_or_init(|| listing))
        })
    }

    fn fetch_listing(&self, revision: &str, timeouts: Timeouts) -> Result<&Listing, HubError> {
        let listing = request::list(&self.client, revision, timeouts)?;
        self.cache.remember_listing(&listing.commit, &listing);
        Ok(self.listing.get_or_init(|| listing))
    }

    fn download(&self, name: &str, timeouts: Timeouts) -> Result<Option<PathBuf>, HubError> {
        // If the cache cannot be locked, it cannot be written either, and the download says so.
        let _lock = self.cache.lock_downloads();
        match request::download(&self.client, &self.commit, name, timeouts) {
            Err(HubError::NoFile) => {
                self.cache.remember_not_found(&self.commit, name);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Makes a request that the run depends on. After a rate limit it is worth the wait, but not after an outage.
    fn ask<T>(&self, request: impl FnOnce(Timeouts) -> Result<T, HubError>) -> Result<T, HubError> {
        if let Some(outage) = self.outage().clone().filter(|outage| !outage.is_rate_limit()) {
            return Err(outage);
        }
        let outcome = request(self.timeouts);
        *self.outage() = outcome.as_ref().err().cloned();
        outcome
    }

    fn fall_back_on_cache(&self, error: HubError) {
        tracing::warn!("using the cached copy of {}, because the request to the hub failed: {error}", self.id);
        *self.outage() = Some(error);
    }

    fn explain(&self, error: &HubError, file: &str) -> anyhow::Error {
        let explanation = error.explain(K::NOUN, &self.id, &self.revision, file, &self.endpoint);
        let may_be_whole = self.cached(CONFIG).is_some() && self.cached_listing().is_none();
        if !(may_be_whole && error.is_outage()) {
            return explanation;
        }
        let snapshot = self.cache.snapshot(&self.commit);
        explanation.context(format!(
            "the cache does not say whether {} has {file} (if it has none, you can name the folder {})",
            self.id,
            snapshot.display()
        ))
    }

    /// The last failure to reach the hub. It is valid at every moment, so a panic elsewhere does not spoil it.
    fn outage(&self) -> MutexGuard<'_, Option<HubError>> {
        self.outage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<K: RepositoryKind> fmt::Debug for Repository<K> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}@{}", self.id, self.commit)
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

//! Requests to the hub. hf-hub has no timeouts, so each runs on a thread that is abandoned when it stops advancing.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Instant;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoSibling;
use hf_hub::{HFError, HFRepositorySync, HFResult, RepoType, RepoTypeDataset, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use super::cache::Listing;
use super::error::HubError;
use super::retry::{Timeouts, with_retries};
use crate::files::{CONFIG, stays_inside};

/// Smaller files arrive too soon to be worth announcing.
const ANNOUNCED_BYTES: u64 = 10 << 20;

type ModelClient = HFRepositorySync<RepoTypeModel>;

/// What differs between models and data sets.
pub(crate) trait RepositoryKind: RepoType {
    /// What messages call one.
    const NOUN: &str;
    /// What messages say of a malformed id.
    const NOT_AN_ID: &str;

    fn describe(client: &HFRepositorySync<Self>, revision: &str) -> HFResult<RevisionInfo>;
}

/// The hub's answer about a revision. A mirror may leave out any part.
pub(crate) struct RevisionInfo {
    commit: Option<String>,
    files: Option<Vec<RepoSibling>>,
    card: Option<Value>,
}

impl RepositoryKind for RepoTypeModel {
    const NOUN: &str = "model";
    const NOT_AN_ID: &str = "neither a folder nor a hub id such as `Qwen/Qwen3-0.6B`";

    fn describe(client: &HFRepositorySync<Self>, revision: &str) -> HFResult<RevisionInfo> {
        let info = client.info().revision(revision).send()?;
        Ok(RevisionInfo { commit: info.sha, files: info.siblings, card: None })
    }
}

impl RepositoryKind for RepoTypeDataset {
    const NOUN: &str = "data set";
    const NOT_AN_ID: &str = "not a hub id such as `openai/gsm8k`";

    fn describe(client: &HFRepositorySync<Self>, revision: &str) -> HFResult<RevisionInfo> {
        let info = client.info().revision(revision).send()?;
        Ok(RevisionInfo { commit: info.sha, files: info.siblings, card: info.card_data })
    }
}

/// Asks which commit `revision` names.
pub(super) fn resolve_commit(client: &ModelClient, revision: &str, timeouts: Timeouts) -> Result<String, HubError> {
    match commit_of(client, revision, CONFIG, timeouts) {
        // That request follows redirects, and the storage that a mirror redirects to need not name the commit.
        Err(HubError::Malformed(_)) => {
            let config = download(client, revision, CONFIG, timeouts)?;
            let commit = config.parent().and_then(Path::file_name).unwrap_or_default();
            Ok(commit.to_string_lossy().into_owned())
        }
        result => result,
    }
}

/// Whether the hub says that it has the file `name`.
pub(super) fn exists(client: &ModelClient, revision: &str, name: &str, timeouts: Timeouts) -> bool {
    matches!(commit_of(client, revision, name, timeouts), Ok(_) | Err(HubError::Malformed(_)))
}

fn commit_of(client: &ModelClient, revision: &str, name: &str, timeouts: Timeouts) -> Result<String, HubError> {
    with_retries(timeouts, || {
        let client = client.clone();
        let revision = revision.to_owned();
        let file = name.to_owned();
        let request = move |_| client.get_file_metadata().filepath(file).revision(&revision).send();
        Ok(watch(name, timeouts, request)?.0.commit_hash)
    })
}

/// Asks for the commit that `revision` names, and for its files.
pub(super) fn list<K: RepositoryKind>(
    client: &HFRepositorySync<K>,
    revision: &str,
    timeouts: Timeouts,
) -> Result<Listing, HubError> {
    let outcome = with_retries(timeouts, || {
        let client = client.clone();
        let revision = revision.to_owned();
        watch("", timeouts, move |_| K::describe(&client, &revision))
    });
    let description = match outcome {
        // hf-hub takes any 404 here for a missing revision, and every repository has this one.
        Err(HubError::UnknownRevision) if revision == "main" => return Err(HubError::UnknownOrPrivate),
        outcome => outcome?.0,
    };
    let files = description.files.ok_or_else(|| HubError::Malformed("its answer lists no files".into()))?;
    Ok(Listing {
        commit: description.commit.filter(|commit| stays_inside(commit)).unwrap_or_else(|| revision.into()),
        files: files.into_iter().map(|file| file.rfilename).filter(|file| stays_inside(file)).collect(),
        subsets: description.card.map(|card| card["configs"].as_array().cloned().unwrap_or_default()),
    })
}

/// Downloads the file `name` into the cache.
pub(super) fn download(
    client: &HFRepositorySync<impl RepoType>,
    revision: &str,
    name: &str,
    timeouts: Timeouts,
) -> Result<PathBuf, HubError> {
    with_retries(timeouts, || download_once(client, revision, name, timeouts))
}

fn download_once(
    client: &HFRepositorySync<impl RepoType>,
    revision: &str,
    name: &str,
    timeouts: Timeouts,
) -> Result<PathBuf, HubError> {
    let label = format!("{name} of {}", client.repo_path());
    let request = {
        let client = client.clone();
        let revision = revision.to_owned();
        let name = name.to_owned();
        move |reporter: Reporter<PathBuf>| {
            client.download_file().filename(name).revision(revision).progress(reporter).send()
        }
    };
    let (path, expected_bytes) = watch(&label, timeouts, request)?;
    let bytes = path.metadata().map_err(HFError::Io)?.len();
    if expected_bytes == 0 || bytes == expected_bytes {
        return Ok(path);
    }

    // hf-hub caches whatever body comes back, even an error page, and does not tell its status.
    path.canonicalize().and_then(std::fs::remove_file).map_err(HFError::Io)?;
    match fetch_first_byte(client, revision, name, timeouts) {
        Err(error) if error.is_rate_limit() => Err(error),
        _ => Err(HubError::Unreachable(format!("it sent {bytes} bytes instead of {expected_bytes}"))),
    }
}

/// Unlike a download into the cache, this request fails with the status that the hub gave.
fn fetch_first_byte(
    client: &HFRepositorySync<impl RepoType>,
    revision: &str,
    name: &str,
    timeouts: Timeouts,
) -> Result<(), HubError> {
    let client = client.clone();
    let revision = revision.to_owned();
    let name = name.to_owned();
    let request = move |_| client.download_file_to_bytes().filename(name).revision(revision).range(0..1).send();
    watch("", timeouts, request).map(drop)
}

enum Report<T> {
    Started { total_bytes: u64 },
    Reached { bytes: u64 },
    Finished(HFResult<T>),
}

struct Reporter<T>(Sender<Report<T>>);

impl<T: Send> ProgressHandler for Reporter<T> {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let report = match event {
            DownloadEvent::Start { total_bytes, .. } => Report::Started { total_bytes: *total_bytes },
            DownloadEvent::AggregateProgress { bytes_completed, .. } => Report::Reached { bytes: *bytes_completed },
            DownloadEvent::Progress { files } => {
                Report::Reached { bytes: files.iter().map(|file| file.bytes_completed).sum() }
            }
            DownloadEvent::Complete => return,
        };
        // The watcher may have given up.
        self.0.send(report).ok();
    }
}

/// Runs `request` for as long as it advances. Returns its result and the size that the hub announced, 0 if none.
fn watch<T: Send + 'static>(
    label: &str,
    timeouts: Timeouts,
    request: impl FnOnce(Reporter<T>) -> HFResult<T> + Send + 'static,
) -> Result<(T, u64), HubError> {
    let (sender, reports) = mpsc::channel();
    let work = move || sender.send(Report::Finished(request(Reporter(sender.clone())))).ok();
    std::thread::Builder::new().name("hub-request".into()).spawn(work).map_err(HFError::Io)?;

    let mut bar = ProgressBar::hidden();
    let mut announced_bytes = 0;
    let mut allowed_silence = timeouts.answer;
    let mut last_advance = Instant::now();
    loop {
        match reports.recv_timeout(allowed_silence.saturating_sub(last_advance.elapsed())) {
            Ok(Report::Started { total_bytes }) => {
                bar = announce(label, total_bytes);
                announced_bytes = total_bytes;
                allowed_silence = timeouts.progress;
                last_advance = Instant::now();
            }
            Ok(Report::Reached { bytes }) if bytes > bar.position() => {
                bar.set_position(bytes);
                last_advance = Instant::now();
            }
            // Xet reports on a timer, even when nothing has arrived.
            Ok(Report::Reached { .. }) => {}
            Ok(Report::Finished(result)) => return Ok((result?, announced_bytes)),
            Err(RecvTimeoutError::Timeout) => return Err(HubError::Silent(allowed_silence)),
            Err(RecvTimeoutError::Disconnected) => return Err(HubError::Unreachable("the request broke off".into())),
        }
    }
}

fn announce(label: &str, total_bytes: u64) -> ProgressBar {
    if total_bytes < ANNOUNCED_BYTES {
        return ProgressBar::hidden();
    }
    if !std::io::stderr().is_terminal() {
        tracing::info!("downloading {label} ({})", HumanBytes(total_bytes));
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("downloading {msg} {wide_bar} {bytes}/{total_bytes} {eta}")
        .expect("the template is valid");
    ProgressBar::new(total_bytes).with_style(style).with_message(label.to_owned()).with_finish(ProgressFinish::AndClear)
}

//! Requests to the hub. hf-hub has no timeouts, so each runs on a thread that is abandoned when it stops advancing.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::DatasetInfo;
use hf_hub::{HFError, HFRepositorySync, HFResult, RepoType, RepoTypeDataset, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::CONFIG;
use super::hub_error::HubError;

/// Smaller files arrive too soon to be worth announcing.
const ANNOUNCED_BYTES: u64 = 10 << 20;

type Repository = HFRepositorySync<RepoTypeModel>;

/// How long the hub may stay silent.
#[derive(Debug, Clone, Copy)]
pub(super) struct Patience {
    /// Before it first answers.
    pub answer: Duration,
    /// In the middle of a file.
    pub progress: Duration,
}

/// Asks which commit `revision` names.
pub(super) fn resolve_commit(repository: &Repository, revision: &str, patience: Patience) -> Result<String, HubError> {
    match commit_of(repository, revision, CONFIG, patience) {
        // That request follows redirects, and the storage that a mirror redirects to need not name the commit.
        Err(HubError::Malformed(_)) => {
            let config = download(repository, revision, CONFIG, patience)?;
            let commit = config.parent().and_then(Path::file_name).unwrap_or_default();
            Ok(commit.to_string_lossy().into_owned())
        }
        result => result,
    }
}

/// Whether the hub says that it has the file `name`.
pub(super) fn exists(repository: &Repository, revision: &str, name: &str, patience: Patience) -> bool {
    matches!(commit_of(repository, revision, name, patience), Ok(_) | Err(HubError::Malformed(_)))
}

fn commit_of(repository: &Repository, revision: &str, name: &str, patience: Patience) -> Result<String, HubError> {
    let (repository, revision, file) = (repository.clone(), revision.to_owned(), name.to_owned());
    let request = move |_| repository.get_file_metadata().filepath(file).revision(&revision).send();
    Ok(watch(name, patience, request)?.0.commit_hash)
}

/// Asks for the paths of a model's files.
pub(super) fn list_files(repository: &Repository, revision: &str, patience: Patience) -> Result<Vec<String>, HubError> {
    let repository = repository.clone();
    let revision = revision.to_owned();
    let (info, _) = watch("", patience, move |_| repository.info().revision(revision).send())?;
    Ok(info.siblings.into_iter().flatten().map(|file| file.rfilename).collect())
}

/// Asks for a data set's commit, files and card.
pub(super) fn describe(
    repository: &HFRepositorySync<RepoTypeDataset>,
    revision: &str,
    patience: Patience,
) -> Result<DatasetInfo, HubError> {
    let (repository, name) = (repository.clone(), revision.to_owned());
    match watch("", patience, move |_| repository.info().revision(name).send()) {
        // hf-hub takes any 404 here for a missing revision, and every data set has this one.
        Err(HubError::UnknownRevision) if revision == "main" => Err(HubError::UnknownOrPrivate),
        outcome => Ok(outcome?.0),
    }
}

/// Downloads the file `name` into the cache.
pub(super) fn download(
    repository: &HFRepositorySync<impl RepoType>,
    revision: &str,
    name: &str,
    patience: Patience,
) -> Result<PathBuf, HubError> {
    let label = format!("{name} of {}", repository.repo_path());
    let (repository, revision, file) = (repository.clone(), revision.to_owned(), name.to_owned());
    let request = move |reporter: Reporter<PathBuf>| {
        repository.download_file().filename(file).revision(revision).progress(reporter).send()
    };
    let (path, expected_bytes) = watch(&label, patience, request)?;

    // hf-hub caches whatever body comes back, even an error page.
    let bytes = path.metadata().map_err(HFError::Io)?.len();
    if expected_bytes != 0 && bytes != expected_bytes {
        path.canonicalize().and_then(std::fs::remove_file).map_err(HFError::Io)?;
        return Err(HubError::Unreachable(format!("it sent {bytes} bytes instead of {expected_bytes}")));
    }
    Ok(path)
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
    patience: Patience,
    request: impl FnOnce(Reporter<T>) -> HFResult<T> + Send + 'static,
) -> Result<(T, u64), HubError> {
    let (sender, reports) = mpsc::channel();
    let work = move || sender.send(Report::Finished(request(Reporter(sender.clone())))).ok();
    std::thread::Builder::new().name("hub-request".into()).spawn(work).map_err(HFError::Io)?;

    let mut bar = ProgressBar::hidden();
    let mut announced_bytes = 0;
    let mut allowed_silence = patience.answer;
    let mut last_advance = Instant::now();
    loop {
        match reports.recv_timeout(allowed_silence.saturating_sub(last_advance.elapsed())) {
            Ok(Report::Started { total_bytes }) => {
                bar = announce(label, total_bytes);
                announced_bytes = total_bytes;
                allowed_silence = patience.progress;
                last_advance = Instant::now();
            }
            Ok(Report::Reached { bytes }) if bytes > bar.position() => {
                bar.set_position(bytes);
                last_advance = Instant::now();
            }
            // Xet reports on a timer, even when nothing has arrived.
            Ok(Report::Reached { .. }) => {}
            Ok(Report::Finished(result)) => return Ok((result?, announced_bytes)),
            Err(RecvTimeoutError::Timeout) => {
                return Err(HubError::Unreachable(format!("it sent nothing for {allowed_silence:?}")));
            }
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

//! What the cache knows of one repository. The layout is `huggingface_hub`'s, with our own notes under `.tidepool/`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::retry::lock;
use crate::files::stays_inside;

/// All the files of one commit, as the hub listed them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub commit: String,
    pub files: Vec<String>,
    /// The `configs` of a data set's card, if the hub sent the card along.
    pub subsets: Option<Vec<Value>>,
}

impl Listing {
    pub fn has(&self, name: &str) -> bool {
        let name = name.trim_start_matches("./");
        self.files.iter().any(|file| file == name)
    }
}

/// The listing that `hf download` keeps.
#[derive(Deserialize)]
struct Tree {
    files: BTreeMap<String, IgnoredAny>,
}

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    /// `kind` is `models` or `datasets`.
    pub fn new(root: &Path, kind: &str, id: &str) -> Self {
        let name = format!("{kind}--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    /// The commit that `revision` named when it was last looked up.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if self.snapshot(revision).is_dir() && is_commit(revision) {
            return Some(revision.into());
        }
        let ref_file = self.ref_file(revision);
        let by_ref = fs::read_to_string(&ref_file).ok().map(|commit| commit.trim().to_owned());
        let by_listing = self.own_listing(revision).map(|listing| listing.commit);
        let modified = |file: &Path| file.metadata().and_then(|metadata| metadata.modified()).ok();
        let is_ref_newer = modified(&ref_file) > modified(&self.listing_file(revision));
        let commit = if is_ref_newer { by_ref.or(by_listing) } else { by_listing.or(by_ref) };
        commit.filter(|commit| stays_inside(commit))
    }

    /// The folder of the files of `commit` that have been downloaded.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The paths of the files in [`Self::snapshot`], relative to it.
    pub fn downloaded_files(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let mut files = Vec::new();
        let mut folders = vec![snapshot.clone()];
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let path = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path);
                } else {
                    files.extend(path.strip_prefix(&snapshot).ok().and_then(Path::to_str).map(String::from));
                }
            }
        }
        files
    }

    /// The listing of `commit`, if we or `hf download` have kept one.
    pub fn listing(&self, commit: &str) -> Option<Listing> {
        let mut listing = self.own_listing(commit).or_else(|| {
            let tree: Tree = read_json(&self.folder.join("trees").join(format!("{commit}.json")))?;
            Some(Listing { commit: commit.into(), files: tree.files.into_keys().collect(), subsets: None })
        })?;
        listing.files.retain(|file| stays_inside(file));
        Some(listing)
    }

    /// Whether the hub has said that `commit` lacks `file`, in an answer that named the commit.
    pub fn is_marked_absent(&self, commit: &str, file: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(file).is_file()
    }

    /// Whether any request of ours for `file` got a 404. A mirror's 404 often names no commit, and may not be final.
    pub fn was_not_found(&self, commit: &str, file: &str) -> bool {
        self.not_found_file(commit, file).is_file()
    }

    pub fn remember_not_found(&self, commit: &str, file: &str) {
        remember(&self.not_found_file(commit, file), b"");
    }

    /// Notes that the branch or tag `revision` points to `commit`, where `huggingface_hub` looks for that.
    pub fn remember_ref(&self, revision: &str, commit: &str) {
        remember(&self.ref_file(revision), commit.as_bytes());
    }

    /// Keeps `listing` as that of `revision`, which is its commit or a name for it.
    pub fn remember_listing(&self, revision: &str, listing: &Listing) {
        if let Ok(text) = serde_json::to_vec(listing) {
            remember(&self.listing_file(revision), &text);
        }
    }

    /// Waits until no other Tidepool process downloads from this repository, and keeps them out while the result lives.
    ///
    /// hf-hub's own lock is not enough: a process that has waited for it downloads the file a second time.
    pub fn lock_downloads(&self) -> std::io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        lock(&self.locks.join("tidepool.lock"))
    }

    fn own_listing(&self, revision: &str) -> Option<Listing> {
        read_json(&self.listing_file(revision))
    }

    fn ref_file(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn listing_file(&self, revision: &str) -> PathBuf {
        self.folder.join(".tidepool").join(revision)
    }

    fn not_found_file(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".tidepool/.not_found").join(commit).join(file)
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn read_json<T: serde::de::DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}

/// Writes a note for later runs. This run does not depend on it, so a read-only cache is no error.
fn remember(file: &Path, content: &[u8]) {
    // Other processes may be reading or writing the same note, and must never see half of it.
    let partial = file.with_added_extension(format!("{}.partial", std::process::id()));
    let written = file
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(&partial, content))
        .and_then(|()| fs::rename(&partial, file));
    if let Err(error) = written {
        tracing::debug!("cannot write {}: {error}", file.display());
    }
}

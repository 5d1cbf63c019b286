//! Remembers verdicts in the user's cache folder. If that cannot be written, every run checks again.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use tidepool_torch::{Gpu, libraries};

use super::verdict::{Report, Scope, Verdict};
use crate::cuda::nvrtc_version;

/// The verdicts of one scope, for one kind of card, driver and build.
pub(super) struct VerdictCache {
    scope: Scope,
    /// The file is locked while it is open, so that of several ranks only the first runs the check.
    file: Option<(PathBuf, File)>,
}

impl VerdictCache {
    pub fn open(gpu: &Gpu, scope: Scope) -> Self {
        let file =
            open_locked(gpu, scope).inspect_err(|error| tracing::debug!("kernel checks are not remembered: {error}"));
        Self { scope, file: file.ok() }
    }

    /// The last report, if it is whole and left nothing untested.
    pub fn load(&self) -> Option<Report> {
        let (path, _) = self.file.as_ref()?;
        let report: Report = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let is_settled = |kernel| report.0.get(kernel).is_some_and(|verdict| !matches!(verdict, Verdict::Untested(_)));
        self.scope.kernels().iter().all(is_settled).then_some(report)
    }

    /// Stores `report`, and hands it back.
    pub fn store(&self, report: Report) -> Report {
        if let Some((path, _)) = &self.file
            && let Ok(text) = serde_json::to_string_pretty(&report)
            && let Err(error) = fs::write(path, text)
        {
            tracing::debug!("cannot write {}: {error}", path.display());
        }
        report
    }
}

fn open_locked(gpu: &Gpu, scope: Scope) -> io::Result<(PathBuf, File)> {
    let named = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let cache = named.or_else(|| Some(std::env::home_dir()?.join(".cache"))).ok_or(io::ErrorKind::NotFound)?;
    let folder = cache.join("tidepool/kernel-checks");
    fs::create_dir_all(&folder)?;

    let hash = twox_hash::XxHash3_128::oneshot(identity(gpu, scope)?.as_bytes());
    let path = folder.join(format!("{hash:032x}.json"));
    let file = File::options().create(true).append(true).open(&path)?;
    file.lock()?;
    Ok((path, file))
}

/// The cache's key: everything that could change a verdict.
fn identity(gpu: &Gpu, scope: Scope) -> io::Result<String> {
    let program = fs::metadata(super::child::OWN_PROGRAM)?;
    let build = (program.len(), program.modified()?);
    // The driver's own number, as in 580.65, is known only to its kernel module.
    let driver = fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    Ok(format!("{:?}", (&gpu.name, gpu.has_bf16, driver, libraries(), nvrtc_version(), build, scope)))
}

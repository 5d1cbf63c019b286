//! The folder that a run writes to. One process has it at a time.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bevy_app::{App, Plugin};
use tidepool_checkpoint::{CONFIG, Checkpoint, Fingerprints, INPUTS, Store, replace_file};
use tidepool_config::{Config, Run, input_error};

pub const METRICS: &str = "metrics.jsonl";
pub const ROLLOUTS: &str = "rollouts.jsonl";
pub const MODEL: &str = "model";
/// The folder with the trained tensors of the reference model, if the run did not start with those.
pub const REFERENCE: &str = "reference";
/// The file with the last step's number, written once the run has ended with it.
pub const FINISHED: &str = "finished";
/// The file with the last saved step's number, written once the user's own code has stopped the run.
pub const CODE_FAILED: &str = "code_failed";
const LOCK: &str = ".lock";

/// A folder that this process holds. The kernel releases it however the process ends.
#[derive(Debug)]
pub struct RunFolder {
    pub path: PathBuf,
    /// The locked file. `None` on the other ranks, for which rank 0 holds it.
    lock: Option<File>,
}

/// What a folder says of the run that it holds.
pub struct EarlierRun {
    pub folder: RunFolder,
    pub run: Run,
    pub fingerprints: Fingerprints,
    pub finished_at: Option<u64>,
    pub code_failed_after: Option<u64>,
}

impl EarlierRun {
    /// Locks the folder at `path` and reads its run. `None` if it holds none, and a new run may go there.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        if let Some(file) = path.ancestors().find(|path| path.exists() && !path.is_dir()) {
            return Err(input_error!(
                "{} is a file, so the run cannot go there; give `--out` a folder",
                file.display()
            ));
        }
        // A checkpoint has a config and inputs too, and writing a run's over them would damage it.
        if Checkpoint::is_at(path) {
            return Err(input_error!(
                "{} is a checkpoint; start from it with `--from`, and give `--out` another folder",
                path.display()
            ));
        }
        if !holds_run(path) {
            return require_unused(path).map(|()| None);
        }
        let folder = RunFolder::lock(path)?;
        let unreadable = |name: &str, error: String| input_error!("cannot read {}: {error}", path.join(name).display());
        let read = |name| fs::read_to_string(path.join(name)).map_err(|error| unreadable(name, error.to_string()));
        let fingerprints =
            serde_json::from_str(&read(INPUTS)?).map_err(|error| unreadable(INPUTS, error.to_string()))?;
        let finished_at = if path.join(FINISHED).exists() {
            Some(read(FINISHED)?.trim().parse::<u64>().map_err(|error| unreadable(FINISHED, error.to_string()))?)
        } else {
            None
        };
        let code_failed_after = read(CODE_FAILED).ok().and_then(|text| text.trim().parse().ok());
        Ok(Some(Self {
            run: Config::from_file(&path.join(CONFIG), &[])?.run,
            folder,
            fingerprints,
            finished_at,
            code_failed_after,
        }))
    }

    /// Removes the checkpoints and logs of a run that has trained no step, so that another can take its folder.
    ///
    /// If it had finished, its logs hold the evaluation that it was run for, so they are kept under other names.
    pub fn discard(&self) -> Result<()> {
        let path = &self.folder.path;
        let store = Store::of(path);
        store.steps()?.into_iter().try_for_each(|step| store.remove(step))?;
        let remove = || {
            if self.run.policy.reference.is_some() && path.join(REFERENCE).exists() {
                fs::remove_dir_all(path.join(REFERENCE))?;
            }
            if self.finished_at.is_some() {
                for log in [METRICS, ROLLOUTS].into_iter().filter(|log| path.join(log).exists()) {
                    set_aside(path, log, &format!("earlier_{log}"))?;
                }
            }
            let files = [METRICS, ROLLOUTS, CODE_FAILED].map(|name| path.join(name));
            files.iter().filter(|file| file.exists()).try_for_each(fs::remove_file)
        };
        remove().with_context(|| format!("cannot clear {}", path.display()))
    }

    /// Clears the way for the run to go on. Any model that is there is kept, under another name.
    pub fn reopen(self) -> Result<RunFolder> {
        let path = &self.folder.path;
        let model = self.folder.path.join(MODEL);
        Store::of(path).sweep()?;
        let clear = || {
            if model.symlink_metadata().is_ok() {
                let stem = self.finished_at.map_or(format!("{MODEL}_earlier"), |step| format!("{MODEL}_step_{step}"));
                set_aside(path, MODEL, &stem)?;
            }
            if self.finished_at.is_some() {
                fs::remove_file(path.join(FINISHED))?;
            }
            let half_written = model.with_added_extension("partial");
            if half_written.exists() { fs::remove_dir_all(half_written) } else { Ok(()) }
        };
        clear().with_context(|| format!("cannot move the earlier model in {}", path.display()))?;
        Ok(self.folder)
    }
}

/// Renames `name` in `folder` to `new_name`, with a number after it if that is taken.
fn set_aside(folder: &Path, name: &str, new_name: &str) -> std::io::Result<()> {
    let mut candidates = [new_name.to_owned()].into_iter().chain((2..).map(|number| format!("{new_name}.{number}")));
    let free = candidates.find(|one| folder.join(one).symlink_metadata().is_err()).expect("the names do not run out");
    fs::rename(folder.join(name), folder.join(&free))?;
    tracing::info!("the earlier {name} is now {free:?}");
    Ok(())
}

/// Whether Tidepool has started a run in `path`. A `config.ron` alone may be the user's own.
pub fn holds_run(path: &Path) -> bool {
    [CONFIG, INPUTS].iter().all(|name| path.join(name).exists())
}

/// Whether both exist, and lead to the same file or folder.
pub fn is_same_path(first: &Path, second: &Path) -> bool {
    first.canonicalize().is_ok_and(|first| second.canonicalize().is_ok_and(|second| first == second))
}

fn require_unused(path: &Path) -> Result<()> {
    let names = [CONFIG, METRICS, ROLLOUTS, MODEL, "model.partial", FINISHED, "checkpoints", "inspect", REFERENCE];
    // A process that was killed as it made the folder leaves the lock and the inputs, but no config.
    let foreign_inputs = (!path.join(LOCK).exists()).then_some(INPUTS);
    match names.into_iter().chain(foreign_inputs).find(|name| path.join(name).symlink_metadata().is_ok()) {
        Some(name) => Err(input_error!(
            "{} already has a `{name}` that the run would overwrite; give `--out` a new folder",
            path.display()
        )),
        None => Ok(()),
    }
}

impl RunFolder {
    /// Creates `requested`, or else the first free one of `runs/1`, `runs/2` and so on.
    pub fn create(requested: Option<&Path>) -> Result<Self> {
        let parent = requested.unwrap_or("runs".as_ref());
        let path = fs::create_dir_all(parent)
            .and_then(|()| requested.map_or_else(|| first_free(parent), |path| Ok(path.into())))
            .map_err(|error| {
                input_error!("cannot create {}: {error}; give `--out` another folder", parent.display())
            })?;
        let folder = Self::lock(&path)?;
        // Another process may have used it since it was checked.
        require_unused(&path).map(|()| folder)
    }

    /// The folder that rank 0 holds, once this rank sees it too. A network file system may take a while to show it.
    pub fn shared(path: &Path, patience: Duration) -> Result<Self> {
        let started = Instant::now();
        while !holds_run(path) {
            if started.elapsed() > patience {
                return Err(input_error!(
                    "{} is not there; give `--out` a folder that every machine shares",
                    path.display()
                ));
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(Self { path: path.into(), lock: None })
    }

    /// Writes the files that say what the run is. They come last in set-up, and the config last of them.
    ///
    /// Secrets are masked, but for those that the folder's own config already holds when it is `config_file`, the
    /// one that `run` was loaded from. That file may be their only copy.
    pub fn describe(&self, run: &Run, fingerprints: &Fingerprints, config_file: Option<&Path>) -> Result<()> {
        let own_config = self.path.join(CONFIG);
        let mut stored = run.masked();
        if run.has_secrets() && config_file.is_some_and(|file| is_same_path(file, &own_config)) {
            stored.restore_secrets(&Config::from_file(&own_config, &[])?.run);
        }
        let write = |name: &str, contents: &[u8]| {
            let path = self.path.join(name);
            replace_file(&path, contents).with_context(|| format!("cannot write {}", path.display()))
        };
        write(INPUTS, &serde_json::to_vec_pretty(fingerprints)?)?;
        write(CONFIG, stored.to_ron_with_secrets()?.as_bytes())
    }

    fn lock(path: &Path) -> Result<Self> {
        let lock = File::options().create(true).append(true).open(path.join(LOCK));
        let lock = lock.map_err(|error| {
            input_error!("cannot write in {}: {error}; give `--out` another folder", path.display())
        })?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(input_error!(
                    "another process is running in {}; stop it, or give `--out` another folder",
                    path.display()
                ));
            }
            // Some cluster file systems are mounted without locks.
            Err(TryLockError::Error(error)) => {
                tracing::warn!("cannot lock the run folder ({error}), so a second process would not be kept out of it");
            }
        }
        Ok(Self { path: path.into(), lock: Some(lock) })
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // Closing would not do, while a child process that has just been forked has the file too.
        let _ = self.lock.as_ref().map(File::unlock);
    }
}

/// Holds the folder for as long as the app exists.
pub struct HoldFolderPlugin(#[expect(dead_code, reason = "it is only held")] pub std::sync::Arc<RunFolder>);

impl Plugin for HoldFolderPlugin {
    fn build(&self, _: &mut App) {}
}

fn first_free(parent: &Path) -> std::io::Result<PathBuf> {
    let mut number = 1;
    loop {
        let folder = parent.join(number.to_string());
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            outcome => return outcome.map(|()| folder),
        }
    }
}

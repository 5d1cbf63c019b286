//! The runs that the dashboard shows, and what it remembers of their logs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::RunFiles;
use crate::curves::Curves;
use crate::rollouts::{Completion, LoggedStep, RolloutLog};

pub(super) struct Runs {
    /// Each is a run, or holds some.
    roots: Vec<PathBuf>,
    /// By the run's name.
    curves: Mutex<HashMap<String, Curves>>,
    /// The completions that were last asked for. Searching, sorting and paging them then reads nothing.
    completions: Mutex<Option<(CompletionsKey, Arc<[Completion]>)>>,
}

#[derive(PartialEq)]
struct CompletionsKey {
    run: String,
    log_version: (u64, SystemTime),
    step: u64,
    followed: Option<usize>,
}

impl Runs {
    /// Fails if one of `roots` neither is a run nor holds any.
    pub fn under(roots: Vec<PathBuf>) -> Result<Self> {
        for root in roots.iter().filter(|root| within(root).is_empty()) {
            RunFiles::open(root)?;
        }
        Ok(Self { roots, curves: Mutex::default(), completions: Mutex::default() })
    }

    pub fn all(&self) -> Vec<RunFiles> {
        let mut runs = Vec::<RunFiles>::new();
        for run in self.roots.iter().flat_map(|root| within(root)) {
            if runs.iter().all(|known| known.folder != run.folder) {
                runs.push(run);
            }
        }
        runs
    }

    /// A request can only choose among the runs that were found, and so never names a path.
    pub fn named(&self, names: &[String]) -> Result<Vec<RunFiles>> {
        let all = self.all();
        let find = |name: &String| {
            all.iter().find(|run| run.name() == *name).cloned().with_context(|| format!("there is no run {name}"))
        };
        names.iter().map(find).collect()
    }

    /// Gives `answer` the curves of each of `runs`, which are up to date in `keys`.
    pub fn with_curves<T>(
        &self,
        runs: &[RunFiles],
        keys: &[String],
        answer: impl FnOnce(&[&Curves]) -> T,
    ) -> Result<T> {
        let mut known = locked(&self.curves);
        let mut taken = Vec::from_iter(runs.iter().map(|run| known.remove(&run.name()).unwrap_or_default()));
        let updated = taken.par_iter_mut().zip(runs).try_for_each(|(curves, run)| {
            curves.update(run, keys).with_context(|| format!("cannot read the metrics of {}", run.name()))
        });
        let answered = updated.map(|()| answer(&Vec::from_iter(&taken)));
        known.extend(runs.iter().map(RunFiles::name).zip(taken));
        answered
    }

    /// The completions of `step`. With `followed`, they are those of all steps that share that one's prompt.
    pub fn completions(
        &self,
        run: &RunFiles,
        log: &RolloutLog,
        step: &LoggedStep,
        followed: Option<usize>,
    ) -> Result<Arc<[Completion]>> {
        let key = CompletionsKey { run: run.name(), log_version: log.version()?, step: step.step, followed };
        let mut last = locked(&self.completions);
        if let Some((_, completions)) = last.as_ref().filter(|(last_key, _)| *last_key == key) {
            return Ok(completions.clone());
        }
        // Two large steps need not be in memory together.
        *last = None;
        let mut completions = log.read(step.bytes.clone())?;
        if let Some(index) = followed {
            let missing = || format!("step {} has no completion {index} whose prompt could be followed", step.step);
            completions = log.follow(completions.get(index).with_context(missing)?)?;
        }
        Ok(last.insert((key, completions.into())).1.clone())
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The run that `root` is, or those that it holds, with `runs/10` after `runs/9`.
fn within(root: &Path) -> Vec<RunFiles> {
    let children = root.read_dir().into_iter().flatten().filter_map(|entry| RunFiles::at(&entry.ok()?.path()));
    let mut runs = RunFiles::at(root).map_or_else(|| children.collect(), |run| vec![run]);
    let number = |run: &RunFiles| run.folder.file_name()?.to_str()?.parse::<u64>().ok();
    runs.sort_by_key(|run| (number(run), run.folder.clone()));
    runs
}

//! Finds and opens the files that a source names.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, Cursor};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;
use tidepool_config::{AGENT_TASKS, BUILTIN_PREFIX, HUB_PREFIX, Source, setting_error, unknown_name};
use tidepool_hub::{hub_data_files, saved_data_files};
use tidepool_quote::shorten;

use crate::storage::{ScratchFile, SharedFile};

macro_rules! embed {
    ($($name:literal),*) => { [$((concat!("builtin:", $name), include_str!(concat!("../../../assets/data/", $name)))),*] };
}

/// The embedded data: each file's name in a config, and its text.
pub const BUILTIN_FILES: [(&str, &str); 6] = embed!(
    "sums/train.jsonl",
    "sums/eval.jsonl",
    "sums/demonstrations.jsonl",
    "sums/preferences.jsonl",
    "shapes/train.jsonl",
    "shapes/eval.jsonl"
);

/// The ending of a shard's name, as in `train-00003-of-00008`. The shards of one table are one source.
static SHARD_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[-_.]\d{5,}(-of-\d+)?$").expect("the pattern is valid"));

/// A file to read.
pub(crate) struct SourceFile {
    /// What messages call it.
    pub name: String,
    /// Where the file is. Embedded data has no path.
    path: Option<PathBuf>,
    /// The rows as JSON lines, if they are an agent's tasks.
    tasks: Option<String>,
    /// The folder that tells its rows from others of the same name. A hub id needs none.
    folder: Option<String>,
}

impl SourceFile {
    /// The path of the folder that it is in.
    pub fn parent(&self) -> Option<&str> {
        self.path.as_ref()?.parent()?.to_str()
    }

    /// Opens the file for `read`.
    /// It is an error if the file changes meanwhile, since its checksum would be of other rows.
    pub fn read(&self, setting: &str, read: impl FnOnce(SharedFile) -> Result<()>) -> Result<()> {
        let name = &self.name;
        let cannot_read = |error: io::Error| setting_error!(setting, "cannot read {name}: {error}; check the path");
        if let Some(tasks) = &self.tasks {
            return read(SharedFile::new(Cursor::new(tasks.clone()))?);
        }
        let Some(path) = &self.path else {
            let unknown = || unknown_name("data set", &shorten(name), &BUILTIN_FILES.map(|(name, _)| name));
            let builtin = BUILTIN_FILES.into_iter().find(|(builtin, _)| builtin == name);
            let (_, text) = builtin.ok_or_else(|| setting_error!(setting, "{}", unknown()))?;
            return read(SharedFile::new(Cursor::new(text))?);
        };
        let file = File::open(path).map_err(cannot_read)?;
        let before = file.metadata().map_err(cannot_read)?;
        if before.is_dir() {
            return Err(setting_error!(
                setting,
                "{name} is a folder that `save_to_disk` did not write; name the files in it, as in `{name}/*.jsonl`"
            ));
        } else if before.file_type().is_fifo() {
            // A pipe can be read only once, and a file is read for its checksum and again for its rows.
            return read(ScratchFile::copy_of(&file, cannot_read)?);
        } else if !before.is_file() {
            return Err(setting_error!(setting, "{name} is a device; name a file"));
        }

        let outcome = read(file.try_clone().and_then(SharedFile::new).map_err(cannot_read)?);
        let version = |metadata: Metadata| (metadata.len(), metadata.modified().ok());
        if version(file.metadata().map_err(cannot_read)?) != version(before) {
            return Err(setting_error!(
                setting,
                "{name} changed while it was being read; start again once it is complete"
            ));
        }
        outcome
    }
}

/// The files of `source`, in order, and a name for their rows. A hub data set's commit is written back.
///
/// `tasks` are the rows that the run's agent lists, if it does.
pub(crate) fn locate(source: &mut Source, setting: &str, tasks: Option<&[Value]>) -> Result<Vec<(SourceFile, String)>> {
    let path = source.path.clone();
    if path == AGENT_TASKS {
        let example = r#"name a file, as in `data: (train: ["train.jsonl"])`"#;
        let tasks =
            tasks.ok_or_else(|| setting_error!(setting, "the run has no agent that lists its own tasks; {example}"))?;
        let lines = tasks.iter().map(|task| format!("{task}\n")).collect();
        return Ok(vec![(SourceFile { name: path, path: None, tasks: Some(lines), folder: None }, "tasks".into())]);
    }
    if let Some(id) = path.strip_prefix(HUB_PREFIX) {
        let files = hub_data_files(id.trim_start_matches("//datasets/"), source, setting)?.into_iter();
        let data_file =
            |(name, file)| SourceFile { name: format!("{path}/{name}"), path: Some(file), tasks: None, folder: None };
        return Ok(files.map(|file| (data_file(file), id.into())).collect());
    }
    if let Some(files) = saved_data_files(source, setting)? {
        let name = Path::new(&path).file_name().unwrap_or_default().display().to_string();
        let data_file = |file: PathBuf| SourceFile {
            name: file.display().to_string(),
            path: Some(file),
            tasks: None,
            folder: folder_of(&path),
        };
        return Ok(files.into_iter().map(|file| (data_file(file), name.clone())).collect());
    }
    let named = |name: String| {
        let file_name = name.rsplit('/').next().unwrap_or_default().trim_end_matches(".gz");
        let stem = file_name.rsplit_once('.').map_or(file_name, |(stem, _)| stem);
        let stem = SHARD_NUMBER.replace(stem, "").into_owned();
        let path = (!name.starts_with(BUILTIN_PREFIX)).then(|| name.clone().into());
        (SourceFile { path, tasks: None, folder: folder_of(&name), name }, stem)
    };
    if !source.is_local() || Path::new(&path).exists() || !path.contains(['*', '?', '[']) {
        return Ok(vec![named(path)]);
    }
    // The folder that a relative path was joined to may have brackets of its own.
    let folder = Path::new(&path).ancestors().find(|folder| folder.is_dir()).and_then(Path::to_str).unwrap_or_default();
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(&(glob::Pattern::escape(folder) + &path[folder.len()..]), options)
        .map_err(|error| setting_error!(setting, "{path} is not a valid glob: {}", error.msg))?;
    let mut files = Vec::new();
    for found in matches {
        let found = found.map_err(|error| setting_error!(setting, "{error}"))?;
        files.extend((!found.is_dir()).then(|| named(found.display().to_string())));
    }
    if files.is_empty() {
        return Err(setting_error!(setting, "no file matches {path}; check the path"));
    }
    Ok(files)
}

/// The name of the folder that holds `path`.
fn folder_of(path: &str) -> Option<String> {
    Some(Path::new(path).parent()?.file_name()?.display().to_string())
}

/// Puts its folder before the name of each file that has a namesake in another folder.
pub(crate) fn tell_apart(sources: &mut [Vec<(SourceFile, String)>]) {
    let all = BTreeSet::from_iter(sources.iter().flatten().map(|(file, name)| (name.clone(), file.folder.clone())));
    for (file, name) in sources.iter_mut().flatten() {
        let has_namesake = all.iter().filter(|(other, _)| other == name).count() > 1;
        if let Some(folder) = file.folder.as_ref().filter(|_| has_namesake) {
            *name = format!("{folder}/{name}");
        }
    }
}

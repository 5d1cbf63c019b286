//! Finds the files that a source names.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use tidepool_config::{BUILTIN_PREFIX, HUB_PREFIX, Source, setting_error, unknown_name};

use crate::quote::shorten;
use crate::source::hub_data_files;

macro_rules! embed {
    ($($name:literal),*) => { [$((concat!("builtin:", $name), include_str!(concat!("../../../../assets/data/", $name)))),*] };
}

/// The embedded data: each file's name in a config, and its text.
pub const BUILTIN_FILES: [(&str, &str); 4] =
    embed!("sums/train.jsonl", "sums/eval.jsonl", "sums/demonstrations.jsonl", "sums/preferences.jsonl");

/// As in `train-00003-of-00008`. The shards of one table are one source.
static SHARD_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[-_.]\d{5,}(-of-\d+)?$").expect("the pattern is valid"));

/// A file to read.
pub(super) struct DataFile {
    /// What messages call it.
    pub name: String,
    /// None for embedded data.
    path: Option<PathBuf>,
}

impl DataFile {
    pub fn read(&self) -> Result<Vec<u8>, String> {
        let name = &self.name;
        match (&self.path, BUILTIN_FILES.iter().find(|(builtin, _)| builtin == name)) {
            (Some(path), _) if path.is_dir() => {
                Err(format!("{name} is a folder; name the files in it, as in `{name}/*.jsonl`"))
            }
            (Some(path), _) => {
                std::fs::read(path).map_err(|error| format!("cannot read {name}: {error}; check the path"))
            }
            (None, Some((_, text))) => Ok(text.as_bytes().into()),
            (None, None) => Err(unknown_name("data set", &shorten(name), &BUILTIN_FILES.map(|(name, _)| name))),
        }
    }
}

/// The files of `source`, in order, and a name for their rows. A hub data set's commit is written back.
pub(super) fn locate(source: &mut Source, setting: &str) -> anyhow::Result<Vec<(DataFile, String)>> {
    let path = source.path.clone();
    if let Some(id) = path.strip_prefix(HUB_PREFIX) {
        let files = hub_data_files(id.trim_start_matches("//datasets/"), source, setting)?.into_iter();
        return Ok(files
            .map(|(name, file)| (DataFile { name: format!("{path}/{name}"), path: Some(file) }, id.into()))
            .collect());
    }
    let named = |name: String| {
        let file_name = name.rsplit('/').next().unwrap_or_default().trim_end_matches(".gz");
        let stem = file_name.rsplit_once('.').map_or(file_name, |(stem, _)| stem);
        let stem = SHARD_NUMBER.replace(stem, "").into_owned();
        (DataFile { path: (!name.starts_with(BUILTIN_PREFIX)).then(|| name.clone().into()), name }, stem)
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

/// Puts its folder before the name of each file that has a namesake in another folder.
pub(super) fn tell_apart(sources: &mut [Vec<(DataFile, String)>]) {
    let folder = |file: &DataFile| Some(Path::new(&file.name).parent()?.file_name()?.display().to_string());
    let all = std::collections::BTreeSet::from_iter(
        sources.iter().flatten().map(|(file, name)| (name.clone(), folder(file))),
    );
    for (file, name) in sources.iter_mut().flatten().filter(|(file, _)| !file.name.starts_with(HUB_PREFIX)) {
        if let Some(own) = folder(file).filter(|_| all.iter().filter(|(other, _)| other == name).count() > 1) {
            *name = format!("{own}/{name}");
        }
    }
}

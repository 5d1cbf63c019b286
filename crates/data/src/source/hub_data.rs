//! The files of one split of a data set on the hub.

use std::path::PathBuf;

use anyhow::Result;
use glob::Pattern;
use hf_hub::HFClientSync;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tidepool_config::{Source, input_error, setting_error, unknown_name};

use super::download::{describe, download};
use super::hub::{HubSettings, connect, remember};
use super::stays_inside;
use crate::quote::shorten;

/// In order of preference, since a data set may come in several.
const EXTENSIONS: [&str; 5] = [".parquet", ".jsonl", ".json", ".csv", ".tsv"];
const KIND: &str = "data set";

/// One commit. It is kept beside the cached files, for when the hub is out of use.
#[derive(Serialize, Deserialize)]
struct Listing {
    commit: String,
    files: Vec<String>,
    /// The `configs` of its card.
    subsets: Vec<Value>,
}

/// Each file's name, and its path in the cache. The commit is written back into `source`, which is at `setting`.
pub(crate) fn hub_data_files(id: &str, source: &mut Source, setting: &str) -> Result<Vec<(String, PathBuf)>> {
    fetch(id, source, setting, HubSettings::from_environment())
}

pub(super) fn fetch(
    id: &str,
    source: &mut Source,
    setting: &str,
    settings: HubSettings,
) -> Result<Vec<(String, PathBuf)>> {
    let (revision, patience) = (source.revision.clone().unwrap_or("main".into()), settings.patience);
    let client = connect(KIND, id, &revision, settings.client)?;
    let (endpoint, listings) = (
        client.endpoint().to_owned(),
        client.cache_dir().join(format!("datasets--{}/.tidepool", id.replace('/', "--"))),
    );
    let (owner, name) = hf_hub::split_id(id);
    let repository = HFClientSync::from_inner(client)?.dataset(owner, name);
    let not_cached = || {
        input_error!("the data set {id} is not in the cache, and HF_HUB_OFFLINE is set; unset it to download the data")
    };

    let cached =
        std::fs::read(listings.join(&revision)).ok().and_then(|text| serde_json::from_slice::<Listing>(&text).ok());
    let listing = match cached {
        Some(listing) if settings.offline || listing.commit == revision => listing,
        None if settings.offline => return Err(not_cached()),
        cached => match (describe(&repository, &revision, patience), cached) {
            (Ok(info), _) => Listing {
                commit: info.sha.filter(|commit| stays_inside(commit)).unwrap_or(revision.clone()),
                files: info
                    .siblings
                    .into_iter()
                    .flatten()
                    .map(|file| file.rfilename)
                    .filter(|file| stays_inside(file))
                    .collect(),
                subsets: info.card_data.and_then(|card| card["configs"].as_array().cloned()).unwrap_or_default(),
            },
            (Err(error), Some(listing)) => {
                tracing::warn!("using the cached copy of {id}, because the request to the hub failed: {error}");
                listing
            }
            (Err(error), None) => return Err(error.explain(KIND, id, &revision, "the list of files", &endpoint)),
        },
    };
    for name in [&revision, &listing.commit] {
        remember(listings.join(name), &serde_json::to_string(&listing)?);
    }
    source.revision = Some(listing.commit.clone());
    let get = |file: &String| {
        let path =
            match repository.download_file().filename(file).revision(&listing.commit).local_files_only(true).send() {
                Ok(path) => path,
                Err(_) if settings.offline => return Err(not_cached()),
                Err(_) => download(&repository, &listing.commit, file, patience)
                    .map_err(|error| error.explain(KIND, id, &revision, file, &endpoint))?,
            };
        Ok((file.clone(), path))
    };
    listing.choose(source, setting)?.into_iter().map(get).collect()
}

impl Listing {
    fn choose(&self, source: &Source, setting: &str) -> Result<Vec<&String>> {
        let usual: &[&str] = if setting.starts_with("data.eval") { &["test", "validation"] } else { &["train"] };
        let wanted = source.split.as_deref().map_or(usual.to_vec(), |split| vec![split]);
        let (subset, in_subset) = (self.subset(source, setting)?, |file: &&String| {
            !self.subsets.is_empty()
                || source.subset.as_ref().is_none_or(|subset| file.split('/').any(|folder| folder == subset))
        });
        let entries = one_or_many(&subset["data_files"]);
        let folder = subset["data_dir"].as_str().unwrap_or_default();
        let candidates = Vec::from_iter(
            self.files.iter().filter(in_subset).filter(|file| file.starts_with(folder) && extension(file).is_some()),
        );
        for split in &wanted {
            let listed = entries.iter().filter(|entry| entry["split"].as_str().unwrap_or("train") == *split);
            let patterns = listed
                .flat_map(|entry| one_or_many(entry.get("path").unwrap_or(entry)))
                .filter_map(|path| Pattern::new(format!("{folder}/{}", path.as_str()?).trim_start_matches('/')).ok());
            let patterns = Vec::from_iter(patterns);
            let names_splits =
                candidates.iter().any(|file| ["train", "test", "validation"].iter().any(|split| is_named(file, split)));
            let mut files = candidates.clone();
            files.retain(|file| match entries {
                [] => is_named(file, split) || (*split == "train" && !names_splits),
                _ => patterns.iter().any(|pattern| pattern.matches(file)),
            });
            if let Some(best) = files.iter().map(|file| extension(file)).min() {
                files.retain(|file| extension(file) == best);
                files.sort();
                return Ok(files);
            }
        }
        let splits = Vec::from_iter(entries.iter().filter_map(|entry| entry["split"].as_str()).map(shorten));
        let known = if splits.is_empty() { String::new() } else { format!("; it has {}", splits.join(", ")) };
        Err(setting_error!(
            format!("{setting}.split"),
            "the data set has no Parquet, JSON or CSV files for the split `{}`{known}",
            shorten(wanted[0])
        ))
    }

    /// Null if the card lists none.
    fn subset(&self, source: &Source, setting: &str) -> Result<&Value> {
        let is_chosen = |subset: &&Value| match &source.subset {
            Some(name) => subset["config_name"] == **name,
            None => self.subsets.len() == 1 || subset["default"] == true || subset["config_name"] == "default",
        };
        self.subsets.iter().find(is_chosen).or(self.subsets.is_empty().then_some(&Value::Null)).ok_or_else(|| {
            let names = Vec::from_iter(self.subsets.iter().filter_map(|subset| subset["config_name"].as_str()));
            let problem = match &source.subset {
                Some(name) => unknown_name("subset", name, &names),
                None => format!(
                    "is required, as in `(path: {:?}, subset: ...)`; the data set has {}",
                    source.path,
                    shorten(&names.join(", "))
                ),
            };
            setting_error!(format!("{setting}.subset"), "{problem}")
        })
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(values) => values,
        one => std::slice::from_ref(one),
    }
}

/// The rank of a data file's format.
fn extension(file: &str) -> Option<usize> {
    let is_metadata = ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json"]
        .iter()
        .any(|name| file.ends_with(name));
    EXTENSIONS.iter().position(|extension| file.trim_end_matches(".gz").ends_with(extension)).filter(|_| !is_metadata)
}

/// Whether a word of the path is the split's name, as in `data/train-00000.parquet`.
fn is_named(file: &str, split: &str) -> bool {
    let words = |text: &str| format!("/{}/", text.replace(['-', '_', '.', ' '], "/"));
    let aliases: &[&str] = if split == "validation" { &["validation", "valid", "val", "dev"] } else { &[split] };
    aliases.iter().any(|name| words(file).contains(&words(name)))
}

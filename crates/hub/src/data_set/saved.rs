//! The Arrow files of a folder that `save_to_disk` wrote.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tidepool_config::{Source, setting_error};
use tidepool_quote::{quote, shorten_message};

use super::choose_split;
use crate::files::stays_inside;

const DATASET_STATE: &str = "state.json";
const DATASET_DICT: &str = "dataset_dict.json";

/// A saved `DatasetDict`, which has a saved `Dataset` in a folder for each split.
#[derive(Deserialize)]
struct DatasetDict {
    splits: Vec<String>,
}

/// A saved `Dataset`. Its folder may also hold Arrow files that are no part of it, such as those that `map` caches.
#[derive(Deserialize)]
struct State {
    #[serde(rename = "_data_files")]
    data_files: Vec<Shard>,
}

#[derive(Deserialize)]
struct Shard {
    filename: String,
}

/// The files of `source`, which is at `setting`, in order. `None` if its path is not a saved data set.
pub fn saved_data_files(source: &Source, setting: &str) -> Result<Option<Vec<PathBuf>>> {
    let folder = Path::new(&source.path);
    if folder.join(DATASET_DICT).is_file() {
        let DatasetDict { splits } = read(&folder.join(DATASET_DICT), setting)?;
        let names = Vec::from_iter(splits.iter().map(String::as_str));
        let split = names[choose_split(&names, source, setting)?];
        return shards(&inside(folder, split, setting)?, setting).map(Some);
    }
    if source.split.is_some() {
        return Err(setting_error!(
            format!("{setting}.split"),
            "applies only to a hub data set, whose path starts with `hf:`, or to a folder that has {DATASET_DICT}"
        ));
    }
    folder.join(DATASET_STATE).is_file().then(|| shards(folder, setting)).transpose()
}

fn shards(folder: &Path, setting: &str) -> Result<Vec<PathBuf>> {
    let State { data_files } = read(&folder.join(DATASET_STATE), setting)?;
    if data_files.is_empty() {
        return Err(setting_error!(setting, "the data set in {} has no rows", folder.display()));
    }
    data_files.iter().map(|shard| inside(folder, &shard.filename, setting)).collect()
}

fn inside(folder: &Path, name: &str, setting: &str) -> Result<PathBuf> {
    if !stays_inside(name) {
        let problem = format!("the data set in {} refers to {}, which is outside it", folder.display(), quote(name));
        return Err(setting_error!(setting, "{problem}; save it again"));
    }
    Ok(folder.join(name))
}

fn read<T: DeserializeOwned>(file: &Path, setting: &str) -> Result<T> {
    let unusable = |cause: String| {
        setting_error!(setting, "cannot read {}: {}; save the data set again", file.display(), shorten_message(&cause))
    };
    let bytes = std::fs::read(file).map_err(|error| unusable(error.to_string()))?;
    serde_json::from_slice(&bytes).map_err(|error| unusable(error.to_string()))
}

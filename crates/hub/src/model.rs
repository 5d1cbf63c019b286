//! The files of a model, in a folder or on the Hugging Face hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;
use tidepool_config::input_error;
use tidepool_quote::quote;

use crate::client::{HubSettings, ModelRepository};
use crate::files::{CONFIG, damaged, read_text, stays_inside};

const GENERATION_CONFIG: &str = "generation_config.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHT_INDEX: &str = "model.safetensors.index.json";
const TEMPLATE_FOLDER: &str = "additional_chat_templates";

/// The order is part of the checksum that a run records of its model.
const COMPANIONS: [&str; 9] = [
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tokenizer.json",
];

static UNBOUNDED_RANGE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r",\s*Infinity\s*\]").expect("it is valid"));

/// The companions that are copied into exports and never read, since `tokenizer.json` says the same.
const ONLY_COPIED: [&str; 4] = ["added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"];

/// The files of one model. Those of a hub model all come from one commit, and each is downloaded when first asked for.
#[derive(Debug)]
pub struct ModelSource {
    name: String,
    location: Location,
    config: Value,
}

#[derive(Debug)]
enum Location {
    Folder(PathBuf),
    Hub(Box<ModelRepository>),
}

impl ModelSource {
    /// Opens `model`, which is a folder if it is an absolute path and a hub id otherwise. Fetches only `config.json`.
    ///
    /// `revision` is a branch, tag or commit of a hub model, `main` by default.
    pub fn open(model: &str, revision: Option<&str>) -> Result<Self> {
        if Path::new(model).is_absolute() {
            Self::open_folder(model, revision)
        } else {
            Self::open_hub(model, revision, HubSettings::from_environment())
        }
    }

    fn open_folder(model: &str, revision: Option<&str>) -> Result<Self> {
        let folder = PathBuf::from(model);
        if folder.is_file() {
            return Err(input_error!("the model {model} is a file; name the folder that holds {CONFIG}"));
        }
        if let Err(error) = folder.metadata() {
            return Err(input_error!("cannot open the model folder {model}: {error}; check the path, or use a hub id"));
        }
        if let Some(revision) = revision {
            tracing::warn!("the revision {} is ignored, because the model {model} is a folder", quote(revision));
        }
        Self::at(model, Location::Folder(folder))
    }

    pub(crate) fn open_hub(model: &str, revision: Option<&str>, settings: HubSettings) -> Result<Self> {
        let repository = ModelRepository::open(model, revision.unwrap_or("main"), settings)?;
        Self::at(model, Location::Hub(Box::new(repository)))
    }

    fn at(name: &str, location: Location) -> Result<Self> {
        let source = Self { name: name.into(), location, config: Value::Null };
        let config = source.json(CONFIG)?.ok_or_else(|| source.lacks(CONFIG, "name a model saved by transformers"))?;
        Ok(Self { config, ..source })
    }

    /// The hub id or folder, as given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The commit of a hub model. A folder has none.
    pub fn commit(&self) -> Option<&str> {
        match &self.location {
            Location::Hub(model) => Some(model.commit()),
            Location::Folder(_) => None,
        }
    }

    /// The content of `config.json`, which is an object.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// The path of the model's file `name`, or `None` if it has no such file.
    ///
    /// It is an error if the file could change a result, and neither the cache nor the hub says whether it exists.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        if !stays_inside(name) {
            return Err(input_error!(
                "the model {} refers to {}, which is outside its folder; its files must all be inside",
                self.name,
                quote(name)
            ));
        }
        match &self.location {
            Location::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            Location::Hub(hub) if self.is_dispensable(name) => Ok(hub.dispensable_file(name)),
            Location::Hub(hub) => hub.file(name),
        }
    }

    /// Whether no result depends on the file `name`. transformers may leave such a file out of the cache unasked.
    fn is_dispensable(&self, name: &str) -> bool {
        let architecture = self.config["architectures"][0].as_str().unwrap_or_default();
        let never_generates = architecture.ends_with("Classification");
        ONLY_COPIED.contains(&name) || (name == GENERATION_CONFIG && never_generates)
    }

    /// The safetensors files that hold the weights: `model.safetensors`, or else each shard of the index once.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        if let Some(file) = self.file(WEIGHTS)? {
            return Ok(vec![file]);
        }
        let Some(index) = self.json(WEIGHT_INDEX)? else {
            return Err(self.explain_missing_weights());
        };
        let shards: Option<BTreeSet<&str>> =
            index["weight_map"].as_object().and_then(|map| map.values().map(Value::as_str).collect());
        let shards = shards.filter(|shards| !shards.is_empty()).ok_or_else(|| {
            input_error!(
                "{WEIGHT_INDEX} of {} has no `weight_map` from tensor names to files; save the model again",
                self.name
            )
        })?;
        let fix = format!("{WEIGHT_INDEX} lists it, so copy or save the model again");
        shards.into_iter().map(|shard| self.file(shard)?.ok_or_else(|| self.lacks(&quote(shard), &fix))).collect()
    }

    /// The model's tokenizer, chat template and generation files, which belong beside exported weights.
    pub fn companion_files(&self) -> Result<Vec<PathBuf>> {
        COMPANIONS.iter().filter_map(|name| self.file(name).transpose()).collect()
    }

    /// The templates in `additional_chat_templates/`, sorted: each one's name without `.jinja`, and its path.
    pub fn additional_chat_templates(&self) -> Result<Vec<(String, PathBuf)>> {
        let file_names = match &self.location {
            Location::Folder(folder) => file_names_in(&folder.join(TEMPLATE_FOLDER))?,
            Location::Hub(hub) => {
                // transformers downloads every template and keeps no listing, so without one the cache is believed.
                let files = hub.listing().map_or_else(|| hub.downloaded_files(), |listing| listing.files.clone());
                let names = files.iter().filter_map(|file| file.strip_prefix(TEMPLATE_FOLDER)?.strip_prefix('/'));
                names.filter(|name| !name.contains('/')).map(String::from).collect()
            }
        };
        let mut templates = Vec::new();
        for file_name in file_names {
            let Some(name) = file_name.strip_suffix(".jinja") else { continue };
            let file = format!("{TEMPLATE_FOLDER}/{file_name}");
            let path = self.file(&file)?.ok_or_else(|| self.lacks(&file, "get the model again"))?;
            templates.push((name.to_owned(), path));
        }
        templates.sort();
        Ok(templates)
    }

    /// The text of the file `name`, if the model has it.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.file(name)?.map(|path| read_text(&path)).transpose()
    }

    /// The JSON object in the file `name`, if the model has it.
    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        let Some(path) = self.file(name)? else { return Ok(None) };
        let mut text = read_text(&path)?;
        if name == CONFIG {
            // Python has written a bare `Infinity` into the limits of Mamba models. transformers now spells it like this.
            text = UNBOUNDED_RANGE.replace_all(&text, r#", {"__float__": "Infinity"}]"#).into_owned();
        }
        match serde_json::from_str(&text) {
            Ok(object @ Value::Object(_)) => Ok(Some(object)),
            Ok(_) => Err(damaged(&path, "it is not a JSON object")),
            Err(error) => Err(damaged(&path, error)),
        }
    }

    /// The chat template in `chat_template.json`, where the processors of older vision models keep theirs.
    pub fn processor_chat_template(&self) -> Result<Option<String>> {
        if self.config()["image_token_id"].is_null() {
            return Ok(None);
        }
        Ok(self.json("chat_template.json")?.and_then(|file| file["chat_template"].as_str().map(String::from)))
    }

    /// The error for a needed file that the model does not have.
    pub fn lacks(&self, file: &str, fix: &str) -> anyhow::Error {
        input_error!("the model {} has no {file}; {fix}", self.name)
    }

    fn explain_missing_weights(&self) -> anyhow::Error {
        let exists = |name: &&str| match &self.location {
            Location::Folder(folder) => folder.join(name).is_file(),
            Location::Hub(hub) => hub.has(name),
        };
        match ["pytorch_model.bin", "pytorch_model.bin.index.json"].into_iter().find(exists) {
            Some(pickle) => input_error!(
                "the model {} has its weights only as {pickle}, and Tidepool reads safetensors; \
                 load it in transformers and call `save_pretrained` to convert it",
                self.name
            ),
            None => self.lacks(WEIGHTS, "name a model with safetensors weights"),
        }
    }
}

/// The names of the files directly in `folder`. There are none if it does not exist.
fn file_names_in(folder: &Path) -> Result<Vec<String>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let unreadable = |error| input_error!("cannot list {}: {error}; check its permissions", folder.display());
    let mut names = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if entry.path().is_file() {
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use tidepool_testing::{assert_mentions, folder, refusal};

    use super::*;

    fn weight_names(files: &[(&str, &str)]) -> Result<Vec<String>> {
        let folder = folder(&[&[(CONFIG, "{}")], files].concat());
        let paths = ModelSource::open(folder.path().to_str().unwrap(), None)?.weight_files()?;
        Ok(paths.iter().map(|path| path.strip_prefix(folder.path()).unwrap().display().to_string()).collect())
    }

    #[test]
    fn lists_one_file_or_each_shard_once() {
        assert_eq!(weight_names(&[(WEIGHTS, "")]).unwrap(), [WEIGHTS]);
        let index = r#"{"weight_map": {"x": "2.safetensors", "y": "1.safetensors", "z": "2.safetensors"}}"#;
        let names = weight_names(&[(WEIGHT_INDEX, index), ("1.safetensors", ""), ("2.safetensors", "")]);
        assert_eq!(names.unwrap(), ["1.safetensors", "2.safetensors"]);
    }

    #[test]
    fn says_why_weights_are_unusable() {
        for (name, content, expected) in [
            ("README.md", "", "has no model.safetensors"),
            ("pytorch_model.bin", "", "only as pytorch_model.bin"),
            (WEIGHT_INDEX, r#"{"weight_map": {"x": "2.safetensors"}}"#, "has no `2.safetensors`"),
            (WEIGHT_INDEX, r#"{"weight_map": {"x": "../other.safetensors"}}"#, "outside its folder"),
            (WEIGHT_INDEX, r#"{"weight_map": {"x": "/other.safetensors"}}"#, "outside its folder"),
            (WEIGHT_INDEX, r#"{"weight_map": {}}"#, "has no `weight_map`"),
            (WEIGHT_INDEX, r#"{"weight_map": {"x"#, "is damaged"),
        ] {
            assert_mentions(&refusal(weight_names(&[(name, content)])), &[expected]);
        }
    }

    #[test]
    fn lists_the_named_templates_of_a_folder() {
        let folder = folder(&[(CONFIG, "{}")]);
        let source = ModelSource::open(folder.path().to_str().unwrap(), None).unwrap();
        assert_eq!(source.additional_chat_templates().unwrap(), []);

        let templates = folder.path().join(TEMPLATE_FOLDER);
        std::fs::create_dir_all(templates.join("old")).unwrap();
        for name in ["tool_use.jinja", "rag.jinja", "notes.txt", "old/rag.jinja"] {
            std::fs::write(templates.join(name), "").unwrap();
        }
        let expected = ["rag", "tool_use"].map(|name| (name.to_owned(), templates.join(format!("{name}.jinja"))));
        assert_eq!(source.additional_chat_templates().unwrap(), expected);
    }

    #[test]
    fn says_why_a_path_is_not_a_model() {
        let folder = folder(&[("weights", "")]);
        let refuse = |name: &str| refusal(ModelSource::open(folder.path().join(name).to_str().unwrap(), None));
        assert_mentions(&refuse(""), &["has no config.json"]);
        assert_mentions(&refuse("weights"), &["is a file"]);
        assert_mentions(&refuse("absent"), &["cannot open the model folder", "absent"]);
    }
}

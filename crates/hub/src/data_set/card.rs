//! The subsets that a data set's card declares, under `configs`.

use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;
use tidepool_config::{Source, setting_error, unknown_name};
use tidepool_quote::{quote, shorten, shorten_message};

use super::patterns;

/// The keys of a subset that are followed, or that make no difference to its rows. Delimiters are detected.
const UNDERSTOOD_KEYS: [&str; 9] =
    ["config_name", "data_files", "data_dir", "default", "description", "version", "features", "sep", "delimiter"];

static FRONT_MATTER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s)\A\s*---\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|\z)").expect("the pattern is valid"));

#[derive(Debug)]
pub(super) struct Subset {
    name: String,
    is_default: bool,
    /// Its `data_dir`, which is empty for the top of the repository.
    pub folder: String,
    /// `None` if the card leaves them to be told from the names of the files.
    pub splits: Option<Vec<DeclaredSplit>>,
    /// Options for the readers of `datasets`, such as `skiprows`.
    ignored_keys: Vec<String>,
}

#[derive(Debug)]
pub(super) struct DeclaredSplit {
    pub name: String,
    /// Globs from the top of the repository.
    pub patterns: Vec<String>,
}

impl Subset {
    /// Reads one item of `configs`.
    pub fn parse(config: &Value) -> Result<Self, String> {
        let name = scalar(&config["config_name"]).ok_or("an item of `configs` has no `config_name`")?;
        let folder = patterns::join("", &scalar(&config["data_dir"]).unwrap_or_default());
        let splits = match &config["data_files"] {
            Value::Null => None,
            entries => Some(parse_splits(one_or_many(entries), &folder).ok_or_else(|| {
                format!("`data_files` of {} holds neither paths nor pairs of `split` and `path`", quote(&name))
            })?),
        };
        let keys = config.as_object().into_iter().flat_map(|config| config.keys());
        Ok(Self {
            // `datasets` reads YAML 1.1, in which `yes` is true.
            is_default: config["default"] == true || config["default"] == "yes" || name == "default",
            ignored_keys: keys.filter(|key| !UNDERSTOOD_KEYS.contains(&key.as_str())).map(|key| quote(key)).collect(),
            name,
            folder,
            splits,
        })
    }
}

fn parse_splits(entries: &[Value], folder: &str) -> Option<Vec<DeclaredSplit>> {
    let mut splits = Vec::<DeclaredSplit>::new();
    for entry in entries {
        let (name, paths) = match entry {
            Value::String(_) => ("train".to_owned(), entry),
            _ => (scalar(&entry["split"])?, entry.get("path")?),
        };
        let in_folder = |path: &Value| Some(patterns::join(folder, path.as_str()?));
        let patterns = one_or_many(paths).iter().map(in_folder).collect::<Option<Vec<_>>>()?;
        match splits.iter_mut().find(|split| split.name == name) {
            Some(split) => split.patterns.extend(patterns),
            None => splits.push(DeclaredSplit { name, patterns }),
        }
    }
    Some(splits)
}

/// The subset that `source` asks for, or else the default one. `None` if the card declares none.
pub(super) fn choose_subset<'a>(subsets: &'a [Subset], source: &Source, setting: &str) -> Result<Option<&'a Subset>> {
    if subsets.is_empty() {
        return Ok(None);
    }
    // Of two with the same name, `datasets` keeps the later.
    let named = |name: &str| subsets.iter().rfind(|subset| subset.name == name);
    let chosen = match &source.subset {
        Some(name) => named(name),
        None if subsets.iter().all(|subset| subset.name == subsets[0].name) => subsets.last(),
        None => subsets.iter().find(|subset| subset.is_default).and_then(|subset| named(&subset.name)),
    };
    let Some(subset) = chosen else {
        let names = Vec::from_iter(subsets.iter().map(|subset| subset.name.as_str()));
        let problem = match &source.subset {
            Some(name) => unknown_name("subset", name, &names),
            None => format!(
                "is required, as in `(path: {:?}, subset: {:?})`; the data set has {}",
                source.path,
                shorten(names[0]),
                shorten(&names.join(", "))
            ),
        };
        return Err(setting_error!(format!("{setting}.subset"), "{problem}"));
    };
    if !subset.ignored_keys.is_empty() {
        tracing::warn!(
            "{setting}: the data set's card sets {}, which is ignored, so the rows may not be those of `datasets`",
            subset.ignored_keys.join(", ")
        );
    }
    Ok(Some(subset))
}

/// The YAML between the two `---` at the top of a README. It is empty if there is none.
pub(super) fn front_matter(readme: &str) -> &str {
    FRONT_MATTER.captures(readme).and_then(|found| found.get(1)).map_or("", |yaml| yaml.as_str())
}

/// The items of `configs`, if `yaml` has that key.
pub(super) fn configs_in(yaml: &str) -> Result<Option<Vec<Value>>, String> {
    #[derive(Deserialize)]
    struct Card {
        configs: Option<Vec<Value>>,
    }

    // Subsets are often named after languages, and `no` is Norwegian.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let card: Option<Card> =
        serde_saphyr::from_str_with_options(yaml, options).map_err(|error| shorten_message(&error.to_string()))?;
    Ok(card.and_then(|card| card.configs))
}

/// A name, which YAML may have taken for a number.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Array(values) => values,
        one => std::slice::from_ref(one),
    }
}

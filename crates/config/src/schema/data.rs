//! Where rows come from, and how they become prompts.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The start of a path that names data embedded in the binary.
pub const BUILTIN_PREFIX: &str = "builtin:";
/// The start of one that names a data set on the Hugging Face hub.
pub const HUB_PREFIX: &str = "hf:";
/// The path that stands for the tasks which the run's agent lists itself.
pub const AGENT_TASKS: &str = "agent:tasks";

/// Where prompts come from, and how they become text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Data {
    /// The training rows.
    #[serde(with = "brief")]
    pub train: Vec<Source>,
    /// The held-out rows.
    #[serde(with = "brief")]
    pub eval: Vec<Source>,
    /// The share of each training source that is held out too.
    pub eval_fraction: f64,
    /// Demonstrations, for an algorithm that mixes them in.
    #[serde(with = "brief")]
    pub expert: Vec<Source>,
    /// The column that holds the prompt. Left at its default, the usual other names are tried too.
    pub prompt_column: String,
    /// The column that holds the right answer.
    pub answer_column: String,
    /// The column that holds a demonstration's response.
    pub completion_column: String,
    /// The column that holds a row's system message. Empty means that no column holds one.
    pub system_column: String,
    /// The column that holds a row's images. `None` is `images` or `image`, and empty means that no column holds any.
    pub image_column: Option<String>,
    /// A system message for each prompt that has none.
    pub system_prompt: Option<String>,
    /// A Jinja template over a row's columns, which gives the user's message.
    pub prompt_template: Option<String>,
    /// Whether each epoch takes the prompts in a new order.
    pub shuffle: bool,
    /// Whether a plain-string prompt becomes one user message when the model has a chat template.
    pub chat: bool,
    /// A Jinja file that replaces the model's chat template.
    pub chat_template: Option<PathBuf>,
    /// Variables for the chat template, such as `enable_thinking`.
    pub chat_template_args: Map<String, Value>,
    /// The date that a chat template prints, such as `2026-03-14`. `None` is settled at start-up, if one does.
    pub template_date: Option<String>,
    /// The longest training prompt. `None` is settled at start-up.
    pub max_prompt_tokens: Option<usize>,
    /// What happens to a longer one.
    pub overlong: Overlong,
    /// The step from which `epochs` count. A branch with other training data sets it to its checkpoint's step.
    pub start_step: u64,
}

impl Default for Data {
    fn default() -> Self {
        Self {
            train: Vec::new(),
            eval: Vec::new(),
            eval_fraction: 0.0,
            expert: Vec::new(),
            prompt_column: "prompt".into(),
            answer_column: "answer".into(),
            completion_column: "completion".into(),
            system_column: "system".into(),
            image_column: None,
            system_prompt: None,
            prompt_template: None,
            shuffle: true,
            chat: true,
            chat_template: None,
            chat_template_args: Map::new(),
            template_date: None,
            max_prompt_tokens: None,
            overlong: Overlong::default(),
            start_step: 0,
        }
    }
}

impl Data {
    /// Whether any row is held out.
    pub fn has_eval(&self) -> bool {
        !self.eval.is_empty() || self.eval_fraction > 0.0
    }

    /// Each list of sources, with its setting.
    pub fn lists(&self) -> [(&'static str, &Vec<Source>); 3] {
        [("data.train", &self.train), ("data.eval", &self.eval), ("data.expert", &self.expert)]
    }

    /// Like [`lists`](Self::lists), for changing them.
    pub fn lists_mut(&mut self) -> [(&'static str, &mut Vec<Source>); 3] {
        [("data.train", &mut self.train), ("data.eval", &mut self.eval), ("data.expert", &mut self.expert)]
    }
}

/// What happens to a prompt that is too long. It is reported in any case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Overlong {
    /// The run goes on to the next row.
    #[default]
    Skip,
    /// A prompt loses its start, and a given response its end.
    Truncate,
    /// It is an error.
    Refuse,
}

/// Some rows. In a config, a string alone is its `path`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Source {
    /// A file, a glob, a folder from `save_to_disk`, or a name after [`BUILTIN_PREFIX`] or [`HUB_PREFIX`].
    pub path: String,
    /// What rewards and metrics call its rows. `None` is each row's `data_source`, or else the file's name.
    pub name: Option<String>,
    /// Its share of the training prompts, relative to the others'. If none has one, each row comes once in an epoch.
    pub weight: Option<f64>,
    /// How many of its first rows are left out.
    pub skip: usize,
    /// The most rows that are taken, after any that are skipped.
    pub take: Option<usize>,
    /// The split of a hub or saved data set. `None` is `train`, or for held-out rows `test` or else `validation`.
    pub split: Option<String>,
    /// Its subset, which the hub also calls a config.
    pub subset: Option<String>,
    /// Its branch, tag or commit.
    pub revision: Option<String>,
    /// The encoding of text that is not UTF-8 and has no byte-order mark, such as `windows-1252` or `utf-16le`.
    pub encoding: Option<String>,
    /// In place of [`Data::prompt_column`].
    pub prompt_column: Option<String>,
    /// In place of [`Data::answer_column`].
    pub answer_column: Option<String>,
    /// In place of [`Data::system_prompt`].
    pub system_prompt: Option<String>,
    /// In place of [`Data::prompt_template`].
    pub prompt_template: Option<String>,
}

impl Source {
    /// Whether its path is one of this machine.
    pub fn is_local(&self) -> bool {
        ![BUILTIN_PREFIX, HUB_PREFIX, AGENT_TASKS].iter().any(|prefix| self.path.starts_with(prefix))
    }
}

impl From<&str> for Source {
    fn from(path: &str) -> Self {
        Self { path: path.into(), ..Self::default() }
    }
}

/// A list of sources, in which one that has only a path is just that string.
mod brief {
    use serde::de::value::MapAccessDeserializer;
    use serde::de::{MapAccess, Visitor};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Source;

    struct Brief(Source);

    pub fn serialize<S: Serializer>(sources: &[Source], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(sources.iter().cloned().map(Brief))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Source>, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().map(|Brief(source)| source).collect())
    }

    impl Serialize for Brief {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            if self.0 == self.0.path.as_str().into() {
                self.0.path.serialize(serializer)
            } else {
                self.0.serialize(serializer)
            }
        }
    }

    impl<'de> Deserialize<'de> for Brief {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_any(Self(Source::default()))
        }
    }

    impl<'de> Visitor<'de> for Brief {
        type Value = Self;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("a path in double quotes, or `(path: ...)`")
        }

        fn visit_str<E>(self, path: &str) -> Result<Self, E> {
            Ok(Self(path.into()))
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
            Source::deserialize(MapAccessDeserializer::new(map)).map(Self)
        }
    }
}

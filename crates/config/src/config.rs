//! Loads a run from text and overrides, and traces a mistake back to them.

use std::path::{Path, PathBuf};

use crate::schema::{AGENT_TASKS, OPEN_LENGTH};
use crate::secrets::recognize::mentions_secret;
use crate::setting_path::segments;
use crate::tree::{Node, Origin};
use crate::{Difference, Run, SettingError, file_paths, input_error, overrides, redact, setting_error, text_file};

const QUICK_START: &str = include_str!("../../../assets/configs/sums.ron");

/// A valid run with absolute paths, and the text that it came from.
///
/// Each constructor takes overrides as `PATH=VALUE`, the argument of `--set`, and applies them in order. Every error
/// that one returns is an [`InputError`](crate::InputError).
#[derive(Debug, Clone)]
pub struct Config {
    /// The settings, after any overrides.
    pub run: Run,
    source: Source,
    tree: Node,
    file: Option<PathBuf>,
}

impl Config {
    /// Loads a file. Relative paths in it are relative to its folder.
    pub fn from_file(path: &Path, overrides: &[String]) -> anyhow::Result<Self> {
        let text = text_file::read(path)?;
        let base_dir = path.parent().unwrap_or(Path::new(""));
        let config = Self::from_text(&path.display().to_string(), &text, base_dir, overrides)?;
        Ok(Self { file: Some(path.into()), ..config })
    }

    /// Loads the quick start, whose config and data are embedded.
    pub fn quick_start(overrides: &[String]) -> anyhow::Result<Self> {
        Self::from_text("<quick start>", QUICK_START, Path::new(""), overrides)
    }

    /// Loads `text`, which messages call `name`. Relative paths in it are relative to `base_dir`, and those in
    /// `overrides` to the working directory.
    pub fn from_text(name: &str, text: &str, base_dir: &Path, overrides: &[String]) -> anyhow::Result<Self> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let source = Source { name: name.into(), text, overrides: overrides.to_vec() };
        let mut config = Self { run: Run::default(), tree: source.parse()?, source, file: None };
        config.run = config
            .read_run(base_dir)
            .map_err(|error| input_error!("{}: {error:#}", config.place_of(&error).unwrap_or_else(|| name.into())))?;
        Ok(config)
    }

    /// Puts `file:line:column`, or the `--set` at fault, before an error that has a [`SettingError`] in its chain.
    ///
    /// A setting that was left to its default is traced to the section that would hold it. With no such section, and
    /// for any other error, `error` comes back as it is.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        match self.place_of(&error) {
            Some(place) => input_error!("{place}: {error:#}"),
            None => error,
        }
    }

    /// The file that it was loaded from, if any.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    fn read_run(&self, base_dir: &Path) -> anyhow::Result<Run> {
        let mut run: Run = self.tree.read()?;
        if run.epochs.is_some() {
            // An override of either replaces the file's other.
            match ["steps", "epochs"]
                .map(|setting| self.origin_of(setting).map(|origin| matches!(origin, Origin::Override(_))))
            {
                [Some(true), Some(false)] => run.epochs = None,
                [Some(steps), Some(epochs)] if steps == epochs => {
                    return Err(setting_error!("epochs", "`steps` is set too; remove one"));
                }
                _ => {}
            }
        }
        run.settled.retain(|setting| !matches!(self.origin_of(setting), Some(Origin::Override(_))));
        if run.epochs.is_none() && self.origin_of("steps").is_none() {
            run.settled.push(OPEN_LENGTH.into());
        }
        if run.agent.is_some() && run.data.train.is_empty() {
            run.data.train.push(AGENT_TASKS.into());
        }
        run.validate()?;
        file_paths::make_absolute(&mut run, |setting| match self.origin_of(setting) {
            Some(Origin::Override(_)) => Path::new(""),
            _ => base_dir,
        })?;
        Ok(run)
    }

    fn origin_of(&self, setting: &str) -> Option<Origin> {
        self.tree.nearest(&segments(setting)).map(|node| node.origin)
    }

    fn place_of(&self, error: &anyhow::Error) -> Option<String> {
        let cause = error.chain().find_map(|cause| cause.downcast_ref::<SettingError>())?;
        let place = self.source.place(self.origin_of(&cause.path)?);
        // Such a setting may have been refused for holding a key, which must not reach a log.
        let may_hold_key = [".url", ".api_key_env"].iter().any(|ending| cause.path.ends_with(ending));
        match place.split_once('=') {
            Some((flag, _)) if may_hold_key && flag.starts_with("--set ") => Some(flag.into()),
            _ => Some(place),
        }
    }
}

impl Run {
    /// The run as a config file with every setting written out.
    /// It loads back equal, but for its secrets, which are masked.
    pub fn to_ron(&self) -> anyhow::Result<String> {
        self.masked().to_ron_with_secrets()
    }

    /// The run as RON with its passwords and keys in clear, for another process of the run.
    pub fn to_ron_with_secrets(&self) -> anyhow::Result<String> {
        Ok(format!("Run{}\n", Node::of(self)?.to_lines()))
    }

    /// Every setting as JSON, with secrets masked, for other programs to show.
    pub fn to_json(&self) -> serde_json::Value {
        Node::of(&self.masked()).map(|tree| tree.to_json()).unwrap_or_default()
    }

    /// The settings that `new` has changed. Secrets are masked first, so a new key is no change.
    pub fn differences(&self, new: &Self) -> anyhow::Result<Vec<Difference>> {
        let mut found = Vec::new();
        Node::of(&self.masked())?.compare(&Node::of(&new.masked())?, "", &mut found);
        Ok(found)
    }
}

/// What the user wrote.
#[derive(Debug, Clone)]
struct Source {
    name: String,
    text: String,
    overrides: Vec<String>,
}

impl Source {
    fn parse(&self) -> anyhow::Result<Node> {
        if self.text.trim().is_empty() {
            return Err(input_error!("{} is empty; a config sets policy.model, data.train and rewards", self.name));
        }
        let mut tree = Node::parse(&self.text, Origin::File(0), 0)
            .map_err(|error| input_error!("{}: {error}", self.place(Origin::File(error.offset))))?;
        for (index, assignment) in self.overrides.iter().enumerate() {
            let origin = Origin::Override(index);
            overrides::apply(&mut tree, assignment, origin)
                .map_err(|error| input_error!("{}: {error}", self.place(origin)))?;
        }
        Ok(tree)
    }

    fn place(&self, origin: Origin) -> String {
        match origin {
            Origin::File(offset) => {
                let lines: Vec<&str> = self.text[..offset].split('\n').collect();
                let column = lines.last().map_or(0, |line| line.chars().count()) + 1;
                format!("{}:{}:{column}", self.name, lines.len())
            }
            Origin::Override(index) => {
                let assignment = self.overrides[index].as_str();
                match assignment.split_once('=') {
                    Some((path, _)) if mentions_secret(assignment) => format!("--set {}", redact(path)),
                    _ => format!("--set {}", redact(assignment)),
                }
            }
            Origin::Generated => self.name.clone(),
        }
    }
}

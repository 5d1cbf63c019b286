//! What a checkpoint holds, and how it is verified. docs/checkpoints.md states the format.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tidepool_config::{Config, Run};

use crate::Checksum;

/// The version of the checkpoint format. Raise it only together with a way to open every earlier one.
const FORMAT: u64 = 1;
pub(crate) const MANIFEST: &str = "manifest.json";
pub(crate) const RECORD: &str = "state.json";
/// The run's settings, in a checkpoint and in a run folder.
pub const CONFIG: &str = "config.ron";
/// The run's [`Fingerprints`], in a checkpoint and in a run folder.
pub const INPUTS: &str = "inputs.json";

/// A checksum of each input that the settings only name, by setting.
pub type Fingerprints = BTreeMap<String, String>;

/// The state of a run that is neither a tensor nor a plugin's own.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// The last whole step.
    pub step: u64,
    /// How many updates each trained model has had, by name.
    pub weight_versions: BTreeMap<String, u64>,
    /// The numbers that go with each tensor file, by file and name.
    pub scalars: BTreeMap<String, BTreeMap<String, f64>>,
    /// Whether the optimizers' files were left out on purpose.
    pub omits_optimizers: bool,
    /// The metrics of the last whole step, less its evaluation. `None` stands for a value that was not finite.
    pub metrics: BTreeMap<String, Option<f64>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub bytes: u64,
    pub xxh3_128: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u64,
    pub files: BTreeMap<String, Entry>,
    /// A checksum of `files`, so that damage to the manifest is not taken for a later format.
    checksum: String,
}

impl Manifest {
    pub fn new(files: BTreeMap<String, Entry>) -> Self {
        Self { format: FORMAT, checksum: Self::checksum(FORMAT, &files), files }
    }

    pub fn read(path: &Path) -> Result<Self, UnusableCheckpoint> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let damaged = |cause: String| UnusableCheckpoint::Damaged(format!("{MANIFEST} {cause}"));
        let text = fs::read(path).map_err(|error| unreadable(MANIFEST, &error))?;
        let parsed = serde_json::from_slice::<Self>(&text);
        let is_ours =
            parsed.as_ref().is_ok_and(|manifest| manifest.checksum == Self::checksum(FORMAT, &manifest.files));
        match (serde_json::from_slice(&text), parsed) {
            (Ok(Version { format }), _) if format > FORMAT && !is_ours => Err(UnusableCheckpoint::Unreadable(format!(
                "it has format {format}, and this version of Tidepool reads up to {FORMAT}; use a later one"
            ))),
            (_, Err(error)) => Err(damaged(format!("cannot be parsed ({error})"))),
            (_, Ok(manifest)) if !is_ours || manifest.format != FORMAT => Err(damaged("fails its checksum".into())),
            (_, Ok(manifest)) => match manifest.files.keys().find(|name| !stays_inside(name)) {
                Some(name) => Err(damaged(format!("lists {name:?}, which is outside the checkpoint"))),
                None => Ok(manifest),
            },
        }
    }

    fn checksum(format: u64, files: &BTreeMap<String, Entry>) -> String {
        let lines = files.iter().map(|(name, Entry { bytes, xxh3_128 })| format!("{xxh3_128} {bytes} {name}\n"));
        Checksum::of(format!("{format}\n{}", lines.collect::<String>()).as_bytes())
    }
}

pub(crate) fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// Why a checkpoint cannot be opened.
#[derive(Debug)]
pub enum UnusableCheckpoint {
    /// Its files are not those that were written, so an earlier checkpoint should take its place.
    Damaged(String),
    /// The checkpoint may be whole, but this process cannot tell.
    Unreadable(String),
}

impl fmt::Display for UnusableCheckpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Damaged(cause) => write!(formatter, "is damaged: {}", cause.escape_debug()),
            Self::Unreadable(cause) => write!(formatter, "cannot be opened: {cause}"),
        }
    }
}

fn unreadable(name: &str, error: &std::io::Error) -> UnusableCheckpoint {
    use std::io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match error.kind() {
        NotFound | IsADirectory | NotADirectory => UnusableCheckpoint::Damaged(format!("{name} is missing")),
        _ => UnusableCheckpoint::Unreadable(format!("{}: {error}", name.escape_debug())),
    }
}

/// A checkpoint whose every file matches its manifest.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    manifest: Manifest,
    /// The run's state, apart from tensors.
    pub record: Record,
}

impl Checkpoint {
    /// Whether `folder` is meant as a checkpoint, whole or not.
    pub fn is_at(folder: &Path) -> bool {
        [MANIFEST, RECORD].iter().any(|name| folder.join(name).exists())
    }

    /// Reads all of `folder` to verify it.
    pub fn open(folder: &Path) -> Result<Self, UnusableCheckpoint> {
        let manifest = Manifest::read(&folder.join(MANIFEST))?;
        // Sizes first, since they cost nothing.
        for (name, entry) in &manifest.files {
            let bytes = folder.join(name).metadata().map_err(|error| unreadable(name, &error))?.len();
            if bytes != entry.bytes {
                return Err(UnusableCheckpoint::Damaged(format!("{name} has {bytes} bytes, not {}", entry.bytes)));
            }
        }
        for (name, entry) in &manifest.files {
            let mut checksum = Checksum::default();
            if checksum.add_file(&folder.join(name)).map_err(|error| unreadable(name, &error))?.text() != entry.xxh3_128
            {
                return Err(UnusableCheckpoint::Damaged(format!("{name} fails its checksum")));
            }
        }
        Self::open_verified(folder)
    }

    /// Opens one that another rank has just verified.
    pub fn open_verified(folder: &Path) -> Result<Self, UnusableCheckpoint> {
        let manifest = Manifest::read(&folder.join(MANIFEST))?;
        let record = fs::read(folder.join(RECORD)).map_err(|error| unreadable(RECORD, &error))?;
        let record = serde_json::from_slice(&record)
            .map_err(|error| UnusableCheckpoint::Damaged(format!("{RECORD}: {error}")))?;
        Ok(Self { folder: folder.into(), manifest, record })
    }

    /// The checkpoint's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The names of its files.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.manifest.files.keys().map(String::as_str)
    }

    /// The path of the file `name`, if it has one.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        self.manifest.files.contains_key(name).then(|| self.folder.join(name))
    }

    /// The contents of the file `name`.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.file(name).with_context(|| format!("{} has no {name}", self.folder.display()))?;
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// The settings that it was saved under.
    pub fn run(&self) -> Result<Run> {
        Ok(Config::from_file(&self.folder.join(CONFIG), &[])?.run)
    }

    /// The inputs that it was trained from.
    pub fn fingerprints(&self) -> Result<Fingerprints> {
        Ok(serde_json::from_slice(&self.read(INPUTS)?)?)
    }
}

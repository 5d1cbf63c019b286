//! Reads the files of a model or a data set, which anyone may have written.

use std::path::{Component, Path};

use anyhow::Result;
use tidepool_config::{decode_text, input_error};
use tidepool_quote::shorten_message;

/// The file that every model has.
pub(crate) const CONFIG: &str = "config.json";

/// Reads a text file that the user supplied.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| input_error!("cannot read {}: {error}", path.display()))?;
    Ok(decode_text(path.display(), &bytes, None)?.into_owned())
}

/// The error for a model's file that cannot be parsed.
pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    let cause = shorten_message(&cause.to_string());
    input_error!("{} is damaged: {cause}; correct it, or get the model again", path.display())
}

/// Whether joining `name` to a folder gives a path below that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    let mut components = Path::new(name).components();
    !name.is_empty() && components.all(|component| matches!(component, Component::Normal(_) | Component::CurDir))
}

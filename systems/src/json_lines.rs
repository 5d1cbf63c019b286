//! Appends to the run folder's logs.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

/// Adds a line for each record, all in one write, so that a reader seldom meets half of one.
pub(crate) fn append(path: &Path, records: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
    let mut text = Vec::new();
    for record in records {
        serde_json::to_writer(&mut text, &record)?;
        text.push(b'\n');
    }
    let file = File::options().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(&text)).with_context(|| format!("cannot write {}", path.display()))
}

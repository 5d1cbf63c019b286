//! Appends to the run folder's logs.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use tidepool_api::checkpoint::append_to_log;
use tidepool_api::world::Stop;

/// Adds a line for each record, all in one write, so that a reader seldom meets half of one.
///
/// If the log cannot be written, even after waiting for a full disk, `stop` has the run save before it fails.
pub(crate) fn append(path: &Path, records: impl IntoIterator<Item = impl Serialize>, stop: &Stop) -> Result<()> {
    let mut text = Vec::new();
    for record in records {
        serde_json::to_writer(&mut text, &record).with_context(|| format!("cannot write {}", path.display()))?;
        text.push(b'\n');
    }
    if let Err(error) = append_to_log(path, &text) {
        stop.fail(format!("cannot write {}: {error}", path.display()));
    }
    Ok(())
}

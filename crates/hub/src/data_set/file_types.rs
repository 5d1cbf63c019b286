//! Which of a repository's files hold rows, going by their extensions.

use std::collections::HashSet;

use tidepool_quote::quote;

use super::patterns::file_name;

pub(super) const NO_DATA: &str = "it has no Parquet, Arrow, JSON, CSV or TSV files there";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Format {
    Parquet,
    Arrow,
    Json,
    Csv,
    /// `datasets` makes a row of each line. Tidepool does not read it.
    Text,
    /// `datasets` reads the files inside. Tidepool does not.
    Zip,
}

/// Of two extensions that are equally common in a split, the earlier one decides its format.
const EXTENSIONS: [(&str, Format); 11] = [
    ("parquet", Format::Parquet),
    ("arrow", Format::Arrow),
    ("jsonl", Format::Json),
    ("json", Format::Json),
    ("csv", Format::Csv),
    ("zip", Format::Zip),
    ("txt", Format::Text),
    ("tsv", Format::Csv),
    ("ndjson", Format::Json),
    ("gpq", Format::Parquet),
    ("geoparquet", Format::Parquet),
];

/// The endings of files that `datasets` unpacks and Tidepool does not.
const UNREAD_COMPRESSIONS: [&str; 4] = [".zip", ".bz2", ".xz", ".lz4"];

/// Files that usually describe other files, and so decide a split's format only if it has nothing else.
const METADATA_FILES: [&str; 3] = ["metadata.csv", "metadata.jsonl", "metadata.parquet"];

/// Whether `datasets` could take `file` for a table or for text.
pub(super) fn is_data(file: &str) -> bool {
    formats_of(file).next().is_some()
}

/// Keeps the files of the commonest format, for a split that was told from their names.
pub(super) fn keep_commonest(mut files: Vec<&str>) -> Result<Vec<&str>, String> {
    let commonest = commonest_format(&files).ok_or(NO_DATA)?;
    files.retain(|file| formats_of(file).any(|format| format == commonest || format == Format::Zip));
    check(files)
}

/// Keeps all the files that a card lists for a split, but for copies of a file in a less common format.
pub(super) fn keep_declared(mut files: Vec<&str>) -> Result<Vec<&str>, String> {
    let commonest = commonest_format(&files).ok_or(NO_DATA)?;
    let is_commonest = |file: &str| formats_of(file).any(|format| format == commonest);
    let originals: HashSet<_> = files.iter().copied().filter(|file| is_commonest(file)).map(stem).collect();
    files.retain(|file| is_commonest(file) || !originals.contains(stem(file)));
    check(files)
}

/// Refuses files that cannot be read, before any is downloaded.
fn check(files: Vec<&str>) -> Result<Vec<&str>, String> {
    let mut seen = HashSet::new();
    for file in &files {
        if UNREAD_COMPRESSIONS.iter().any(|ending| file.ends_with(ending)) {
            return Err(format!("{} is compressed; download and unpack the files, and name those", quote(file)));
        }
        if formats_of(file).all(|format| format == Format::Text) {
            return Err(format!("{} is plain text; save its rows as JSON Lines, and name that file", quote(file)));
        }
        if !seen.insert(file) {
            tracing::warn!("{} matches two patterns of its split, so it is read twice, as in `datasets`", quote(file));
        }
    }
    Ok(files)
}

fn commonest_format(files: &[&str]) -> Option<Format> {
    let (metadata, others): (Vec<&str>, Vec<&str>) =
        files.iter().partition(|file| METADATA_FILES.contains(&file_name(file)));
    let voters = if others.is_empty() { metadata } else { others };
    let count = |extension| voters.iter().flat_map(|file| extensions_of(file)).filter(|one| *one == extension).count();
    let counted = EXTENSIONS.iter().map(|&(extension, format)| (count(extension), format));
    // Of equal counts, `max_by_key` gives the last.
    counted.rev().filter(|(count, _)| *count > 0).max_by_key(|(count, _)| *count).map(|(_, format)| format)
}

/// Every part of the name after a dot counts, as in `train.jsonl.gz`.
fn extensions_of(file: &str) -> impl Iterator<Item = &str> {
    file_name(file).split('.').skip(1)
}

fn formats_of(file: &str) -> impl Iterator<Item = Format> {
    let format_of = |extension| EXTENSIONS.iter().find(|(known, _)| *known == extension).map(|(_, format)| *format);
    extensions_of(file).filter_map(format_of)
}

/// The path without its format and compression.
fn stem(file: &str) -> &str {
    let file = file.trim_end_matches(".gz");
    file.rsplit_once('.').map_or(file, |(stem, _)| stem)
}

//! Globs over the paths of a repository, with the rules of `datasets` for what they leave out.

use glob::{MatchOptions, Pattern};
use tidepool_quote::quote;

/// The files that describe a data set. They match only a pattern that spells out their name.
const DESCRIPTIONS: [&str; 5] =
    ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "dummy_data.zip"];

/// `*` stays within a folder, and `**` crosses any number of them.
const OPTIONS: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: false };

/// The path of `path` within `folder`, with no `.`, `..` or empty part.
pub(super) fn join(folder: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in folder.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// The matches of each pattern in turn. A file that two patterns match comes twice.
pub(super) fn resolve<'a>(patterns: &[String], files: &[&'a str]) -> Result<Vec<&'a str>, String> {
    let mut all = Vec::new();
    for text in patterns {
        let pattern =
            Pattern::new(text).map_err(|error| format!("its card has the bad glob {}: {}", quote(text), error.msg))?;
        let found = matches(&pattern, files);
        if found.is_empty() && !text.contains(['*', '?', '[']) {
            return Err(format!("its card names {}, which is not among its data files", quote(text)));
        }
        all.extend(found);
    }
    Ok(all)
}

/// The `files` that `pattern` matches, in their order.
pub(super) fn matches<'a>(pattern: &Pattern, files: &[&'a str]) -> Vec<&'a str> {
    let text = pattern.as_str();
    let is_wanted = |file: &&str| {
        let is_description = DESCRIPTIONS.contains(&file_name(file)) && file_name(file) != file_name(text);
        !is_description && hidden_parts(file) == hidden_parts(text) && special_folders(file) == special_folders(text)
    };
    files.iter().copied().filter(|file| pattern.matches_with(file, OPTIONS)).filter(is_wanted).collect()
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Counts files and folders such as `.ipynb_checkpoints`. A pattern reaches only as many as it spells out.
fn hidden_parts(path: &str) -> usize {
    path.split('/').filter(|part| part.starts_with('.')).count()
}

/// Counts folders such as `__MACOSX`. A pattern reaches only as many as it spells out.
fn special_folders(path: &str) -> usize {
    path.rsplit('/').skip(1).filter(|folder| folder.starts_with("__")).count()
}

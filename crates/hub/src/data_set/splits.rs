//! Tells the splits of a data set from the paths of its files, where its card does not list them.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use glob::Pattern;
use regex::Regex;

use super::patterns::{file_name, matches};

/// Each split's name and files.
type Splits<'a> = Vec<(String, Vec<&'a str>)>;

/// The words that put a file in a split. Its files are ordered by word first, and only then by path.
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// What may stand next to a word. In the globs below it is written `|`, and the word is `WORD`.
const BOUNDARY: &str = "[-._ 0-9]";
const WORD_IN_FOLDER: [&str; 4] = ["**/WORD/**", "**/WORD|*/**", "**/*|WORD/**", "**/*|WORD|*/**"];
const WORD_IN_FILE_NAME: [&str; 2] = ["**/WORD|*", "**/*|WORD|*"];

/// As in `train-00003-of-00008.parquet`: what comes before the numbers, the number of shards, and what comes after.
static SHARD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*)-[0-9]{5}-of-([0-9]{5})([^/]*\.[^/]*)$").expect("the pattern is valid"));
static SPLIT_NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^\w+(\.\w+)*$").expect("the pattern is valid"));

/// The splits of those `files` that are within `folder`. The first rule that finds any split decides them all.
///
/// If the user has `asked` for a name that no rule knows, the files that have it as a word are one more split.
pub(super) fn infer<'a>(files: &[&'a str], folder: &str, asked: Option<&str>) -> Splits<'a> {
    let finder = Finder { files, folder };
    let mut splits = finder.by_shard_name();
    for globs in [&WORD_IN_FOLDER[..], &WORD_IN_FILE_NAME] {
        if splits.is_empty() {
            splits = finder.by_keyword(globs);
        }
    }
    if splits.is_empty() {
        splits.push(("train".into(), finder.find("**")));
    }
    let is_new =
        |name: &&str| KEYWORDS.iter().all(|(split, _)| split != name) && splits.iter().all(|(split, _)| split != name);
    if let Some(name) = asked.filter(is_new) {
        let mut named = finder.with_words(&[&WORD_IN_FOLDER[..], &WORD_IN_FILE_NAME].concat(), &[name]);
        named.sort_unstable();
        named.dedup();
        splits.push((name.into(), named));
    }
    splits.retain(|(_, files)| !files.is_empty());
    splits
}

/// Like [`infer`], within the top folder `name`, or else within any folders of that name. `None` if there are none.
pub(super) fn infer_in_folders_named<'a>(files: &[&'a str], name: &str, asked: Option<&str>) -> Option<Splits<'a>> {
    if files.iter().any(|file| file.starts_with(&format!("{name}/"))) {
        return Some(infer(files, name, asked));
    }
    let inside = Vec::from_iter(files.iter().copied().filter(|file| file.contains(&format!("/{name}/"))));
    (!inside.is_empty()).then(|| infer(&inside, "", asked))
}

/// A pattern for the names of some shards of which `files` has too few, by the count that those names state.
pub(super) fn missing_shard(files: &[&str]) -> Option<String> {
    let mut tables = BTreeMap::<_, HashSet<_>>::new();
    for file in files {
        let Some(shard) = SHARD.captures(file) else { continue };
        let (_, [table, count, _]) = shard.extract();
        tables.entry((table, count)).or_default().insert(file);
    }
    let ((table, count), _) =
        tables.into_iter().find(|((_, count), shards)| count.parse().is_ok_and(|count: usize| shards.len() < count))?;
    Some(format!("{table}-*-of-{count}"))
}

struct Finder<'a, 'b> {
    files: &'b [&'a str],
    folder: &'b str,
}

impl<'a> Finder<'a, '_> {
    /// The layout that `push_to_hub` writes, in which a split may have any name.
    fn by_shard_name(&self) -> Splits<'a> {
        let mut splits = BTreeMap::<String, Vec<_>>::new();
        for file in self.find("data/*") {
            if let Some(shard) = SHARD.captures(file_name(file)) {
                splits.entry(shard[1].into()).or_default().push(file);
            }
        }
        let are_names_valid = splits.keys().all(|name| SPLIT_NAME.is_match(name));
        if are_names_valid { splits.into_iter().collect() } else { Vec::new() }
    }

    fn by_keyword(&self, globs: &[&str]) -> Splits<'a> {
        let splits = KEYWORDS.iter().map(|(split, words)| (split.to_string(), self.with_words(globs, words)));
        splits.filter(|(_, files)| !files.is_empty()).collect()
    }

    fn with_words(&self, globs: &[&str], words: &[&str]) -> Vec<&'a str> {
        let mut found = Vec::new();
        for word in words {
            for glob in globs {
                found.extend(self.find(&glob.replace('|', BOUNDARY).replace("WORD", &Pattern::escape(word))));
            }
        }
        found
    }

    fn find(&self, glob: &str) -> Vec<&'a str> {
        let glob = format!("{}/{glob}", Pattern::escape(self.folder));
        Pattern::new(glob.trim_start_matches('/')).map(|pattern| matches(&pattern, self.files)).unwrap_or_default()
    }
}

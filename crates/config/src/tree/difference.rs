//! The settings in which two trees differ.

use std::fmt;

use super::{Node, Value};

/// One setting with two values.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The setting, as `--set` spells it.
    pub path: String,
    /// What it was, as RON.
    pub old: String,
    /// What it is now.
    pub new: String,
}

impl Difference {
    /// Whether it is in `setting`, or in something that `setting` holds.
    pub fn is_within(&self, setting: &str) -> bool {
        self.path.strip_prefix(setting).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "`{}` was {} and is now {}", self.path, self.old, self.new)
    }
}

impl Node {
    /// Adds the innermost values in which `new` differs. The order of a map's keys does not count.
    pub(crate) fn compare(&self, new: &Self, path: &str, found: &mut Vec<Difference>) {
        match self.pair_children(new) {
            Some(pairs) => pairs.iter().for_each(|(step, old, new)| old.compare(new, &format!("{path}{step}"), found)),
            None if self.to_line() == new.to_line() => {}
            None => found.push(Difference {
                path: path.trim_start_matches('.').into(),
                old: self.to_line(),
                new: new.to_line(),
            }),
        }
    }

    /// None unless both are groups with the same keys or the same length.
    fn pair_children<'a>(&'a self, new: &'a Self) -> Option<Vec<(String, &'a Self, &'a Self)>> {
        let Value::Group(old) = &self.value else { return None };
        let Value::Group(new) = &new.value else { return None };
        if old.name != new.name || old.entries.len() != new.entries.len() {
            return None;
        }
        let pairs = old.entries.iter().enumerate().map(|(index, entry)| match entry.key_text() {
            None => Some((format!("[{index}]"), &entry.node, &new.entries[index].node)),
            Some(key) => {
                let twin = new.entries.iter().find(|other| other.key_text().as_ref() == Some(&key))?;
                Some((format!(".{key}"), &entry.node, &twin.node))
            }
        });
        pairs.collect()
    }
}

//! The keys that any row of a data set has, so that Python code can be given `None` where a row lacks one.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::RawValue;

/// Columns, the keys of a column's object, and the keys of an object in that.
const MAX_DEPTH: usize = 3;
/// An object with more keys than this over all rows is a map of data, whose keys would fill memory.
const MAX_KEYS: usize = 256;

/// The keys of the objects at one place in the rows, each with the keys below it.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct KeyTree(BTreeMap<String, KeyTree>);

impl KeyTree {
    /// Adds the keys of a row.
    pub fn add(&mut self, row: &RawValue) {
        self.add_to_depth(row, MAX_DEPTH);
    }

    /// Adds the keys of another data set.
    pub fn merge(&mut self, other: Self) {
        for (key, below) in other.0 {
            self.0.entry(key).or_default().merge(below);
        }
    }

    fn add_to_depth(&mut self, value: &RawValue, depth: usize) {
        if depth == 0 || !value.get().starts_with('{') {
            return;
        }
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(value.get()).unwrap_or_default();
        for (key, field) in fields {
            if self.0.len() < MAX_KEYS || self.0.contains_key(&key) {
                self.0.entry(key).or_default().add_to_depth(field, depth - 1);
            }
        }
    }
}

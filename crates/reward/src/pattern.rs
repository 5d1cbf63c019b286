//! Regular expressions that are part of the source.

use regex::Regex;

/// Compiles `text`, which is known to be valid.
pub(crate) fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

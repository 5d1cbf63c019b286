//! Rewrites LaTeX so that two ways to typeset one expression become the same text.

use std::sync::LazyLock;

use regex::Regex;

use crate::pattern::pattern;

/// Patterns and what replaces each, in the order in which they apply.
const SYNONYMS: [(&str, &str); 16] = [
    (r"\\(?:left|right)\b|\\displaystyle\b|\\!\s*|\$\.$|\\?\$", ""),
    (r"\\[,;: ]|\\q?quad\b|\s", " "),
    (r"\s*\{,\}", ","),
    (r"[−–]", "-"),
    (r"π", r"\pi "),
    (r"\\[dtc]frac", r"\frac"),
    (r"\\(?:text(?:bf|it|rm|normal)|math(?:rm|bf|it)|mbox)\b", r"\text"),
    (r"\\times\b|\\times([0-9])|×", r"\cdot $1"),
    (r"\\leq\b|\\leq([0-9])|≤", r"\le $1"),
    (r"\\geq\b|\\geq([0-9])|≥", r"\ge $1"),
    (r"\\%| percent\b", "%"),
    (r"(^|[(\[,] *)\+ *\\infty", r"$1\infty"),
    (r"\\(sqrt|frac) *([0-9])", r"\$1{$2}"),
    (r"\\(sqrt|frac) +([a-z])", r"\$1{$2}"),
    (r"(\\frac\{(?:[^{}]|\{[^{}]*\})*\}) *([0-9])", "$1{$2}"),
    (r"([\^_]) *([0-9]+|[a-zA-Z]|\\circ)", "$1{$2}"),
];

/// `text` with one spelling for each command, braces around every argument, and plain spaces for all spacing.
pub(crate) fn standardise(text: &str) -> String {
    static RULES: LazyLock<[(Regex, &str); SYNONYMS.len()]> =
        LazyLock::new(|| SYNONYMS.map(|(synonyms, standard)| (pattern(synonyms), standard)));
    let mut text = text.trim().to_owned();
    for (synonyms, standard) in RULES.iter() {
        text = synonyms.replace_all(&text, *standard).into_owned();
    }
    text.trim().into()
}

/// `text` without its spaces, except between digits, where they keep `2 3` from becoming `23`.
pub(crate) fn without_spacing(text: &str) -> String {
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    let mut joined = String::new();
    for piece in text.split_whitespace() {
        if joined.ends_with(is_numeric) && piece.starts_with(is_numeric) {
            joined.push(' ');
        }
        joined += piece;
    }
    joined
}

/// Splits `{inside}rest` at the brace that closes the first.
pub(crate) fn split_group(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start().strip_prefix('{')?;
    let mut depth = 1;
    let end = text.find(|character| {
        depth += i64::from(character == '{') - i64::from(character == '}');
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

/// Splits `text` at the commas that are outside all brackets. `None` if the brackets do not pair up.
pub(crate) fn split_items(text: &str) -> Option<Vec<&str>> {
    let mut items = Vec::new();
    let mut depth = 0_usize;
    let mut start = 0;
    for (index, character) in text.char_indices() {
        match character {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.checked_sub(1)?,
            ',' if depth == 0 => {
                items.push(&text[start..index]);
                start = index + 1;
            }
            _ => {}
        }
    }
    items.push(&text[start..]);
    (depth == 0).then_some(items)
}

//! Prints results to standard output.

use std::io::{self, Write};

/// Prints `line`. A closed pipe is no error.
pub fn print_result(line: &str) {
    let _ = writeln!(io::stdout(), "{}", as_plain_text(line));
}

/// Prints `value`. JSON escapes most control characters itself. The rest get the same form, so that it stays JSON.
pub fn print_json(value: &serde_json::Value) {
    let escaped = |c: char| if c.is_control() && c != '\n' { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    print_result(&String::from_iter(format!("{value:#}").chars().map(escaped)));
}

/// Escapes control characters. Messages quote files and paths, which must not drive the terminal.
pub fn as_plain_text(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && !['\n', '\t'].contains(&c) { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

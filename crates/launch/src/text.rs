//! Lays out reports for a terminal.

/// Lines that each start with a label.
pub fn labelled(lines: &[(&str, String)]) -> String {
    lines.iter().map(|(label, text)| format!("{label:<16}{text}\n")).collect()
}

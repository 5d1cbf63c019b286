//! Text for a terminal.

/// One line that cannot drive a terminal, or turn the direction of what follows it.
pub fn plain(text: &str) -> String {
    let is_special = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_special(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Rows in columns. One whose cells below the header all start with a digit or are a dash is set right.
pub fn table(rows: &[Vec<String>]) -> String {
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| plain(cell)))));
    let is_figure = |cell: &str| cell == "-" || cell.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit());
    let layouts = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(|column| {
        (
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0),
            rows[1..].iter().all(|row| is_figure(&row[column])),
        )
    }));
    let cell = |(text, &(width, is_right)): (&String, &(usize, bool))| {
        if is_right { format!("{text:>width$}") } else { format!("{text:<width$}") }
    };
    rows.iter()
        .map(|row| format!("{}\n", Vec::from_iter(row.iter().zip(&layouts).map(cell)).join("  ").trim_end()))
        .collect()
}

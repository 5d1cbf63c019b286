//! Makes users' text fit to appear in a one-line message.

const MAX_CHARACTERS: usize = 60;

/// `text` cut to a readable length, with line breaks and control characters escaped.
pub fn shorten(text: &str) -> String {
    shorten_to(text, MAX_CHARACTERS)
}

/// As [`shorten`], for text that is itself a message and so deserves more room.
pub fn shorten_message(text: &str) -> String {
    shorten_to(text, 5 * MAX_CHARACTERS)
}

/// `text`, shortened, in backticks.
pub fn quote(text: &str) -> String {
    format!("`{}`", shorten(text))
}

fn shorten_to(text: &str, max_characters: usize) -> String {
    let mut characters = text.chars();
    let mut short = String::new();
    for character in characters.by_ref().take(max_characters) {
        match character {
            '"' | '\'' | '\\' => short.push(character),
            _ => short.extend(character.escape_debug()),
        }
    }
    if characters.next().is_some() {
        short.push_str("...");
    }
    short
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_control_characters_and_cuts_between_characters() {
        assert_eq!(quote("a\n\"b\"\u{1b}[0m"), r#"`a\n"b"\u{1b}[0m`"#);
        assert_eq!(shorten(&"é".repeat(61)), "é".repeat(60) + "...");
    }
}

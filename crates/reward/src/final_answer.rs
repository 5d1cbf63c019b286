//! Rewards for an answer that the completion marks as final, with `\boxed{}` or `####`.

use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;

use crate::hash_marker::marked_parts;
use crate::pattern::pattern;
use crate::{Attempt, Mark, RewardFunction, answer, latex, unit};

/// 1 if the LaTeX that the function finds in the completion is the answer.
pub(crate) struct FinalAnswer(fn(&str) -> Option<String>);

pub(crate) const BOXED: FinalAnswer = FinalAnswer(last_boxes);
pub(crate) const AFTER_HASHES: FinalAnswer = FinalAnswer(after_hashes);

impl RewardFunction for FinalAnswer {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let is_right = |Attempt { example, text, .. }: &Attempt| {
            let mut answers = example.answers.iter().map(|answer| final_part(answer));
            self.0(text).is_some_and(|given| answers.any(|expected| answer::is_right(&given, &expected)))
        };
        Ok(attempts.iter().map(|attempt| f64::from(is_right(attempt)).into()).collect())
    }

    fn needs_answer(&self) -> bool {
        true
    }
}

/// What counts of a row's answer, which may be a worked solution.
fn final_part(answer: &str) -> String {
    let last_line = answer.trim_end().lines().last().unwrap_or_default();
    after_hashes(last_line).or_else(|| last_boxes(answer)).unwrap_or_else(|| prose_to_latex(undecorated(answer)))
}

/// What follows the last `####` on its line, or else the next line.
fn after_hashes(text: &str) -> Option<String> {
    let answer = marked_parts(text)?.map(undecorated).find(|part| !part.is_empty())?;
    last_boxes(answer).or_else(|| Some(prose_to_latex(answer)))
}

/// `text` without the Markdown, tags, math delimiters and full stop around it.
fn undecorated(text: &str) -> &str {
    static OPENING: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"^(?:[\s#:]|\*\*|\\[(\[]|<[a-z_]{2,}>|(?i-u:(?:the )?(?:final )?answer(?: is |:|\*\*:)))+")
    });
    static CLOSING: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:[\s#]|\*\*|\\[)\]]|</[a-z_]+>|<\|[a-z_]+\|>)+$"));
    let without_closing = |text: &'_ str| CLOSING.find(text).map_or(text.len(), |found| found.start());
    let text = &text[OPENING.find(text).map_or(0, |found| found.end())..];
    let text = &text[..without_closing(text)];
    let text = text.strip_suffix('.').unwrap_or(text);
    &text[..without_closing(text)]
}

/// Turns a quantity such as `€70 000`, `48°` or `18 eggs` into LaTeX. Any other text is taken to be LaTeX already.
fn prose_to_latex(text: &str) -> String {
    static QUANTITY: LazyLock<Regex> = LazyLock::new(|| {
        let number = r"[1-9][0-9]{0,2}(?: [0-9]{3})+|[0-9](?:[0-9,./]*[0-9])?";
        pattern(&format!(r"^([-−–]?)\\?[$€£¥₹]?({number})(?:°[CF]?|[$€£])?(?:\*\*)?( *)([\pL /.-]*)(\^[23]|[²³])?$"))
    });
    let Some(found) = QUANTITY.captures(text) else { return text.into() };
    let number = format!("{}{}", &found[1], found[2].replace(' ', ""));
    let words = &found[4];
    let power = found.get(5).map_or("", |power| if power.as_str().ends_with(['2', '²']) { "^2" } else { "^3" });
    let is_variable = words.len() == 1 && found[3].is_empty();
    if words.is_empty() && power.is_empty() {
        number
    } else if words == "percent" {
        number + "%"
    } else if unit::is_unit(words) && !is_variable && !words.starts_with('-') {
        format!(r"{number}\text{{{words}}}{power}")
    } else {
        text.into()
    }
}

/// What the last `\boxed{}` holds. As in math-verify, boxes that stand together are one answer, a list, so that
/// `\boxed{7} or \boxed{8}` is not 8.
fn last_boxes(text: &str) -> Option<String> {
    const COMMAND: &str = r"\boxed";
    let (mut before, from_box) = text.rsplit_once(COMMAND)?;
    let (last, after) = latex::split_group(from_box)?;
    let ends_formula =
        ["$", r"\)", r"\]"].iter().any(|end| after.trim_start_matches([' ', '\n', '.']).starts_with(end));
    let mut contents = vec![last.trim()];
    while let Some((earlier, from_box)) = before.rsplit_once(COMMAND) {
        let Some((content, gap)) = latex::split_group(from_box) else { break };
        if !answer::is_right(content, contents[contents.len() - 1]) {
            match read_gap(gap, ends_formula) {
                Gap::Lists => contents.push(content.trim()),
                Gap::Separates => break,
                Gap::Unclear => return None,
            }
        } else if gap.chars().count() >= NEAR_CHARACTERS {
            break;
        }
        before = earlier;
    }
    contents.reverse();
    Some(contents.join(", "))
}

/// math-verify joins boxes with fewer characters between them, whatever those say.
const NEAR_CHARACTERS: usize = 10;
/// math-verify joins boxes with fewer characters between them, if those include a comma, `and` or `or`.
const SENTENCE_CHARACTERS: usize = 70;

/// What the text between two boxes makes of them.
enum Gap {
    /// Both are part of the answer.
    Lists,
    /// The later one replaces the earlier.
    Separates,
    /// It could be either, so the completion has no one answer.
    Unclear,
}

/// `ends_formula` says whether a math delimiter follows the last box.
fn read_gap(gap: &str, ends_formula: bool) -> Gap {
    static LISTING: LazyLock<Regex> = LazyLock::new(|| {
        let filler = r"(?:[\s$}]|\\[()\[\]]|\\q?quad|\\text\{)*";
        pattern(&format!(r"^{filler}(?:,|,? ?and|,? ?or){filler}(?:[a-z] *= *)?$"))
    });
    static CONJUNCTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u:\b(?:and|or)\b)|[,;]"));
    static HEDGE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u:\b(?:or|maybe|perhaps|possibly)\b)"));
    let length = gap.chars().count();
    let is_near = length < NEAR_CHARACTERS || (length < SENTENCE_CHARACTERS && CONJUNCTION.is_match(gap));
    let starts_formula = ["$", r"\(", r"\["].iter().any(|start| gap.contains(start));
    if LISTING.is_match(gap) {
        Gap::Lists
    } else if is_near && (HEDGE.is_match(gap) || !(starts_formula && ends_formula)) {
        Gap::Unclear
    } else {
        Gap::Separates
    }
}

//! The reward for a completion whose last number is the answer.

use std::sync::LazyLock;

use anyhow::Result;
use regex::{Match, Regex};
use tidepool_config::input_error;

use super::number::{Number, pattern};
use super::{Attempt, Mark, RewardFunction, latex, unit};
use crate::Example;
use crate::quote::quote;

/// 1 if the completion's last number equals the answer, and is not just a part of some other value.
pub(super) struct LastNumber;

impl RewardFunction for LastNumber {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let score = |Attempt { example, text, .. }: &Attempt| {
            let answers = example.answers.iter().map(|answer| expected(answer)).collect::<Result<Vec<_>>>()?;
            let given = numerals_in(text).last().and_then(|numeral| read_in_context(text, numeral));
            Ok(f64::from(given.is_some_and(|given| answers.iter().any(|answer| given.matches(answer)))).into())
        };
        attempts.iter().map(score).collect()
    }

    fn needs_answer(&self) -> bool {
        true
    }

    fn check(&self, example: &Example) -> Result<()> {
        example.answers.iter().try_for_each(|answer| expected(answer).map(drop))
    }
}

/// The one number of a row's answer.
fn expected(answer: &str) -> Result<Number> {
    let answer = answer.rsplit_once("####").map_or(answer, |(_, last_part)| last_part).trim();
    let problem = match Vec::from_iter(numerals_in(answer))[..] {
        [] => "has no number; correct it",
        [numeral] => match read_in_context(answer, numeral) {
            Some(number) => return Ok(number),
            None => "is more than a number; correct it",
        },
        _ => "has several numbers; end it with `#### n` to say which counts",
    };
    Err(input_error!(
        "the answer {} {problem}, or use `boxed` or `exact_match` in place of `last_number`",
        quote(answer)
    ))
}

/// The unsigned decimals and fractions in `text`, from left to right. The power of a unit, as in `cm^2`, is none.
fn numerals_in(text: &str) -> impl Iterator<Item = Match<'_>> {
    static NUMERAL: LazyLock<Regex> = LazyLock::new(|| {
        let unit_power = r"(?:(?-u:\b)(?:[cmk]?m|ft|in|units?)|\\(?:text|mathrm)\{[a-z ]+\})\^(?:[23]|\{[23]\})";
        let fraction = r"(?:[0-9]+ ?)?\\[dt]?frac(?:\{-?[0-9]+\}|[0-9]){2}";
        // Only groups of three are thousands, so `1,2,3` stays a list.
        let thousands = r"[1-9][0-9]{0,2}(?:(?:,|\{,\}|,\\!| )[0-9]{3})+";
        let rest = r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?(?:/[0-9]+)?";
        pattern(&format!(r"{unit_power}|{fraction}|(?:{thousands}|[0-9]+){rest}[0-9]*"))
    });
    NUMERAL.find_iter(text).filter(|found| !found.as_str().contains('^'))
}

/// The value of `numeral` with its sign and any percent sign, unless it is only a part of an expression or a list.
fn read_in_context(text: &str, numeral: Match) -> Option<Number> {
    static PERCENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ ?(?:\\?%|percent(?-u:\b))"));
    static SIGN: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:^|[^-])([-−–])$|[={$(] ?([-−–]) $|^([−–]) $"));
    let mut before = &text[..numeral.start()];
    let after = &text[numeral.end()..];
    let mut spelling = latex::standardise(numeral.as_str()).replace([',', ' '], "").replace('e', "E");

    // The point belongs to `.5`, but not to `Done.5` or `so...5`.
    let ends_sentence = |text: &str| text.ends_with(|last: char| last.is_ascii_alphanumeric() || ".)]%".contains(last));
    if let Some(before_point) = before.strip_suffix('.').filter(|text| !ends_sentence(text)) {
        spelling.insert(0, '.');
        before = before_point;
    }
    before = before.trim_end_matches(['$', '€', '£', '¥', '₹', '\\']);
    if is_operand(before, after) || is_list_item(before, after) {
        return None;
    }
    if let Some(sign) = SIGN.captures(before).and_then(|found| found.iter().skip(1).flatten().next()) {
        if is_operand(&before[..sign.start()], after) || is_list_item(&before[..sign.start()], after) {
            return None;
        }
        spelling.insert(0, '-');
    }
    if PERCENT.is_match(after) {
        spelling.push('%');
    }
    Number::parse(&spelling)
}

/// Whether the number between `before` and `after` is part of a larger value, as 2 is of `1+2`, `\sqrt{2}` and `2x`.
fn is_operand(before: &str, after: &str) -> bool {
    static LEADS_IN: LazyLock<Regex> = LazyLock::new(|| {
        let operand = r"(?:[0-9)}%π]|(?:^|[^a-zA-Z</])[a-zA-Z]|\\[a-z]+)";
        let command = r"\\(?:sqrt|[dt]?frac|log|ln|sin|cos|tan|times|cdot|div|pm|[lgn]eq?|pi)";
        let contexts = [
            &format!(r"{operand} ?[-−–+*/<>] ?\(?"),
            &format!(r"(?:{command}|[\^√×÷±≤≥≠]) ?[({{]?"),
            r"[a-zA-Z][-−–(]?|[0-9](?:[:.]|\*\*| ?\\[,; ] ?| x )|[a-zA-Z0-9]_\{?|[}\]]\{|(?:^| )[—-]\(|(?:^| )—",
            r"(?-u:\b)(?:(?:more|less|fewer|greater) than|at (?:least|most)|not|negative|minus) ",
        ];
        pattern(&format!("(?:{})$", contexts.join("|")))
    });
    static GOES_ON: LazyLock<Regex> = LazyLock::new(|| {
        let command = r"\\(?:pi|sqrt|[dt]?frac|times|cdot|div|pm|overline|infty|[lg]eq?(?-u:\b))";
        pattern(&format!(
            r"^(?:\.? ?{command}| ?[π√²³½¼¾]|\^\{{?[a-z]| ?[-+*/<>] ?(?:[b-z](?-u:\b)|\\[a-z]{{2}})|, ?[-+]?\\infty)"
        ))
    });
    static NEXT_WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"^( ?(?:\\text\{ ?)?)([a-zA-Z]+)"));
    let is_changed_by_word = NEXT_WORD.captures(after).is_some_and(|found| {
        let (_, [gap, word]) = found.extract();
        let is_variable = match gap {
            "" => word.len() == 1 || !unit::is_word(word),
            _ => !unit::is_word(word) && !["I", "so", "as", "if", "we", "it", "up", "no", "do"].contains(&word),
        };
        is_variable || unit::changes_value(word)
    });
    LEADS_IN.is_match(before) || GOES_ON.is_match(after) || is_changed_by_word
}

/// Whether the number ends a list of numbers, as 6 does in `(5, 6)` and `5 or 6`, but not in `of the 5, 6 are left`.
fn is_list_item(before: &str, after: &str) -> bool {
    static ALTERNATIVE: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?:[0-9]\}?\$?,?(?: or |\s*\\text\{ ?or ?\} ?)(?:[a-z] ?= ?)?|[0-9],|[0-9] )$"));
    static COMMA: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?:[0-9}]|\\infty|\\pi)(?:, ?| and |\s*\\text\{ ?and ?\} ?)$"));
    let starts_clause = after.strip_prefix(' ').is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    ALTERNATIVE.is_match(before) || (COMMA.is_match(before) && !starts_clause)
}

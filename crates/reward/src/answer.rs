//! Says whether two spellings are one answer. It does no algebra: what it cannot read, it compares as text.
//!
//! The rules follow math-verify's, and are stricter wherever that accepts a wrong answer.

use std::sync::LazyLock;

use regex::Regex;

use crate::number::{MAX_ANSWER_BYTES, Number};
use crate::pattern::pattern;
use crate::{latex, unit};

/// Whether `given` is the answer `expected`. Both are LaTeX.
pub(crate) fn is_right(given: &str, expected: &str) -> bool {
    static JSON_EXPONENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^-?[0-9.]+e[+-]?[0-9]+$"));
    if given.len().max(expected.len()) > MAX_ANSWER_BYTES {
        return given.trim() == expected.trim();
    }
    // In LaTeX `e` is Euler's number, but data files hold very small and very large answers as `1e-05`.
    if JSON_EXPONENT.is_match(expected) {
        let [given, expected] = [given, expected].map(|text| Answer::read(&text.replace('e', "E")));
        return given.matches(&expected);
    }
    Answer::read(given).matches(&Answer::read(expected)) && !differ_in_a_constant(given, expected)
}

/// Whether math-verify reads a letter as a constant in only one of the two, and so rejects the answer.
fn differ_in_a_constant(given: &str, expected: &str) -> bool {
    // An `i` is imaginary only if it stands alone, as in `2 i` but not in `2i`.
    static LONE_I: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u:\b)i(?-u:\b)"));
    // Outside `\text{}` a word is a product, in which `e` is Euler's number and `E` is not.
    static BARE_WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*[a-zA-Z]{2,}\s*$"));
    // A subscript is an index, with or without its braces.
    let has_lone_i = |text: &str| LONE_I.is_match(&text.replace("_{i}", "_i"));
    let differ_in_i = has_lone_i(given) != has_lone_i(expected);
    let are_bare_words = BARE_WORD.is_match(given) && BARE_WORD.is_match(expected);
    let differ_in_e = are_bare_words && given.contains('E') != expected.contains('E');
    differ_in_i || differ_in_e
}

struct Answer {
    value: Value,
    /// Empty if there is none.
    unit: String,
    /// The 2 of `cm^2`.
    unit_power: Option<char>,
}

impl Answer {
    fn read(text: &str) -> Self {
        static CONJUNCTION: LazyLock<Regex> =
            LazyLock::new(|| pattern(r",? *(?:\\text\{ *(?:and|or) *\}| (?:and|or) )"));
        static THOUSANDS: LazyLock<Regex> = LazyLock::new(|| pattern(r"^-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?$"));
        let text = latex::standardise(text);
        // Between solutions, `and` and `or` only list them. Between inequalities they differ.
        let has_inequality = ["<", ">", r"\le", r"\ge", r"\ne"].iter().any(|sign| text.contains(sign));
        let text = if has_inequality { text.as_str().into() } else { CONJUNCTION.replace_all(&text, ", ") };
        let (value, unit) = split_unit(&text).unwrap_or((&text, ""));
        // Only a whole answer can have thousands: `12, 100` is a list, and `(12,100)` a pair.
        let value = if THOUSANDS.is_match(value) { value.replace(',', "") } else { latex::without_spacing(value) };
        let has_power = |power: &char| !unit.is_empty() && text.ends_with(&format!("^{{{power}}}"));
        Self { value: Value::read(&value), unit: unit.into(), unit_power: ['2', '3'].into_iter().find(has_power) }
    }

    fn matches(&self, expected: &Self) -> bool {
        let powers_differ = self.unit_power.zip(expected.unit_power).is_some_and(|(given, expected)| given != expected);
        self.value.matches(&expected.value) && !powers_differ && !unit::contradict(&self.unit, &expected.unit)
    }
}

/// Splits `15\text{ cm}^{2}` or `15 cm` into the value and its unit.
fn split_unit(text: &str) -> Option<(&str, &str)> {
    static IN_TEXT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(.+?) *\\text\{([^{}]*)\}(?:\^\{[23]\})?$"));
    static BARE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(.*[0-9}])( *)((?:square )?[a-z]+)$"));
    if let Some(found) = IN_TEXT.captures(text) {
        let (_, [value, unit]) = found.extract();
        let is_temperature = value.ends_with(r"^{\circ}") && ["C", "F"].contains(&unit.trim());
        return (!value.contains(r"\text") && (is_temperature || unit::is_unit(unit))).then_some((value, unit));
    }
    let (_, [value, gap, unit]) = BARE.captures(text)?.extract();
    let is_variable = unit.len() == 1 && gap.is_empty();
    (!is_variable && unit.split(' ').all(unit::is_bare_unit)).then_some((value, unit))
}

enum Value {
    Number(Number),
    /// A tuple or an interval.
    Sequence {
        brackets: (char, char),
        items: Vec<Value>,
    },
    /// Solutions in any order, with or without `\{ \}`.
    Set(Vec<Value>),
    /// A value with a name, as in `x=5`.
    Named {
        name: String,
        value: Box<Value>,
    },
    /// A word or the letter of a choice, in lower case.
    Word(String),
    /// An answer of no other kind, which is compared as text.
    Text(String),
}

impl Value {
    /// Reads standardised LaTeX that has no spacing.
    fn read(text: &str) -> Self {
        match latex::split_items(text) {
            Some(items) if items.len() > 1 => Self::Set(items.into_iter().map(Self::read).collect()),
            _ => Self::read_equation(text)
                .or_else(|| Self::read_word(text))
                .or_else(|| Self::read_brackets(text))
                .unwrap_or_else(|| Self::read_term(text)),
        }
    }

    fn read_equation(text: &str) -> Option<Self> {
        static NAMED: LazyLock<Regex> = LazyLock::new(|| {
            let variable = r"(?:[a-zA-Z]|\\(?:alpha|beta|theta|phi|lambda|mu|omega))(?:_\{[a-z0-9]+\})?";
            pattern(&format!(r"^({variable}|[A-Z]{{2}}|\([a-z](?:,[a-z])+\))(?:=([^=<>]+)|\\in([(\[].+))$"))
        });
        static WORKED: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:[0-9.+*/()-]|\\cdot)+=(-?[0-9.]+)$"));
        if let Some(found) = WORKED.captures(text) {
            return Some(Self::read_term(&found[1]));
        }
        let (_, [name, value]) = NAMED.captures(text)?.extract();
        Some(Self::Named { name: name.into(), value: Box::new(Self::read(value)) })
    }

    fn read_word(text: &str) -> Option<Self> {
        static WORD: LazyLock<Regex> = LazyLock::new(|| {
            pattern(r"^(?:\\text\{\(([A-Ea-e])\)\}|\\text\{([a-zA-Z]+)\}|([A-E]|[a-zA-Z][a-z]{2,}|[Nn]o))$")
        });
        let (_, [word]) = WORD.captures(text)?.extract();
        Some(Self::Word(word.to_lowercase()))
    }

    fn read_brackets(text: &str) -> Option<Self> {
        let read_items = |inside| Some(Vec::from_iter(latex::split_items(inside)?.into_iter().map(Self::read)));
        if let Some(inside) = text.strip_prefix(r"\{").and_then(|rest| rest.strip_suffix(r"\}")) {
            return read_items(inside).map(Self::Set);
        }
        let mut items = read_items(text.strip_prefix(['(', '['])?.strip_suffix([')', ']'])?)?;
        let brackets = (text.chars().next()?, text.chars().next_back()?);
        if brackets == ('(', ')') && items.len() == 1 {
            return items.pop();
        }
        Some(Self::Sequence { brackets, items })
    }

    fn read_term(text: &str) -> Self {
        static IN_TEXT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\\text\{([1-9][0-9]*|0)\}$"));
        // The dot in `2\cdot\pi` says nothing, unlike that in `2\cdot3` or `2\cdot\frac{1}{2}`.
        static IDLE_DOT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(^-?[0-9]+)\\cdot(\\pi|\\sqrt|[a-z])"));
        let number = IN_TEXT.replace(text.strip_suffix(r"^{\circ}").unwrap_or(text), "$1");
        Number::parse(&number).map_or_else(|| Self::Text(IDLE_DOT.replace(text, "$1$2").into()), Self::Number)
    }

    fn matches(&self, expected: &Self) -> bool {
        match (self, expected) {
            (Self::Number(given), Self::Number(expected)) => given.matches(expected),
            (Self::Word(given), Self::Word(expected)) => given == expected,
            (Self::Text(given), Self::Text(expected)) => !given.is_empty() && given == expected,
            (Self::Text(letter), Self::Word(word)) | (Self::Word(word), Self::Text(letter)) => letter == word,
            (Self::Named { name, value }, Self::Named { name: expected_name, value: expected }) => {
                name == expected_name && value.matches(expected)
            }
            (Self::Named { value, .. }, _) => value.matches(expected),
            (_, Self::Named { value, .. }) => self.matches(value),
            (Self::Sequence { brackets, items }, Self::Sequence { brackets: expected_brackets, items: expected }) => {
                brackets == expected_brackets && match_in_order(items, expected)
            }
            (Self::Set(items), Self::Set(expected)) => match_in_any_order(items, expected),
            _ => false,
        }
    }

    fn name(&self) -> Option<&str> {
        match self {
            Self::Named { name, .. } => Some(name),
            _ => None,
        }
    }
}

fn match_in_order(given: &[Value], expected: &[Value]) -> bool {
    // Names could give the items another order, as in `(y=1, x=2)`.
    let is_same = |(given, expected): (&Value, &Value)| given.name() == expected.name() && given.matches(expected);
    given.len() == expected.len() && given.iter().zip(expected).all(is_same)
}

fn match_in_any_order(given: &[Value], expected: &[Value]) -> bool {
    // `1, 2` does not say which of `x=1, y=2` is which, so names may be left out only if they are all the same.
    let has_several_names = |items: &[Value]| {
        let mut names = items.iter().filter_map(Value::name);
        names.next().is_some_and(|first| names.any(|name| name != first))
    };
    let needs_names = has_several_names(given) || has_several_names(expected);
    let mut unmatched = Vec::from_iter(expected);
    for item in given {
        let is_partner = |other: &&Value| item.matches(other) && (!needs_names || item.name() == other.name());
        let Some(index) = unmatched.iter().position(is_partner) else { return false };
        unmatched.swap_remove(index);
    }
    unmatched.is_empty()
}

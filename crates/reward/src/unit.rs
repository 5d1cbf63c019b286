//! Tells a unit after a number, as in `5 cm` or `5 eggs`, from words that change it, as in `5 xy` or `5 million`.

/// The spellings of each common measure, in the singular.
const MEASURES: [&[&str]; 25] = [
    &["mm", "millimeter", "millimetre"],
    &["cm", "centimeter", "centimetre"],
    &["m", "meter", "metre"],
    &["km", "kilometer", "kilometre"],
    &["in", "inch", "inches"],
    &["ft", "foot", "feet"],
    &["yd", "yard"],
    &["mi", "mile"],
    &["mg", "milligram"],
    &["g", "gram"],
    &["kg", "kilogram"],
    &["oz", "ounce"],
    &["lb", "pound"],
    &["ml", "milliliter", "millilitre"],
    &["l", "liter", "litre"],
    &["gal", "gallon"],
    &["s", "sec", "second"],
    &["min", "minute"],
    &["h", "hr", "hour"],
    &["day"],
    &["week"],
    &["month"],
    &["yr", "year"],
    &["cent"],
    &["dollar"],
];

/// The units that math-verify drops from LaTeX even outside `\text{}`, less those that could be variables.
const BARE_UNITS: &str = "mm cm m km inch inches ft feet yard mile meter metre g kg lb pound liter litre gal gallon \
    sec second min minute hr hour day month yr year cent degree deg mph unit square acre";

/// Words that are too short, or have too few vowels, to be told from a product of variables.
const SHORT_WORDS: &str = "a an of on at by to is sq cu am pm mph kph rpm st nd rd th";

/// Words that scale a number, make it part of an expression, or hedge it.
const QUALIFIERS: &str = "or and not maybe perhaps least most than plus minus negative factorial pi root sqrt sin cos \
    tan log hundred thousand million billion trillion half halve third fourth fifth sixth seventh eighth ninth tenth \
    hundredth thousandth dozen divided multiplied two three four five six seven eight nine ten wrong incorrect";

/// Marks that cannot both describe one answer, though they are not measures.
const OPPOSITES: [[&str; 2]; 4] = [["am", "pm"], ["c", "f"], ["celsius", "fahrenheit"], ["ad", "bc"]];

/// Whether `word`, or its singular, is one of `listed`.
fn is_among<'a>(word: &str, mut listed: impl Iterator<Item = &'a str>) -> bool {
    let word = word.to_lowercase();
    let singular = word.strip_suffix('s').filter(|singular| singular.len() > 1);
    listed.any(|one| one == word || Some(one) == singular)
}

fn words_of(text: &str) -> Vec<String> {
    let words = text.split([' ', '/', '-']).filter(|word| !word.is_empty());
    words.map(|word| word.replace('.', "")).collect()
}

fn measure_of(word: &str) -> Option<usize> {
    MEASURES.iter().position(|spellings| is_among(word, spellings.iter().copied()))
}

/// Whether `word`, right after a number, makes it another number.
pub(crate) fn changes_value(word: &str) -> bool {
    // As a capital it stands for millions, and not for metres.
    if word == "M" {
        return true;
    }
    let word = word.to_lowercase();
    let joins_clauses = ["and", "not", "most", "than", "half"].contains(&word.as_str());
    ["squared", "cubed"].contains(&word.as_str()) || (is_among(&word, QUALIFIERS.split(' ')) && !joins_clauses)
}

/// Whether `word` reads as a word, rather than as variables such as `xy` or `abc`.
pub(crate) fn is_word(word: &str) -> bool {
    let is_abbreviation = word.chars().filter(char::is_ascii_uppercase).count() > 1;
    let word = word.to_lowercase();
    let is_spoken = word.len() > 2 && word.contains(['a', 'e', 'i', 'o', 'u', 'y']);
    let is_run_of_letters = "abcdefghijklmnopqrstuvwxyz".contains(&word);
    let is_listed = measure_of(&word).is_some() || SHORT_WORDS.split(' ').any(|short| short == word);
    word.chars().all(char::is_alphabetic) && (is_listed || ((is_spoken || is_abbreviation) && !is_run_of_letters))
}

/// Whether `text` only says what a number counts or measures.
pub(crate) fn is_unit(text: &str) -> bool {
    let words = words_of(text);
    let starts_as_unit = words.first().is_some_and(|first| first != "a" && !changes_value(first));
    starts_as_unit && words.iter().all(|word| is_word(word) && !is_among(word, QUALIFIERS.split(' ')))
}

/// Whether `word` is a unit even in LaTeX's math mode, where other letters are variables.
pub(crate) fn is_bare_unit(word: &str) -> bool {
    is_among(word, BARE_UNITS.split(' '))
}

/// Whether the two name different measures, as `cm` and `meters` do, or opposites, as `a.m.` and `p.m.` do.
pub(crate) fn contradict(left: &str, right: &str) -> bool {
    let has = |text, mark: &str| words_of(text).iter().any(|word| word.eq_ignore_ascii_case(mark));
    let are_opposite =
        |[one, other]: [&str; 2]| (has(left, one) && has(right, other)) || (has(left, other) && has(right, one));
    let measure = |text| words_of(text).iter().find_map(|word| measure_of(word));
    let measures_differ = measure(left).zip(measure(right)).is_some_and(|(left, right)| left != right);
    measures_differ || OPPOSITES.into_iter().any(are_opposite)
}

//! Gives the cells of a delimited file their types.

use serde_json::value::{RawValue, to_raw_value};
use tidepool_quote::quote;

use crate::formats::columns::folded;
use crate::formats::hints::Hints;

/// How the cells of one column are read.
pub(super) struct Column {
    /// Its place in the header.
    pub index: usize,
    is_text: bool,
    is_answer: bool,
    /// Whether its cells are numbers, lists or objects. That is so only if all of them are JSON.
    is_typed: bool,
    /// Spreadsheets separate cells with semicolons where the decimal sign is a comma.
    may_have_decimal_commas: bool,
    /// Whether some cell shows that its commas mark decimals and not thousands.
    has_decimal_commas: bool,
}

impl Column {
    /// The column as it is read if no cell says otherwise.
    pub fn new(index: usize, name: &str, delimiter: u8, hints: &Hints<'_>) -> Self {
        let is_text = hints.text_columns.contains(&folded(name));
        let is_answer = hints.answer_columns.contains(&folded(name));
        Self {
            index,
            is_text,
            is_answer,
            is_typed: !is_text && !is_answer,
            may_have_decimal_commas: is_answer && delimiter == b';',
            has_decimal_commas: false,
        }
    }

    pub fn learn_from(&mut self, cell: &str) {
        let cell = cell.trim();
        self.is_typed = self.is_typed && (cell.is_empty() || as_json(cell).is_some());
        self.has_decimal_commas |=
            self.decimal_places(cell).is_some_and(|places| places != 3 || cell.starts_with("0,"));
    }

    /// Whether no further cell can change how it is read.
    pub fn is_settled(&self) -> bool {
        !self.is_typed && (self.has_decimal_commas || !self.may_have_decimal_commas)
    }

    /// `cell` as JSON, or what is wrong with it.
    pub fn value(&self, cell: &str) -> Result<Box<RawValue>, String> {
        let trimmed = cell.trim();
        if trimmed.is_empty() {
            return Ok(RawValue::NULL.to_owned());
        }
        let is_messages = self.is_text && trimmed.starts_with('[') && trimmed[1..].trim_start().starts_with('{');
        if (self.is_typed || is_messages)
            && let Some(json) = as_json(trimmed)
        {
            return Ok(json.to_owned());
        }
        if is_messages && trimmed.contains("'role'") {
            return Err("these messages are written as Python; write them as JSON, or save the file as Parquet".into());
        }
        let text = match self.decimal_places(trimmed) {
            Some(_) if self.has_decimal_commas => &trimmed.replace(',', "."),
            Some(_) => {
                let number = quote(trimmed);
                return Err(format!(
                    "the comma in {number} may mark thousands or decimals; write no comma, or a point"
                ));
            }
            None if self.has_decimal_commas && self.decimal_places(&trimmed.replace('.', ",")) == Some(3) => {
                return Err(
                    "other rows have decimal commas, so this point may mark thousands; remove it, or write a comma"
                        .into(),
                );
            }
            None if self.is_answer => trimmed,
            None => cell,
        };
        to_raw_value(text).map_err(|error| error.to_string())
    }

    /// How many digits follow the comma in a number such as `-12,5`, if this column may have such numbers.
    fn decimal_places(&self, cell: &str) -> Option<usize> {
        let (whole, fraction) = cell.strip_prefix('-').unwrap_or(cell).split_once(',')?;
        let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        (self.may_have_decimal_commas && is_digits(whole) && is_digits(fraction)).then_some(fraction.len())
    }
}

/// `cell`, if it is JSON other than a string.
fn as_json(cell: &str) -> Option<&RawValue> {
    serde_json::from_str(cell).ok().filter(|_| !cell.starts_with('"'))
}

//! Reads JSON Lines: UTF-8 text with one object on each line.

use anyhow::Result;
use indexmap::IndexMap;
use serde_json::value::RawValue;
use tidepool_config::{Data, Schema, input_error};

use super::{Example, Prompt, missing_column};
use crate::quote::{quote, shorten_message};

/// One line. Its values stay as text until they are needed, so that numbers keep every digit.
pub(super) struct Row<'a> {
    origin: String,
    values: IndexMap<String, &'a RawValue>,
}

/// The rows of `file`, whose content is `bytes`. There is at least one.
pub(super) fn rows<'a>(file: &'a str, bytes: &'a [u8]) -> Result<impl Iterator<Item = Result<Row<'a>>>> {
    let text = decode(file, bytes)?;
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    // Any line can start with a byte-order mark, since files get concatenated.
    let lines = text.split(ending).map(|line| line.trim_start_matches('\u{feff}').trim_end());
    let mut lines = lines.zip(1_u64..).filter(|(line, _)| !line.is_empty()).peekable();
    if lines.peek().is_none() {
        return Err(input_error!(r#"{file} has no rows; write one JSON object on each line, as {{"prompt": "..."}}"#));
    }
    Ok(lines.map(move |(line, number)| Row::parse(line, format!("{file}:{number}"))))
}

fn decode<'a>(file: &str, bytes: &'a [u8]) -> Result<&'a str> {
    let other_format = match bytes {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => Some("UTF-16 text"),
        [b'P', b'A', b'R', b'1', ..] => Some("a Parquet file"),
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => Some("compressed"),
        _ => None,
    };
    if let Some(format) = other_format {
        return Err(input_error!("{file} is {format}; save it as plain JSON Lines in UTF-8"));
    }
    str::from_utf8(bytes).map_err(|error| {
        let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
        input_error!("{file}:{line}: the text is not UTF-8; save the file with that encoding")
    })
}

impl<'a> Row<'a> {
    fn parse(line: &'a str, origin: String) -> Result<Self> {
        let error = match serde_json::from_str(line) {
            Ok(values) => return Ok(Self { origin, values }),
            Err(error) => error,
        };
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let problem = match line.trim_start().chars().next() {
            Some('[') => "this is a JSON array, but each line must be one object; \
                          `jq -c '.[]'` converts an array of objects"
                .into(),
            Some('{') if error.is_eof() => {
                "the line ends before its object does; each row must be whole and on one line (`jq -c .` joins them)"
                    .into()
            }
            // Python writes these unless told not to.
            Some('{') if ["NaN", "Infinity"].iter().any(|word| rest.starts_with(word)) => {
                format!("column {}: JSON has no NaN or Infinity; write null instead", error.column())
            }
            Some('{') => format!("not valid JSON at column {}: {}; correct the line", error.column(), cause(&error)),
            _ => format!("{} is not a JSON object; write one object on each line", quote(line)),
        };
        Err(input_error!("{origin}: {problem}"))
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Picks out the columns that `schema` has, in TRL's layouts.
    pub fn into_example(self, data: &Data, schema: Schema) -> Result<Example> {
        let prompt = || self.required(&data.prompt_column, "data.prompt_column");
        let (prompt, responses) = match schema {
            Schema::Rollouts => {
                let answer = self.values.get(&data.answer_column).map(|value| {
                    parse_answer(value).map_err(|problem| self.unusable(&data.answer_column, value, problem))
                });
                return Ok(Example::new(prompt()?, answer.transpose()?.flatten(), self.origin));
            }
            Schema::Preferences => {
                let pair =
                    ["chosen", "rejected"].into_iter().map(|column| self.required(column, "a row of preferences"));
                let mut pair = pair.collect::<Result<Vec<_>>>()?;
                let shared = self.optional(&data.prompt_column)?.or_else(|| take_shared_messages(&mut pair));
                (shared.map_or_else(prompt, Ok)?, pair)
            }
            _ => match (self.optional(&data.completion_column)?, self.optional("messages")?, self.optional("text")?) {
                (None, Some(whole), _) | (None, _, Some(whole)) => (whole, Vec::new()),
                (Some(response), ..) => (prompt()?, vec![response]),
                _ => {
                    return Err(self.lacks(
                        &data.completion_column,
                        "there is no `messages` or `text`, and data.completion_column",
                    ));
                }
            },
        };
        Ok(Example { responses, ..Example::new(prompt, None, self.origin) })
    }

    fn optional(&self, column: &str) -> Result<Option<Prompt>> {
        let Some(value) = self.values.get(column) else { return Ok(None) };
        serde_json::from_str(value.get()).map_err(|error| self.unusable(column, value, cause(&error)))
    }

    fn required(&self, column: &str, named_by: &str) -> Result<Prompt> {
        let value = self.values.get(column).ok_or_else(|| self.lacks(column, named_by))?;
        serde_json::from_str(value.get()).map_err(|error| self.unusable(column, value, cause(&error)))
    }

    fn lacks(&self, column: &str, named_by: &str) -> anyhow::Error {
        input_error!("{}: {}", self.origin, missing_column(named_by, column, self.columns()))
    }

    fn unusable(&self, column: &str, value: &RawValue, problem: String) -> anyhow::Error {
        input_error!("{}: the column {} holds {}: {problem}", self.origin, quote(column), quote(value.get()))
    }
}

/// Splits off the prompt of two whole conversations, which is the messages that they share.
fn take_shared_messages(pair: &mut [Prompt]) -> Option<Prompt> {
    let [Prompt::Messages(chosen), Prompt::Messages(rejected)] = pair else { return None };
    let most = chosen.len().min(rejected.len()) - 1;
    let shared = chosen.iter().zip(&*rejected).take(most).take_while(|(a, b)| a == b).count();
    rejected.drain(..shared);
    (shared > 0).then(|| Prompt::Messages(chosen.drain(..shared).collect()))
}

fn parse_answer(value: &RawValue) -> Result<Option<String>, String> {
    match value.get().as_bytes() {
        b"null" => Ok(None),
        [b'"', ..] => serde_json::from_str(value.get()).map_err(|error| cause(&error)),
        [b'-' | b'0'..=b'9', ..] => Ok(Some(value.get().into())),
        _ => Err("an answer must be a string or a number; change it, or set data.answer_column".into()),
    }
}

/// The message of `error` without its position, whose line is not the file's.
fn cause(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    shorten_message(error.to_string().trim_end_matches(&position))
}

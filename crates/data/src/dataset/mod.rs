//! Data sets: every row is read and checked at the start, and none is tokenised.

mod example;
mod json_lines;

use anyhow::Result;
use tidepool_checkpoint::Checksum;
use tidepool_config::{BUILTIN_PREFIX, Data, Schema, input_error, setting_error, unknown_name};

pub use self::example::{Example, Prompt};
use crate::quote::shorten;

const BUILTIN_FILES: [(&str, &str); 4] = [
    ("builtin:sums/preferences.jsonl", include_str!("../../../../assets/data/sums/preferences.jsonl")),
    ("builtin:sums/demonstrations.jsonl", include_str!("../../../../assets/data/sums/demonstrations.jsonl")),
    ("builtin:sums/train.jsonl", include_str!("../../../../assets/data/sums/train.jsonl")),
    ("builtin:sums/eval.jsonl", include_str!("../../../../assets/data/sums/eval.jsonl")),
];

/// The rows of one or more files, in order. There is at least one.
#[derive(Debug)]
pub struct Dataset {
    examples: Vec<Example>,
    answer_column: String,
    /// The first row's columns, in which to look for a misnamed answer column.
    columns: Vec<String>,
    checksum: String,
    schema: Schema,
}

#[expect(clippy::len_without_is_empty, reason = "a data set is never empty")]
impl Dataset {
    /// Reads `files`, each a path or a `builtin:` name. `setting` is where the config lists them, such as `data.train`.
    pub fn open(files: &[String], data: &Data, setting: &str) -> Result<Self> {
        Self::open_as(Schema::Rollouts, files, data, setting)
    }

    /// The same, for rows of any `schema`.
    pub fn open_as(schema: Schema, files: &[String], data: &Data, setting: &str) -> Result<Self> {
        if files.is_empty() {
            return Err(setting_error!(setting, "name at least one JSON Lines file"));
        }
        let mut dataset = Self {
            examples: Vec::new(),
            answer_column: data.answer_column.clone(),
            columns: Vec::new(),
            checksum: String::new(),
            schema,
        };
        let mut checksum = Checksum::default();
        for (index, file) in files.iter().enumerate() {
            let bytes = read(file).map_err(|problem| setting_error!(format!("{setting}[{index}]"), "{problem}"))?;
            checksum.add(&bytes);
            for row in json_lines::rows(file, &bytes)? {
                let row = row?;
                if dataset.examples.is_empty() {
                    dataset.columns = row.columns().map(str::to_owned).collect();
                }
                dataset.examples.push(row.into_example(data, schema)?);
            }
        }
        Ok(Self { checksum: checksum.text(), ..dataset })
    }

    /// The checksum of its files, end to end.
    pub fn checksum(&self) -> &str {
        &self.checksum
    }

    /// What its rows are.
    pub fn schema(&self) -> Schema {
        self.schema
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.examples.len()
    }

    /// The row at `index`, which must be less than [`Self::len`].
    pub fn get(&self, index: usize) -> &Example {
        &self.examples[index]
    }

    /// The rows, in file order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Example> {
        self.examples.iter()
    }

    /// Fails unless every row has an answer, which the reward called `reward_name` needs.
    pub fn require_answers(&self, reward_name: &str) -> Result<()> {
        let Some(example) = self.iter().find(|example| example.answer.is_none()) else { return Ok(()) };
        let (origin, column) = (&example.origin, &self.answer_column);
        let problem = if self.columns.contains(column) || self.iter().any(|example| example.answer.is_some()) {
            format!("this row has none; fill in its `{}`, or remove the row", shorten(column))
        } else {
            missing_column("data.answer_column", column, self.columns.iter().map(String::as_str))
        };
        Err(input_error!("{origin}: the reward `{reward_name}` needs an answer, but {problem}"))
    }
}

fn read(file: &str) -> Result<Vec<u8>, String> {
    if file.starts_with(BUILTIN_PREFIX) {
        return match BUILTIN_FILES.iter().find(|(name, _)| *name == file) {
            Some((_, content)) => Ok(content.as_bytes().to_vec()),
            None => Err(unknown_name("data set", &shorten(file), &BUILTIN_FILES.map(|(name, _)| name))),
        };
    }
    std::fs::read(file).map_err(|error| match error.kind() {
        std::io::ErrorKind::IsADirectory => format!("{file} is a folder; list the JSON Lines files in it"),
        _ => format!("cannot read {file}: {error}; check the path"),
    })
}

/// Says that `setting` names a `column` which is not among those `present`.
fn missing_column<'a>(setting: &str, column: &str, present: impl Iterator<Item = &'a str>) -> String {
    const MAX_LISTED: usize = 30;
    let present: Vec<String> = present.take(MAX_LISTED).map(shorten).collect();
    if present.is_empty() {
        return "the row has no columns; remove it".into();
    }
    let present: Vec<&str> = present.iter().map(String::as_str).collect();
    format!("{setting} names an {}. Change that setting or the row", unknown_name("column", &shorten(column), &present))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{assert_mentions, dataset, folder, refusal};

    #[test]
    fn reads_the_embedded_files_in_order() {
        let files = BUILTIN_FILES.map(|(name, _)| name.to_owned());
        let sums = Dataset::open(&files, &Data::default(), "data.train").unwrap();
        assert_eq!(sums.len(), BUILTIN_FILES.iter().map(|(_, text)| text.lines().count()).sum::<usize>());
        let first =
            Example::new(Prompt::Text("Add 15 and 34.".into()), Some("49".into()), "builtin:sums/train.jsonl:1");
        assert_eq!(sums.get(0), &first);
    }

    #[test]
    fn accepts_files_as_editors_save_them() {
        for ending in ["\n", "\r\n", "\r"] {
            let lines = ["\u{feff}{\"prompt\": \"a\"}", "", " \t", "\u{feff}{\"prompt\": \"b\"} "];
            let rows = dataset(lines.join(ending)).unwrap();
            assert_eq!(rows.iter().map(|row| row.prompt.text()).collect::<Vec<_>>(), ["a", "b"]);
            assert!(rows.get(1).origin.ends_with("rows.jsonl:4"));
        }
    }

    #[test]
    fn a_numeric_answer_keeps_every_digit() {
        for answer in ["7", "-0.10", "123456789012345678901234567890"] {
            let rows = dataset(format!(r#"{{"prompt": "a", "answer": {answer} }}"#)).unwrap();
            assert_eq!(rows.get(0).answer.as_deref(), Some(answer));
        }
    }

    #[test]
    fn names_the_line_and_the_fix() {
        let cases: [(&[u8], &[&str]); 17] = [
            (b" \n\n", &["rows.jsonl has no rows"]),
            (b"[\n{\"prompt\": \"a\"}\n]", &["rows.jsonl:1", "JSON array", "jq -c"]),
            (b"{\n\"prompt\": \"a\"\n}", &["rows.jsonl:1", "one line"]),
            (b"prompt,answer\na,1", &["rows.jsonl:1", "`prompt,answer`", "JSON object"]),
            (b"{\"prompt\": \"a\"}\n{\"prompt\": 'b'}", &["rows.jsonl:2", "column 12"]),
            (b"{\"prompt\": \"a\"}\n{\"prompt\": \"caf\xe9\"}", &["rows.jsonl:2", "UTF-8"]),
            (b"\xff\xfe{\0", &["UTF-16", "UTF-8"]),
            (b"PAR1\x15\xff", &["Parquet"]),
            (br#"{"Prompt": "a", "id": 1}"#, &["rows.jsonl:1", "data.prompt_column", "mean `Prompt`", "`id`"]),
            (br#"{"prompt": null}"#, &["`prompt`", "a string or a list of messages"]),
            (br#"{"prompt": []}"#, &["no messages"]),
            (br#"{"prompt": [{"from": "human", "value": "a"}]}"#, &["message 1", "`role`"]),
            (br#"{"prompt": [{"role": "user"}]}"#, &["message 1", "`content`"]),
            (br#"{"prompt": [{"role": "User", "content": "a"}]}"#, &["message 1", "exactly as `user`"]),
            (br#"{"prompt": "a", "score": NaN}"#, &["column 26", "write null"]),
            (br#"{"prompt": "a", "answer": [1]}"#, &["`answer`", "a string or a number"]),
            (br#"{"prompt": "a", "answer": "\ud800"}"#, &["`answer`", "rows.jsonl:1"]),
        ];
        for (content, expected) in cases {
            assert_mentions(&refusal(dataset(content)), expected);
        }
    }

    #[test]
    fn names_the_setting_of_a_file_that_cannot_be_read() {
        let folder = folder(&[]);
        let refuse = |file: String| refusal(Dataset::open(&[file], &Data::default(), "data.eval"));
        assert_mentions(&refuse(folder.path().display().to_string()), &["data.eval[0]", "is a folder"]);
        assert_mentions(&refuse(folder.path().join("absent").display().to_string()), &["cannot read", "absent"]);
        assert_mentions(&refuse("builtin:sums/evl.jsonl".into()), &["mean `builtin:sums/eval.jsonl`"]);
    }

    #[test]
    fn tells_a_misnamed_answer_column_from_a_gap() {
        let misnamed = dataset(r#"{"prompt": "a", "answers": "1"}"#).unwrap();
        assert_mentions(&refusal(misnamed.require_answers("r")), &["data.answer_column", "mean `answers`"]);
        let gap = dataset("{\"prompt\": \"a\", \"answer\": 1}\n{\"prompt\": \"b\", \"answer\": null}").unwrap();
        assert_mentions(&refusal(gap.require_answers("r")), &["rows.jsonl:2", "this row has none"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(0),
            failure_persistence: None,
            ..ProptestConfig::with_cases(64)
        })]

        #[test]
        fn any_text_is_read_back_and_any_cut_is_refused(text in "(?s).{0,20}", cut: prop::sample::Index) {
            let line = json!({"prompt": [{"role": "user", "content": text}], "answer": text}).to_string();
            let rows = dataset(&line).unwrap();
            prop_assert_eq!(rows.get(0).prompt.text(), &text);
            prop_assert_eq!(rows.get(0).answer.as_ref(), Some(&text));
            refusal(dataset(&line.as_bytes()[..cut.index(line.len())]));
        }
    }
}

//! Data sets: every row is read and checked at the start, and none is tokenised.

mod example;
mod files;
mod hold_out;
mod layout;
mod row;
#[cfg(test)]
mod tests;
mod variables;

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use tidepool_checkpoint::Checksum;
use tidepool_config::{Data, Schema, Source, input_error, setting_error};

pub use self::example::{Example, Prompt};
pub use self::files::BUILTIN_FILES;
use self::layout::Layout;
pub(crate) use self::row::Columns;
use self::row::{Row, missing_column};
use crate::formats::{self, Hints, encoding_named, folded};
use crate::quote::{quote, shorten};

/// The rows of one or more sources, in order. Each has at least one.
#[derive(Debug)]
pub struct Dataset {
    examples: Vec<Example>,
    pub(crate) parts: Vec<Part>,
    checksum: String,
    schema: Schema,
}

/// The rows of one source.
#[derive(Debug, Clone)]
pub(crate) struct Part {
    pub rows: Range<usize>,
    pub weight: Option<f64>,
    answer_column: String,
}

#[expect(clippy::len_without_is_empty, reason = "a data set is never empty")]
impl Dataset {
    /// Reads `sources`, which the config lists at `setting`. The commits of hub data sets are written back.
    pub fn open(schema: Schema, sources: &mut [Source], data: &Data, setting: &str) -> Result<Self> {
        let mut dataset = Self { examples: Vec::new(), parts: Vec::new(), checksum: String::new(), schema };
        let mut checksum = Checksum::default();
        let locate = |(index, source)| files::locate(source, &format!("{setting}[{index}]"));
        let mut found = sources.iter_mut().enumerate().map(locate).collect::<Result<Vec<_>>>()?;
        files::tell_apart(&mut found);
        for (index, (source, files)) in sources.iter().zip(found).enumerate() {
            dataset.add(source, files, data, &format!("{setting}[{index}]"), &mut checksum)?;
            // Where the files lie may change on resume, but not how they are read.
            let mut options = source.clone();
            (options.path, options.revision) = Default::default();
            if options != Source::default() {
                let mut fields = serde_json::to_value(options)?;
                fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
                checksum.add(fields.to_string().as_bytes());
            }
        }
        Ok(Self { checksum: checksum.text(), ..dataset })
    }

    fn add(
        &mut self,
        source: &Source,
        files: Vec<(files::DataFile, String)>,
        data: &Data,
        setting: &str,
        checksum: &mut Checksum,
    ) -> Result<()> {
        let encoding = source.encoding.as_deref().map(|label| {
            let unknown = || {
                setting_error!(
                    format!("{setting}.encoding"),
                    "{} is not known; name one such as `windows-1252` or `gbk`",
                    quote(label)
                )
            };
            encoding_named(label).ok_or_else(unknown)
        });
        let encoding = encoding.transpose()?;
        let layout = Layout::new(self.schema, source, data, setting)?;
        let (text_columns, answer_columns) =
            (layout.text_columns(), Vec::from_iter(layout.answers.iter().map(|name| folded(name))));
        let hints = Hints { encoding, text_columns: &text_columns, answer_columns: &answer_columns };
        let (wanted, start, mut seen) =
            (source.skip..source.skip.saturating_add(source.take.unwrap_or(usize::MAX)), self.len(), 0);
        for (file, name) in files {
            let (bytes, name) = (file.read().map_err(|problem| setting_error!(setting, "{problem}"))?, name.into());
            checksum.add(&bytes);
            formats::read(&file.name, bytes, &hints, &mut |origin, text, unpadded| {
                if wanted.contains(&seen) {
                    self.examples.push(layout.read(origin, text, unpadded, &name)?);
                }
                seen += 1;
                Ok(())
            })?;
        }
        if self.len() == start {
            return Err(setting_error!(format!("{setting}.skip"), "leaves none of the {seen} rows; lower it"));
        }
        let answer_column = source.answer_column.as_ref().unwrap_or(&data.answer_column).clone();
        if self.schema == Schema::Rollouts
            && layout.answers.len() == 1
            && self.examples[start..].iter().all(|row| row.answers.is_empty())
        {
            let Example { origin, row, .. } = self.get(start);
            return Err(Row::parse(origin.clone(), row)?.lacks("answer_column", &answer_column));
        }
        self.parts.push(Part { rows: start..self.len(), weight: source.weight, answer_column });
        Ok(())
    }

    /// Its rows, and then those of `other`.
    #[must_use]
    pub fn followed_by(mut self, other: Self) -> Self {
        let start = self.len();
        self.parts.extend(
            other.parts.into_iter().map(|part| Part { rows: start + part.rows.start..start + part.rows.end, ..part }),
        );
        self.examples.extend(other.examples);
        self.checksum = format!("{}+{}", self.checksum, other.checksum);
        self
    }

    /// The checksum of its files, end to end, and of how they are read.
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

    /// The names of its rows' sources.
    pub fn sources(&self) -> BTreeSet<&str> {
        self.examples.chunk_by(|a, b| a.source == b.source).map(|rows| &*rows[0].source).collect()
    }

    /// The error for row `index`, which has no answer although the reward called `reward_name` needs one.
    pub(crate) fn lacks_answer(&self, index: usize, reward_name: &str) -> anyhow::Error {
        let part = self.parts.iter().find(|part| part.rows.contains(&index)).expect("every row is in a part");
        let (example, column) = (self.get(index), &part.answer_column);
        let Columns(columns) = serde_json::from_str(&example.row).expect("it was parsed when it was read");
        let is_gap = columns.iter().any(|(name, _)| folded(name) == folded(column))
            || self.examples[part.rows.clone()].iter().any(|example| !example.answers.is_empty());
        let problem = if is_gap {
            format!("this row has none; fill in its `{}`, or remove the row", shorten(column))
        } else {
            missing_column("data.answer_column", column, columns.iter().map(|(name, _)| name.as_str()))
        };
        input_error!("{}: the reward `{reward_name}` needs an answer, but {problem}", example.origin)
    }
}

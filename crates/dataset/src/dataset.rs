//! Data sets: every row is checked at the start and kept on disk, and none is tokenised.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tidepool_checkpoint::Checksum;
use tidepool_config::{Data, Schema, Source, input_error};
use tidepool_quote::shorten;

use crate::example::Example;
use crate::files;
use crate::formats::{Columns, DataFormats, folded};
use crate::load::SourceLoader;
use crate::row::missing_column;
use crate::store::RowStore;

/// The rows of one or more sources, in order. Each has at least one.
///
/// Memory holds only an index of the rows. Each is read from a temporary file when it is asked for.
#[derive(Debug)]
pub struct Dataset {
    pub(crate) parts: Vec<SourceRows>,
    pub(crate) checksum: String,
    pub(crate) schema: Schema,
}

/// The rows of one source.
#[derive(Debug)]
pub(crate) struct SourceRows {
    /// The indices of these rows in the data set.
    pub rows: Range<usize>,
    pub weight: Option<f64>,
    pub answer_column: String,
    pub store: Arc<RowStore>,
    /// For each row, its index in `store`, which the training rows share with the held-out ones.
    pub stored_indices: Vec<usize>,
}

#[expect(clippy::len_without_is_empty, reason = "a data set is never empty")]
impl Dataset {
    /// Reads `sources`, which the config lists at `setting`. The commits of hub data sets are written back.
    pub fn open(
        schema: Schema,
        sources: &mut [Source],
        data: &Data,
        setting: &str,
        formats: &DataFormats,
    ) -> Result<Self> {
        Self::open_with_tasks(schema, sources, data, setting, formats, None)
    }

    /// Like [`open`](Self::open), where a source may name the `tasks` that the run's agent lists.
    pub fn open_with_tasks(
        schema: Schema,
        sources: &mut [Source],
        data: &Data,
        setting: &str,
        formats: &DataFormats,
        tasks: Option<&[serde_json::Value]>,
    ) -> Result<Self> {
        let mut dataset = Self { parts: Vec::new(), checksum: String::new(), schema };
        let mut checksum = Checksum::default();
        let locate = |(index, source)| files::locate(source, &format!("{setting}[{index}]"), tasks);
        let mut found = sources.iter_mut().enumerate().map(locate).collect::<Result<Vec<_>>>()?;
        files::tell_apart(&mut found);
        for (index, (source, files)) in sources.iter().zip(found).enumerate() {
            let loader = SourceLoader { schema, source, data, formats, setting: format!("{setting}[{index}]") };
            let store = loader.load(files, &mut checksum)?;
            dataset.push(SourceRows {
                rows: 0..store.len(),
                weight: source.weight,
                answer_column: loader.answer_column().into(),
                stored_indices: (0..store.len()).collect(),
                store: Arc::new(store),
            });
            // Where the files lie may change on resume, but not how they are read.
            let mut options = source.clone();
            options.path = String::new();
            options.revision = None;
            if options != Source::default() {
                let mut fields = serde_json::to_value(options)?;
                fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
                checksum.add(fields.to_string().as_bytes());
            }
        }
        Ok(Self { checksum: checksum.text(), ..dataset })
    }

    /// Puts the rows of `part` after its own.
    pub(crate) fn push(&mut self, part: SourceRows) {
        let start = self.len();
        self.parts.push(SourceRows { rows: start..start + part.stored_indices.len(), ..part });
    }

    /// Its rows, and then those of `other`.
    #[must_use]
    pub fn followed_by(mut self, other: Self) -> Self {
        other.parts.into_iter().for_each(|part| self.push(part));
        self.checksum = format!("{}+{}", self.checksum, other.checksum);
        self
    }

    /// The checksum of its files, end to end, and of how they are read.
    pub fn checksum(&self) -> &str {
        &self.checksum
    }

    /// What its rows hold: prompts, demonstrations, preferences or plain text.
    pub fn schema(&self) -> Schema {
        self.schema
    }

    /// Whether any row has an image.
    pub fn has_images(&self) -> bool {
        self.parts.iter().any(|part| part.store.has_images)
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.parts.last().map_or(0, |part| part.rows.end)
    }

    /// Reads the row at `index`, which must be less than [`Self::len`]. Only a failing disk makes this an error.
    pub fn get(&self, index: usize) -> Result<Example> {
        let (part, stored_index) = self.find(index);
        part.store.get(stored_index)
    }

    /// Reads the rows, in file order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Result<Example>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// The names of its rows' sources.
    pub fn sources(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        names.extend((0..self.len()).map(|index| self.source_of(index)));
        names
    }

    /// The name of the source of the row at `index`, which is known without reading the row.
    pub fn source_of(&self, index: usize) -> &str {
        let (part, stored_index) = self.find(index);
        part.store.source(stored_index)
    }

    /// The part that has the row at `index`, and the row's index in that part's store.
    fn find(&self, index: usize) -> (&SourceRows, usize) {
        let part = &self.parts[self.parts.partition_point(|part| part.rows.end <= index)];
        (part, part.stored_indices[index - part.rows.start])
    }

    /// The error for row `index`, which has no answer although the reward called `reward_name` needs one.
    pub fn lacks_answer(&self, index: usize, reward_name: &str) -> anyhow::Error {
        let (part, _) = self.find(index);
        let example = match self.get(index) {
            Ok(example) => example,
            Err(error) => return error,
        };
        let column = &part.answer_column;
        let Columns(columns) = serde_json::from_str(&example.row).expect("it was parsed when it was read");
        let is_gap = part.store.has_answers || columns.iter().any(|(name, _)| folded(name) == folded(column));
        let problem = if is_gap {
            format!("this row has none; fill in its `{}`, or remove the row", shorten(column))
        } else {
            missing_column("data.answer_column", column, columns.iter().map(|(name, _)| name.as_str()))
        };
        input_error!("{}: the reward `{reward_name}` needs an answer, but {problem}", example.origin)
    }
}

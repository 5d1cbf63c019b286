//! The checked rows of one source, kept in a temporary file and made into examples when they are needed.
//!
//! The rows are copied, and not read again from the source's files, for two reasons. Compressed and columnar files
//! cannot be read in a shuffled order at any speed. And a file that changes or vanishes later cannot affect a run.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::Example;
use crate::layout::RowLayout;
use crate::storage::{RecordWriter, Records};

/// A row as the reader of its format gave it.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredRow<'a> {
    pub origin: &'a str,
    pub json: &'a str,
    /// The row without the nulls with which Arrow pads it, if it has any.
    pub unpadded: Option<&'a str>,
    /// The folder of its file, if it has one.
    pub folder: Option<&'a str>,
}

/// Checks rows and writes them to disk, and then gives them as a [`RowStore`].
pub(crate) struct RowStoreWriter {
    layout: RowLayout,
    records: RecordWriter,
    source_names: Vec<Arc<str>>,
    index_of_source: HashMap<Arc<str>, u32>,
    source_of_row: Vec<u32>,
    has_answers: bool,
    has_images: bool,
}

pub(crate) struct RowStore {
    layout: RowLayout,
    records: Records,
    source_names: Vec<Arc<str>>,
    /// For each row, an index into `source_names`.
    source_of_row: Vec<u32>,
    /// Whether any row has an answer.
    pub has_answers: bool,
    /// Whether any row has an image.
    pub has_images: bool,
}

impl RowStoreWriter {
    pub fn new(layout: RowLayout) -> Self {
        Self {
            layout,
            records: RecordWriter::new(),
            source_names: Vec::new(),
            index_of_source: HashMap::new(),
            source_of_row: Vec::new(),
            has_answers: false,
            has_images: false,
        }
    }

    /// Adds `row`, or says why it makes no example. `file_name` names its source if nothing else does.
    pub fn push(&mut self, row: &StoredRow<'_>, file_name: &Arc<str>) -> Result<()> {
        let example = self.layout.read(row, file_name)?;
        self.has_images |= !example.images.is_empty();
        self.has_answers |= !example.answers.is_empty();
        let source_index = *self.index_of_source.entry(example.source).or_insert_with_key(|name| {
            self.source_names.push(name.clone());
            (self.source_names.len() - 1) as u32
        });
        self.source_of_row.push(source_index);
        self.records.push(&rmp_serde::to_vec(row)?)
    }

    pub fn finish(self) -> Result<RowStore> {
        let Self { layout, records, source_names, source_of_row, has_answers, has_images, .. } = self;
        Ok(RowStore { layout, records: records.finish()?, source_names, source_of_row, has_answers, has_images })
    }
}

impl RowStore {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Reads the row at `index`. It has been checked, so only the disk or a change to its images can make this fail.
    pub fn get(&self, index: usize) -> Result<Example> {
        let record = self.records.get(index)?;
        let row: StoredRow<'_> = rmp_serde::from_slice(&record)?;
        self.layout.read(&row, self.source(index))
    }

    /// The name of the source of the row at `index`.
    pub fn source(&self, index: usize) -> &Arc<str> {
        &self.source_names[self.source_of_row[index] as usize]
    }
}

impl fmt::Debug for RowStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RowStore").field("rows", &self.len()).finish_non_exhaustive()
    }
}

//! Reads and checks the rows of one source.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use tidepool_checkpoint::Checksum;
use tidepool_config::{Data, Schema, Source, setting_error};
use tidepool_quote::quote;

use crate::files::SourceFile;
use crate::formats::{DataFile, DataFormats, Hints, RowSink, encoding_named, folded};
use crate::layout::RowLayout;
use crate::row::Row;
use crate::store::{RowStore, RowStoreWriter, StoredRow};

/// One source, which the config lists at `setting`.
pub(crate) struct SourceLoader<'a> {
    pub schema: Schema,
    pub source: &'a Source,
    pub data: &'a Data,
    pub formats: &'a DataFormats,
    pub setting: String,
}

impl SourceLoader<'_> {
    /// The rows that `skip` and `take` leave of `files`. Every byte of the files is added to `checksum`.
    pub fn load(&self, files: Vec<(SourceFile, String)>, checksum: &mut Checksum) -> Result<RowStore> {
        let encoding = self.encoding()?;
        let layout = RowLayout::new(self.schema, self.source, self.data, &self.setting)?;
        let text_columns = layout.text_columns();
        let answer_columns = Vec::from_iter(layout.answers.iter().map(|name| folded(name)));
        let hints = Hints { encoding, text_columns: &text_columns, answer_columns: &answer_columns };

        let wanted = self.source.skip..self.source.skip.saturating_add(self.source.take.unwrap_or(usize::MAX));
        let mut rows = RowStoreWriter::new(layout);
        let mut num_seen = 0;
        for (file, source_name) in files {
            let source_name = Arc::from(source_name);
            file.read(&self.setting, |content| {
                checksum
                    .add_reader(content.clone())
                    .map_err(|error| setting_error!(self.setting, "cannot read {}: {error}", file.name))?;
                if num_seen >= wanted.end {
                    return Ok(());
                }
                let mut take_row = |origin: &str, json: &str, unpadded: Option<&str>| {
                    if wanted.contains(&num_seen) {
                        rows.push(&StoredRow { origin, json, unpadded, folder: file.parent() }, &source_name)?;
                    }
                    num_seen += 1;
                    Ok(if num_seen < wanted.end { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
                };
                let data_file = DataFile::open(&file.name, content, &hints)?;
                self.formats.read(&data_file, &mut RowSink::new(&mut take_row))
            })?;
        }
        let rows = rows.finish()?;

        if rows.len() == 0 {
            return Err(setting_error!(
                format!("{}.skip", self.setting),
                "leaves none of the {num_seen} rows; lower it"
            ));
        }
        let names_answer_column = answer_columns.len() == 1;
        if self.schema.is_generated() && names_answer_column && !rows.has_answers {
            let first = rows.get(0)?;
            return Err(Row::parse(first.origin, &first.row)?.lacks("answer_column", self.answer_column()));
        }
        Ok(rows)
    }

    pub fn answer_column(&self) -> &str {
        self.source.answer_column.as_ref().unwrap_or(&self.data.answer_column)
    }

    fn encoding(&self) -> Result<Option<&'static encoding_rs::Encoding>> {
        let Some(label) = &self.source.encoding else { return Ok(None) };
        encoding_named(label).map(Some).ok_or_else(|| {
            let setting = format!("{}.encoding", self.setting);
            setting_error!(setting, "{} is not known; name one such as `windows-1252` or `gbk`", quote(label))
        })
    }
}

//! Fixtures that the tests of several modules share.

use anyhow::Result;
use tidepool_config::{Data, Schema, Source};
use tidepool_dataset::{DataFormats, Dataset};
use tidepool_testing::folder;

/// Opens `content` as the data file `rows.jsonl`.
pub(crate) fn dataset(content: impl AsRef<str>) -> Result<Dataset> {
    let folder = folder(&[("rows.jsonl", content.as_ref())]);
    open(Source::from(folder.path().join("rows.jsonl").to_str().unwrap()))
}

/// Opens `source` as the prompts to train on.
pub(crate) fn open(source: Source) -> Result<Dataset> {
    Dataset::open(Schema::Rollouts, &mut [source], &Data::default(), "data.train", &DataFormats::default())
}

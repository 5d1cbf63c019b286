//! Fixtures that the tests of several modules share.

use anyhow::Result;
use tidepool_config::Data;
use tidepool_hub::ModelSource;
use tidepool_testing::model_folder;

use crate::Tokenizer;

/// Loads the tokenizer of a [`model_folder`] with `files`.
pub(crate) fn tokenizer(files: &[(&str, &str)], data: &Data) -> Result<Tokenizer> {
    let folder = model_folder(files);
    Tokenizer::load(&ModelSource::open(folder.path().to_str().unwrap(), None)?, data)
}

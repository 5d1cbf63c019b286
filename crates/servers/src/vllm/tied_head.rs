//! A second copy of tied embeddings, under the name of the output head.
//!
//! vLLM on a CPU computes with a repacked head, and packs it again only if a push has a tensor of that name.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tch::Kind;
use tidepool_model::{Architecture, ExportWriter, Shard};
use tidepool_rollout::updates::Bucket;

const FILE: &str = "lm_head.safetensors";

/// The head of one push. Its file is written beside the push's folder, and moved in once both are whole.
pub(super) struct TiedHead {
    embeddings: String,
    writer: ExportWriter,
    beside: PathBuf,
}

impl TiedHead {
    /// Starts the file for the push in the folder `push`. There is none if the model has a head of its own.
    pub fn start(architecture: &Architecture, push: &Path, kind: Kind) -> Result<Option<Self>> {
        if !architecture.outline.tie_word_embeddings {
            return Ok(None);
        }
        let embeddings = architecture.layout(Shard::Embedding).parameters[0].clone();
        let beside = PathBuf::from(format!("{}-head", push.display()));
        let tensors = [("lm_head.weight".into(), embeddings.shape)];
        let writer = ExportWriter::start(&beside, &Vec::new(), FILE, kind, tensors)?;
        Ok(Some(Self { embeddings: embeddings.name, writer, beside }))
    }

    /// Writes whatever `bucket` has of the embeddings.
    pub fn copy_from(&mut self, bucket: &Bucket) -> Result<()> {
        let lengths = Vec::from_iter(bucket.pieces.iter().map(|(_, range)| range.end - range.start));
        let pieces = bucket.pieces.iter().zip(bucket.values.split_with_sizes(lengths, 0));
        pieces.filter(|((name, _), _)| *name == self.embeddings).try_for_each(|(_, values)| self.writer.append(&values))
    }

    pub fn move_into(self, push: &Path) -> Result<()> {
        self.writer.finish()?;
        fs::rename(self.beside.join(FILE), push.join(FILE))?;
        Ok(fs::remove_dir(&self.beside)?)
    }
}

//! Writes a model as a folder that transformers loads, one shard at a time.
//!
//! The weights stay f32: in bf16, most of what a short run learns would round away.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_torch::to_vec;
use tidepool_world::{Access, Stage};

use crate::{Architecture, PerShard};

const WEIGHTS: &str = "model.safetensors";
const CHUNK_ELEMENTS: i64 = 1 << 20;

/// Where a model goes, and what goes with it.
#[derive(Debug, Clone)]
pub struct Export {
    /// The folder. It appears only when it is complete.
    pub folder: PathBuf,
    /// The names and contents of the other files, such as the tokenizer's.
    pub companions: Vec<(String, Vec<u8>)>,
}

struct StartExport(Arc<Export>, Architecture);
struct ExportShard(Arc<Export>, Entity);
struct FinishExport(Arc<Export>);

impl Export {
    /// The stages that write the f32 buffers `weights`.
    pub fn stages(self: &Arc<Self>, architecture: &Architecture, weights: &PerShard) -> Vec<Stage> {
        let shards = weights
            .entities()
            .map(|buffer| Stage::new(ExportShard(self.clone(), buffer)).needs(Access::Read, [buffer]));
        let (start, finish) = (StartExport(self.clone(), architecture.clone()), FinishExport(self.clone()));
        [Stage::new(start)].into_iter().chain(shards).chain([Stage::new(finish)]).collect()
    }

    fn unfinished(&self) -> PathBuf {
        self.folder.with_added_extension("partial")
    }

    fn failure(&self) -> String {
        format!("cannot write the model to {}", self.folder.display())
    }

    fn start(&self, architecture: &Architecture) -> Result<()> {
        let mut config = architecture.config.clone();
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), "float32".into())));
        let folder = self.unfinished();
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("config.json"), serde_json::to_string_pretty(&config)? + "\n")?;
        for (name, contents) in &self.companions {
            fs::write(folder.join(name), contents)?;
        }
        Ok(fs::write(folder.join(WEIGHTS), header(architecture)?)?)
    }

    fn append(&self, buffer: &tch::Tensor) -> Result<()> {
        let mut file = File::options().append(true).open(self.unfinished().join(WEIGHTS))?;
        for chunk in buffer.split(CHUNK_ELEMENTS, 0) {
            let values = to_vec::<f32>(&chunk);
            ensure!(
                values.iter().all(|value| value.is_finite()),
                "its weights are not finite; lower `policy.optimizer.lr`"
            );
            let words: Vec<_> = values.into_iter().map(f32::to_le_bytes).collect();
            file.write_all(words.as_flattened())?;
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        for entry in fs::read_dir(self.unfinished())? {
            File::open(entry?.path())?.sync_all()?;
        }
        Ok(fs::rename(self.unfinished(), &self.folder)?)
    }
}

/// The start of a safetensors file whose data is the shards' buffers, end to end.
fn header(architecture: &Architecture) -> Result<Vec<u8>> {
    let mut end = 0;
    let tensors = architecture.parameters().map(|parameter| {
        let start = end;
        end += parameter.elements() as usize * size_of::<f32>();
        let shape = parameter.shape.iter().map(|&size| size as usize).collect();
        (parameter.name, TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) })
    });
    let mut json =
        serde_json::to_vec(&Metadata::new(Some([("format".into(), "pt".into())].into()), tensors.collect())?)?;
    // Readers that map the file need the data aligned.
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(|StartExport(export, architecture), _| {
        export.start(architecture).with_context(|| export.failure())
    })
    .register_kernel(|ExportShard(export, buffer), context: &mut StageContext<'_>| {
        export.append(&context.tensor(*buffer)?).with_context(|| export.failure())
    })
    .register_kernel(|FinishExport(export), _| export.finish().with_context(|| export.failure()));
}

//! Writes a model as a folder that transformers or PEFT loads, a piece at a time.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_checkpoint::{Dtype, TensorFile, sync_and_rename, wait_for_room, write_file};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_nn::{Network, Shard};
use tidepool_torch::to_vec;
use tidepool_world::{Access, Stage};

use crate::per_shard::PerShard;
use crate::weight_files::WeightFiles;

const CHUNK_ELEMENTS: i64 = 1 << 20;

/// The names and contents of the files beside a model's weights, such as its config and its tokenizer.
pub type ModelFiles = Vec<(String, Vec<u8>)>;

/// A model's folder, which appears only when it is complete.
pub struct ExportWriter {
    unfinished: Unfinished,
    folder: PathBuf,
    kind: Kind,
    weights: TensorFile,
}

/// A folder that is removed unless it has been renamed.
struct Unfinished(PathBuf);

impl Drop for Unfinished {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl ExportWriter {
    /// Starts `folder` with `model_files`, and with a `file` that is to hold `tensors`. Their `kind` is f32 or bf16.
    ///
    /// Until the folder is complete it has the extension `partial`, and no folder of that name may exist.
    pub fn start(
        folder: &Path,
        model_files: &ModelFiles,
        file: &str,
        kind: Kind,
        tensors: impl IntoIterator<Item = (String, Vec<i64>)>,
    ) -> Result<Self> {
        let partial = folder.with_added_extension("partial");
        wait_for_room(|| folder.parent().map_or(Ok(()), fs::create_dir_all))?;
        wait_for_room(|| fs::create_dir(&partial)).with_context(|| {
            format!("cannot create {}; if an interrupted export left it, remove it", partial.display())
        })?;
        let unfinished = Unfinished(partial);
        for (name, contents) in model_files {
            write_file(&unfinished.0.join(name), contents)?;
        }
        let dtype = if kind == Kind::Float { Dtype::F32 } else { Dtype::BF16 };
        let weights = TensorFile::create(&unfinished.0.join(file), dtype, tensors)?;
        Ok(Self { unfinished, folder: folder.into(), kind, weights })
    }

    /// Appends `elements` to the weight file, whose tensors are filled in the order in which they were listed.
    pub fn append(&mut self, elements: &Tensor) -> Result<()> {
        let bytes = |chunk: &Tensor| to_vec::<u8>(&chunk.to_kind(self.kind).view_dtype(Kind::Uint8));
        elements.view(-1).split(CHUNK_ELEMENTS, 0).iter().try_for_each(|chunk| self.weights.append(&bytes(chunk)))
    }

    /// Whether it rounds what is appended to bf16.
    pub(crate) fn rounds(&self) -> bool {
        self.kind != Kind::Float
    }

    /// Syncs the folder to disk, and gives it its final name.
    pub fn finish(self) -> Result<()> {
        self.weights.finish()?;
        Ok(sync_and_rename(&self.unfinished.0, &self.folder)?)
    }
}

/// Where a run's trained model goes. It stays f32: in bf16, most of what a short run learns would round away.
#[derive(Debug, Clone, Default)]
pub struct Export {
    /// The folder that is written.
    pub folder: PathBuf,
    /// The files that are written beside the weights.
    pub model_files: ModelFiles,
    /// The files that the model came from, if [they shape its exports](WeightFiles::shape_exports).
    pub base: Option<Arc<WeightFiles>>,
}

struct ExportShard {
    export: Arc<Export>,
    network: Arc<Network>,
    /// The stages of one export share a writer, which the first of them opens.
    writer: Arc<Mutex<Option<ExportWriter>>>,
    shard: Shard,
    buffer: Entity,
}

/// Completes the folder. It is a stage of its own so that it is not run if the last shard's all-gather has failed.
struct FinishExport {
    export: Arc<Export>,
    writer: Arc<Mutex<Option<ExportWriter>>>,
}

impl Export {
    /// The stages that write `trained`, which are the f32 buffers of the trained parameters of `network`.
    pub fn stages(self: &Arc<Self>, network: &Arc<Network>, trained: &PerShard) -> Vec<Stage> {
        let writer = Arc::default();
        let stage = |(shard, buffer)| {
            let export = self.clone();
            let shard = ExportShard { export, network: network.clone(), writer: Arc::clone(&writer), shard, buffer };
            Stage::new(shard).needs(Access::Read, [buffer])
        };
        let finish = Stage::new(FinishExport { export: self.clone(), writer: Arc::clone(&writer) });
        trained.iter().map(stage).chain([finish]).collect()
    }

    fn start(&self, network: &Network) -> Result<ExportWriter> {
        let architecture = &network.architecture;
        let tensors = match &self.base {
            Some(base) => base.exported_tensors(architecture)?,
            None => architecture.shards().flat_map(|shard| network.trained_layout(shard).tensors()).collect(),
        };
        ExportWriter::start(&self.folder, &self.model_files, network.trained_file(), Kind::Float, tensors)
    }
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(|stage: &ExportShard, context| {
        export_shard(stage, context)
            .with_context(|| format!("cannot write the model to {}", stage.export.folder.display()))
    })
    .register_kernel(|FinishExport { export, writer }, _| {
        let mut writer = writer.lock().ok().and_then(|mut slot| slot.take()).context("no shard was written")?;
        let appended = export.base.as_ref().map_or(Ok(()), |base| base.append_untrained(&mut writer));
        appended
            .and_then(|()| writer.finish())
            .with_context(|| format!("cannot write the model to {}", export.folder.display()))
    });
}

fn export_shard(
    ExportShard { export, network, writer, shard, buffer }: &ExportShard,
    context: &StageContext<'_>,
) -> Result<()> {
    let mut slot = writer.lock().ok().context("an earlier stage failed")?;
    let mut writer = slot.take().map_or_else(|| export.start(network), Ok)?;
    let values = context.tensor(*buffer)?;
    match &export.base {
        Some(base) => {
            for parameter in &network.layout(*shard).parameters {
                base.append_parameter(&mut writer, parameter, &parameter.view(&values))?;
            }
        }
        None => writer.append(&values)?,
    }
    *slot = Some(writer);
    Ok(())
}

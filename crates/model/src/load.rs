//! Where a model's first weights come from, and the stage that fills a shard with them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Device, Kind, Tensor};
use tidepool_checkpoint::Portion;
use tidepool_config::{Purpose, RandomKey};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_nn::{Initial, Layout, Parameter, ParameterRole};
use tidepool_world::{Access, Retry, Stage};

use crate::weight_files::WeightFiles;

const DRAWS_AT_ONCE: i64 = 1 << 20;

/// A model's first weights. The default has no file, which is all that a simulated run needs.
#[derive(Debug, Default)]
pub struct WeightSource {
    /// The base model's files, and any adapter's. They have been checked to hold all that they should.
    pub files: Vec<WeightFiles>,
    /// Decides the values of the parameters that no file holds.
    pub seed: u64,
}

impl WeightSource {
    /// Gives `target` the first values of the whole `parameter`.
    pub fn fill(&self, parameter: &Parameter, target: &mut Tensor) -> Result<()> {
        if let Some(files) = self.files_with(parameter) {
            return files.read_parameter(parameter, target);
        }
        self.draw(parameter, 0, target);
        Ok(())
    }

    /// Gives the contiguous `target` the values that `parameter` starts with if no file holds it, from its element
    /// `first` on.
    pub(crate) fn draw(&self, parameter: &Parameter, first: u64, target: &mut Tensor) {
        if let Initial::Constant(value) = parameter.initial {
            let _ = target.fill_(value);
            return;
        }
        // Draws are keyed by name, so that no layout or device changes one.
        let purpose = RandomKey::new(self.seed, Purpose::Initialisation);
        let key = parameter.name.bytes().fold(purpose, |key, byte| key.with(byte.into()));
        let bound = (parameter.shape[parameter.shape.len() - 1] as f32).sqrt().recip();
        let chunk_starts = (first..).step_by(DRAWS_AT_ONCE as usize);
        for (mut chunk, start) in target.view(-1).split(DRAWS_AT_ONCE, 0).into_iter().zip(chunk_starts) {
            let draws = (start..start + chunk.numel() as u64).map(|at| bound * (2.0 * key.with(at).uniform() - 1.0));
            chunk.copy_(&Tensor::from_slice(&draws.collect::<Vec<_>>()));
        }
    }

    /// Gives the flat `target` the first values of `portion` of `parameter`.
    fn fill_portion(&self, parameter: &Parameter, portion: &Portion, target: &mut Tensor) -> Result<()> {
        let whole = parameter.whole();
        if portion.elements() == whole.elements() as u64 {
            return self.fill(&whole, target);
        }
        if let Some(files) = self.files_with(parameter).filter(|_| parameter.role != ParameterRole::ChoiceBias) {
            return files.read_portion(&parameter.name, portion, target);
        }
        let mut values = Tensor::empty(whole.elements(), (Kind::Float, Device::Cpu));
        self.fill(&whole, &mut values)?;
        let mut filled = 0;
        for Range { start, end } in portion.ranges() {
            let length = (end - start) as i64;
            target.narrow(0, filled, length).copy_(&values.narrow(0, start as i64, length));
            filled += length;
        }
        Ok(())
    }

    /// The first files that hold `parameter`.
    pub(crate) fn files_with(&self, parameter: &Parameter) -> Option<&WeightFiles> {
        self.files.iter().find(|files| files.shape(&parameter.name).is_some())
    }

    /// A stage that creates `buffer` with the first values of the elements `slice` of `layout`, as `kind`.
    pub fn load_slice(self: &Arc<Self>, layout: &Layout, slice: Range<i64>, buffer: Entity, kind: Kind) -> Stage {
        Stage::new(LoadShard { source: self.clone(), layout: layout.clone(), slice, kind, buffer })
            .needs(Access::Create, [buffer])
            .costs(0, WeightFiles::scratch_bytes(layout.elements as u64))
            .retry(Retry::BeforeWriting)
    }
}

struct LoadShard {
    source: Arc<WeightSource>,
    layout: Layout,
    slice: Range<i64>,
    kind: Kind,
    buffer: Entity,
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(load_shard);
}

fn load_shard(load: &LoadShard, context: &mut StageContext<'_>) -> Result<()> {
    let values = Tensor::empty(load.slice.end - load.slice.start, (load.kind, context.device()));
    let mut filled = 0;
    for (parameter, portion) in load.layout.parameters.iter().zip(load.layout.portions(&load.slice)) {
        let length = portion.elements() as i64;
        if length > 0 {
            load.source.fill_portion(parameter, &portion, &mut values.narrow(0, filled, length))?;
            filled += length;
        }
    }
    context.create(load.buffer, values)
}

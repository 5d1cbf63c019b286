//! Where a model's first weights come from, and the stage that fills a shard with them.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_config::{Purpose, RandomKey};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_world::{Access, Retry, Stage};

use crate::lora::UP;
use crate::{Layout, Parameter, WeightFiles};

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
    /// Gives `target` the first values of `parameter`.
    pub fn fill(&self, parameter: &Parameter, target: &mut Tensor) -> Result<()> {
        let Parameter { name, shape, .. } = parameter;
        if let Some(files) = self.files.iter().find(|files| files.shape(name).is_some()) {
            return files.read_into(name, target);
        }
        // A new adapter changes nothing until it is trained, and a new value head predicts 0.
        if name.ends_with(UP) || parameter.is_of_value_head() || shape.len() == 1 {
            let _ = target.fill_(f64::from(name.ends_with("norm.weight")));
            return Ok(());
        }
        // As PyTorch starts a linear layer, but keyed by name, so that no layout or device changes a draw.
        let key =
            name.bytes().fold(RandomKey::new(self.seed, Purpose::Initialisation), |key, byte| key.with(byte.into()));
        let bound = (shape[1] as f32).sqrt().recip();
        for (mut chunk, start) in
            target.view(-1).split(DRAWS_AT_ONCE, 0).into_iter().zip((0..).step_by(DRAWS_AT_ONCE as usize))
        {
            let draws = (start..start + chunk.numel() as u64).map(|at| bound * (2.0 * key.with(at).uniform() - 1.0));
            chunk.copy_(&Tensor::from_slice(&draws.collect::<Vec<_>>()));
        }
        Ok(())
    }

    /// A stage that creates `buffer` with the first values of `layout`, as `kind`.
    pub fn load_stage(self: &Arc<Self>, layout: &Layout, buffer: Entity, kind: Kind) -> Stage {
        Stage::new(LoadShard { origin: self.clone(), layout: layout.clone(), kind, buffer })
            .needs(Access::Create, [buffer])
            .costs(0, WeightFiles::scratch_bytes(layout.elements as u64))
            .retry(Retry::BeforeWriting)
    }
}

struct LoadShard {
    origin: Arc<WeightSource>,
    layout: Layout,
    kind: Kind,
    buffer: Entity,
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(load_shard);
}

fn load_shard(load: &LoadShard, context: &mut StageContext<'_>) -> Result<()> {
    let buffer = Tensor::empty(load.layout.elements, (load.kind, context.device()));
    for parameter in &load.layout.parameters {
        load.origin.fill(parameter, &mut parameter.view(&buffer))?;
    }
    context.create(load.buffer, buffer)
}

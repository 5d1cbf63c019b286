//! Reads the part of a shard that one rank keeps.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Device, Kind, Tensor};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_world::{Access, Portion, Retry, Stage};

use crate::{Layout, Parameter, WeightFiles, WeightSource};

impl WeightSource {
    /// Gives the flat `target` the first values of `portion` of `parameter`.
    fn fill_portion(&self, parameter: &Parameter, portion: &Portion, target: &Tensor) -> Result<()> {
        if let Some(files) = self.files.iter().find(|files| files.shape(&parameter.name).is_some()) {
            return files.read_portion(&parameter.name, portion, target);
        }
        let mut whole = Tensor::empty(parameter.whole_shape(), (Kind::Float, Device::Cpu));
        self.fill(&Parameter::alone(&parameter.name, parameter.whole_shape()), &mut whole)?;
        copy_portion(&whole, portion, target);
        Ok(())
    }

    /// A stage that creates `buffer` with the first values of `slice` of `layout`, as `kind`.
    pub fn load_slice(self: &Arc<Self>, layout: &Layout, slice: Range<i64>, buffer: Entity, kind: Kind) -> Stage {
        if slice == (0..layout.whole_elements()) {
            return self.load_stage(layout, buffer, kind);
        }
        Stage::new(LoadSlice { origin: self.clone(), layout: layout.clone(), slice, kind, buffer })
            .needs(Access::Create, [buffer])
            .costs(0, WeightFiles::scratch_bytes(layout.elements as u64))
            .retry(Retry::BeforeWriting)
    }
}

fn copy_portion(whole: &Tensor, portion: &Portion, target: &Tensor) {
    let mut at = 0;
    for Range { start, end } in portion.ranges() {
        let length = (end - start) as i64;
        target.narrow(0, at, length).copy_(&whole.view(-1).narrow(0, start as i64, length));
        at += length;
    }
}

struct LoadSlice {
    origin: Arc<WeightSource>,
    layout: Layout,
    slice: Range<i64>,
    kind: Kind,
    buffer: Entity,
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(load_slice);
}

fn load_slice(
    LoadSlice { origin, layout, slice, kind, buffer }: &LoadSlice,
    context: &mut StageContext<'_>,
) -> Result<()> {
    let (values, mut at) = (Tensor::empty(slice.end - slice.start, (*kind, context.device())), 0);
    for (parameter, portion) in
        layout.parameters.iter().zip(layout.portions(slice)).filter(|(_, one)| one.elements() > 0)
    {
        origin.fill_portion(parameter, &portion, &values.narrow(0, at, portion.elements() as i64))?;
        at += portion.elements() as i64;
    }
    context.create(*buffer, values)
}

//! Fills the buffer of a shard that has quantised matrices, a few rows at a time, so that none is ever whole in f32.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Device, Kind, Tensor};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_nn::{Network, Parameter, Shard};
use tidepool_torch::{WeightFormat, dequantise};
use tidepool_world::{Access, Retry, Stage};

use crate::load::WeightSource;
use crate::weight_files::WeightFiles;

const WEIGHTS_AT_ONCE: i64 = 2 << 20;

struct LoadQuantised {
    source: Arc<WeightSource>,
    network: Arc<Network>,
    shard: Shard,
    /// The bytes of the buffer that this rank keeps.
    slice: Range<i64>,
    buffer: Entity,
}

impl WeightSource {
    /// A stage that creates `buffer` with the bytes `slice` of a `shard` of `network` that has quantised matrices.
    pub(crate) fn load_quantised(
        self: &Arc<Self>,
        network: &Arc<Network>,
        shard: Shard,
        slice: Range<i64>,
        buffer: Entity,
    ) -> Stage {
        let layout = network.layout(shard);
        let weights_at_once = layout.parameters.iter().map(|parameter| {
            let [rows, columns] = parameter.matrix_shape();
            (rows.min(rows_at_once(parameter)) * columns) as u64
        });
        let whole = network.buffer_shape(shard);
        let whole_bytes = if slice == (0..whole.elements) { 0 } else { whole.bytes() };
        let scratch_bytes = weights_at_once.max().unwrap_or(0) * WeightFormat::QUANTISING_BYTES
            + WeightFiles::scratch_bytes(layout.elements as u64)
            + whole_bytes;
        Stage::new(LoadQuantised { source: self.clone(), network: network.clone(), shard, slice, buffer })
            .needs(Access::Create, [buffer])
            .costs(0, scratch_bytes)
            .retry(Retry::BeforeWriting)
    }

    /// The f32 values that `parameter` has once it is quantised to `format`, on the CPU.
    pub(crate) fn read_rounded(&self, parameter: &Parameter, format: WeightFormat) -> Result<Tensor> {
        let [rows, columns] = parameter.matrix_shape();
        let packed = Tensor::empty([rows, format.row_bytes(columns)], (format.kind(), Device::Cpu));
        self.fill_quantised(parameter, format, &packed)?;
        let values = dequantise(&packed, 0..columns, Kind::Float);
        if parameter.is_transposed() {
            return Ok(values.view([parameter.shape[0], -1, columns]).mt().contiguous());
        }
        Ok(values.view(&parameter.shape[..]))
    }

    fn fill_quantised(&self, parameter: &Parameter, format: WeightFormat, target: &Tensor) -> Result<()> {
        let mut first_row = 0;
        for mut piece in target.split(rows_at_once(parameter), 0) {
            let rows = first_row..first_row + piece.size()[0];
            first_row = rows.end;
            let files = self.files_with(parameter);
            let quantised = match files.and_then(|files| files.read_quantised(&parameter.name, format, rows.clone())) {
                Some(stored) => stored?,
                None => format.quantise(&self.plain_rows(parameter, rows, target.device())?),
            };
            piece.copy_(&format.pack(&quantised));
        }
        Ok(())
    }

    /// Some `rows` of the [matrix](Parameter::matrix_shape) that `parameter` is, in f32.
    fn plain_rows(&self, parameter: &Parameter, rows: Range<i64>, device: Device) -> Result<Tensor> {
        let [_, columns] = parameter.matrix_shape();
        let first = (rows.start * columns) as u64;
        let mut values = Tensor::empty([rows.end - rows.start, columns], (Kind::Float, device));
        match self.files_with(parameter) {
            Some(files) => files.read_run(&parameter.name, first, &values)?,
            None => self.draw(parameter, first, &mut values),
        }
        Ok(if parameter.is_transposed() { values.view([columns, -1]).tr().contiguous() } else { values })
    }
}

/// The rows of a transposed stack lie together only as a whole expert.
fn rows_at_once(parameter: &Parameter) -> i64 {
    let [rows, columns] = parameter.matrix_shape();
    if parameter.is_transposed() { rows / parameter.shape[0] } else { (WEIGHTS_AT_ONCE / columns).max(1) }
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(load_quantised);
}

fn load_quantised(load: &LoadQuantised, context: &mut StageContext<'_>) -> Result<()> {
    let LoadQuantised { source, network, shard, slice, buffer } = load;
    let layout = network.layout(*shard);
    let quantised = network.quantised_layout(*shard).context("the shard has no quantised matrix")?;
    let whole = Tensor::zeros(quantised.bytes(), (Kind::Uint8, context.device()));
    for (index, parameter) in layout.parameters.iter().enumerate() {
        let mut target = quantised.view(layout, index..index + 1, &whole);
        match WeightFormat::of(&target) {
            Some(format) => source.fill_quantised(parameter, format, &target)?,
            None => source.fill(parameter, &mut target)?,
        }
    }
    // A slice is a copy, because a view would keep the whole buffer alive.
    let own = if *slice == (0..quantised.bytes()) { whole } else { whole.slice(0, slice.start, slice.end, 1).copy() };
    context.create(*buffer, own)
}

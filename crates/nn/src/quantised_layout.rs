//! Where each parameter lies in the buffer of a shard that has quantised matrices. That buffer is a vector of bytes.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_config::setting_error;
use tidepool_torch::WeightFormat;

use crate::architecture::Architecture;
use crate::layout::{Layout, Shard};
use crate::parameter::Parameter;

/// The places of a shard's parameters, in the order of its [`Layout`].
#[derive(Debug, Clone)]
pub struct QuantisedLayout {
    format: WeightFormat,
    /// The type of the parameters that are not quantised.
    kind: Kind,
    places: Vec<Place>,
}

#[derive(Debug, Clone)]
struct Place {
    bytes: Range<i64>,
    /// The size of each row, if the parameter is quantised.
    row_bytes: Option<i64>,
}

impl QuantisedLayout {
    /// That of `shard`, whose other parameters are of `kind`. None if it has no matrix to quantise.
    pub(crate) fn new(architecture: &Architecture, shard: Shard, format: WeightFormat, kind: Kind) -> Option<Self> {
        let mut places = Vec::new();
        let mut end = 0_i64;
        for neighbours in architecture.joined_parameters(shard) {
            end = (end as u64).next_multiple_of(WeightFormat::ALIGNMENT as u64) as i64;
            let are_quantised = architecture.quantises(neighbours);
            for parameter in neighbours {
                let [rows, columns] = parameter.matrix_shape();
                let row_bytes = are_quantised.then(|| format.row_bytes(columns));
                let length = rows * row_bytes.unwrap_or(columns * kind.elt_size_in_bytes() as i64);
                places.push(Place { bytes: end..end + length, row_bytes });
                end += length;
            }
        }
        places.iter().any(|place| place.row_bytes.is_some()).then_some(Self { format, kind, places })
    }

    /// The length of the buffer.
    pub fn bytes(&self) -> i64 {
        self.places.last().map_or(0, |place| place.bytes.end)
    }

    /// Whether the parameter with this `index` is quantised.
    pub fn is_quantised(&self, index: usize) -> bool {
        self.places[index].row_bytes.is_some()
    }

    /// The neighbouring parameters `indices` of `layout` as one tensor in `buffer`: a quantised matrix, or numbers.
    pub fn view(&self, layout: &Layout, indices: Range<usize>, buffer: &Tensor) -> Tensor {
        let first = &self.places[indices.start];
        let bytes = buffer.slice(0, first.bytes.start, self.places[indices.end - 1].bytes.end, 1);
        match first.row_bytes {
            Some(row_bytes) => bytes.view_dtype(self.format.kind()).view([-1, row_bytes]),
            None => bytes.view_dtype(self.kind).view(&layout.joined_shape(indices)[..]),
        }
    }

    /// Any number of this shard's experts, as the rows of one quantised matrix.
    pub(crate) fn as_rows(&self, experts: &Tensor) -> Tensor {
        let row_bytes = self.places[0].row_bytes.expect("a shard of experts is quantised as a whole");
        experts.view_dtype(self.format.kind()).view([-1, row_bytes])
    }
}

impl Architecture {
    /// Fails, blaming the `setting`, if one of the matrices that are to be quantised cannot be.
    pub fn require_quantisable(&self, setting: &str) -> Result<()> {
        let all = self.shards().flat_map(|shard| self.joined_parameters(shard));
        let mut matrices = all.filter(|neighbours| self.quantises(neighbours)).flatten();
        let block = WeightFormat::BLOCK;
        let Some(matrix) = matrices.find(|matrix| matrix.matrix_shape()[1] % block != 0) else { return Ok(()) };
        let inputs = matrix.matrix_shape()[1];
        Err(setting_error!(
            setting,
            "`{}` has {inputs} inputs, and only multiples of {block} can be quantised; use unquantised weights",
            matrix.name
        ))
    }

    /// The parameters of a layer's or its experts' `shard`, in the runs that an operation sees as one tensor.
    fn joined_parameters(&self, shard: Shard) -> Vec<&[Parameter]> {
        let parameters = &self.layout(shard).parameters[..];
        match shard {
            Shard::Layer(_) => self.graph(shard).own_parameter_runs().into_iter().map(|run| &parameters[run]).collect(),
            Shard::Experts(..) => vec![parameters],
            Shard::Embedding | Shard::Head | Shard::Encoder(_) => Vec::new(),
        }
    }

    /// Whether these `neighbours` are quantised. They are one product, so one that must stay as it is keeps them all so.
    fn quantises(&self, neighbours: &[Parameter]) -> bool {
        let is_skipped = |name| self.file_encoding.as_ref().is_some_and(|encoding| encoding.skips(name));
        neighbours.iter().all(|parameter| parameter.is_quantisable && !is_skipped(&parameter.name))
    }
}

//! One specialisation of every kernel, so that all the CUDA sources can be compiled without a model or a GPU.

use tch::Kind;
use tidepool_torch::WeightFormat;

use crate::cuda::{PACK, Program};
use crate::paged::TileShape;
use crate::recurrence::step_program;
use crate::{quantised, sampling};

impl Program {
    /// Every kernel as a model of common sizes uses it, in `kind`.
    pub fn typical(kind: Kind) -> Vec<Self> {
        let program = |name| match name {
            "attend_pages" => TileShape::new(12, 2, 128).expect("a common shape").program(kind),
            "quantised_linear" | "dequantise" => quantised::program(name, kind, WeightFormat::Nf4),
            "recurrent_step" => step_program(kind, 128),
            "sample_tokens" => sampling::program(),
            name => Self::new(name, kind, PACK),
        };
        Self::all_names().map(program).collect()
    }
}

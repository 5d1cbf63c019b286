//! Puts a parameter together from the parts that ranks hold, for a rule that needs it whole.
//!
//! A parameter is divided twice. Tensor parallelism gives each rank a *block* of it, and the ranks that have the same
//! block each keep a *slice* of its gradient and state. Slices are uneven and often empty, so each rank writes its own
//! into zeros and the ranks add those up, which is exact.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_collective::ProcessGroup;
use tidepool_model::{Model, Parameter};
use tidepool_world::Portion;

const PURPOSE: &str = "gather a parameter for its optimizer";

/// Where this rank's slice lies in one whole parameter, and which ranks hold the rest.
pub(super) struct Gather {
    whole_shape: Vec<i64>,
    block_elements: i64,
    portion: Portion,
    /// The ranks that hold the other slices of this rank's block.
    slice_holders: ProcessGroup,
    /// The ranks that hold the other blocks. There are none if the parameter is not split.
    block_holders: ProcessGroup,
}

impl Gather {
    /// For `parameter` of `model`, of which this rank keeps `portion`.
    pub fn new(model: &Model, parameter: &Parameter, portion: Portion) -> Self {
        let whole_shape = parameter.whole_shape();
        let is_split = parameter.shape != whole_shape;
        Self {
            whole_shape,
            block_elements: parameter.elements(),
            portion,
            slice_holders: model.mesh.shards.clone(),
            block_holders: if is_split { model.network.process_group.clone() } else { ProcessGroup::default() },
        }
    }

    pub fn whole_shape(&self) -> &[i64] {
        &self.whole_shape
    }

    /// The memory that it takes to hold `num_tensors` whole at once.
    pub fn scratch_bytes(&self, num_tensors: usize) -> u64 {
        if self.is_whole_already() {
            return 0;
        }
        let whole_elements: i64 = self.whole_shape.iter().product();
        let passing_block = if self.block_holders.is_alone() { 0 } else { self.block_elements };
        (num_tensors as i64 * whole_elements + passing_block) as u64 * size_of::<f32>() as u64
    }

    /// The whole tensor, from this rank's flat `slice` of it. Every rank that holds a part must call this.
    pub fn whole(&self, slice: &Tensor) -> Result<Tensor> {
        if self.is_whole_already() {
            return Ok(slice.view(&self.whole_shape[..]));
        }
        let options = (Kind::Float, slice.device());
        let block = Tensor::zeros(self.block_elements, options);
        self.slice_of(&block).copy_(slice);
        self.slice_holders.all_reduce(PURPOSE, &block)?;
        if self.block_holders.is_alone() {
            return Ok(block.view(&self.whole_shape[..]));
        }
        let whole = Tensor::zeros(&self.whole_shape[..], options);
        let mut place = self.block_of(&whole);
        place.copy_(&block.view_as(&place));
        self.block_holders.all_reduce(PURPOSE, &whole)?;
        Ok(whole)
    }

    /// Copies this rank's part of what [`whole`](Self::whole) returned back into `slice`.
    pub fn write_back(&self, whole: &Tensor, slice: &mut Tensor) {
        if !self.is_whole_already() {
            slice.copy_(&self.slice_of(&self.block_of(whole).reshape(-1)));
        }
    }

    fn is_whole_already(&self) -> bool {
        self.slice_holders.is_alone() && self.block_holders.is_alone()
    }

    /// A view of this rank's block, with a row for each of its runs.
    fn block_of(&self, whole: &Tensor) -> Tensor {
        let run = self.portion.run as i64;
        let shape = [self.block_elements / run, run];
        whole.as_strided(shape, [self.portion.stride as i64, 1], self.portion.start as i64)
    }

    fn slice_of(&self, flat_block: &Tensor) -> Tensor {
        flat_block.narrow(0, self.portion.held.start as i64, self.portion.elements() as i64)
    }
}

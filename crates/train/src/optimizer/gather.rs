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
    parameter: Parameter,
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
            parameter: parameter.clone(),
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
        let passing_block = if self.block_holders.is_alone() { 0 } else { self.parameter.elements() };
        (num_tensors as i64 * whole_elements + passing_block) as u64 * size_of::<f32>() as u64
    }

    /// The whole tensor, from this rank's flat `slice` of it. Every rank that holds a part must call this.
    pub fn whole(&self, slice: &Tensor) -> Result<Tensor> {
        if self.is_whole_already() {
            return Ok(slice.view(&self.whole_shape[..]));
        }
        let options = (Kind::Float, slice.device());
        let block = Tensor::zeros(self.parameter.elements(), options);
        self.slice_of(&block).copy_(slice);
        self.slice_holders.all_reduce(PURPOSE, &block)?;
        if self.block_holders.is_alone() {
            return Ok(block.view(&self.whole_shape[..]));
        }
        let whole = Tensor::zeros(&self.whole_shape[..], options);
        for (mut place, own) in self.matching_views(&whole, &block) {
            place.copy_(&own);
        }
        self.block_holders.all_reduce(PURPOSE, &whole)?;
        Ok(whole)
    }

    /// Copies this rank's part of what [`whole`](Self::whole) returned back into `slice`.
    pub fn write_back(&self, whole: &Tensor, slice: &mut Tensor) {
        if self.is_whole_already() {
            return;
        }
        if self.block_holders.is_alone() {
            return slice.copy_(&self.slice_of(&whole.view(-1)));
        }
        let block = Tensor::empty(self.parameter.elements(), (Kind::Float, whole.device()));
        for (place, mut own) in self.matching_views(whole, &block) {
            own.copy_(&place);
        }
        slice.copy_(&self.slice_of(&block));
    }

    fn is_whole_already(&self) -> bool {
        self.slice_holders.is_alone() && self.block_holders.is_alone()
    }

    /// Views that hold the same elements, in pairs: one of `whole`, and one of this rank's flat `block`.
    fn matching_views(&self, whole: &Tensor, block: &Tensor) -> Vec<(Tensor, Tensor)> {
        self.parameter.matching_views(whole, &block.view(&self.parameter.shape[..]))
    }

    fn slice_of(&self, flat_block: &Tensor) -> Tensor {
        flat_block.narrow(0, self.portion.held.start as i64, self.portion.elements() as i64)
    }
}

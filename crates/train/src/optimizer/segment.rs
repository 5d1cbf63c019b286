//! Cuts a shard into segments, each of which one call of a rule updates.
//!
//! Neighbouring parameters of one group share a segment, unless the rule needs them whole. So with no groups AdamW
//! updates a whole shard in one fused kernel.

use std::ops::Range;
use std::sync::Arc;

use tch::{Device, Tensor};
use tidepool_model::{Model, Parameter, Shard};
use tidepool_torch::{EightBits, untouched_zeros};
use tidepool_world::{Portion, Saved};

use super::F32_BYTES;
use super::gather::Gather;
use super::groups::{Assignment, ResolvedOptimizer};
use super::rule::StateTensor;

/// Neighbouring parameters of one shard, as this rank holds them.
pub(super) struct Segment {
    pub assignment: Assignment,
    /// The parameters, each with the portion of it that this rank updates.
    parameters: Vec<(Parameter, Portion)>,
    /// Where the segment lies in this rank's slice of the shard. It is empty if other ranks hold all of it.
    pub elements: Range<i64>,
    /// For each state tensor, its index in the shard's state resource. One that would be empty here has none.
    pub state_indices: Vec<Option<usize>>,
    /// Set if the rule needs the segment's one parameter whole.
    pub gather: Option<Gather>,
    /// If some of its state is in 8 bits: how many weights are updated at once, with that state in f32.
    pub weights_at_once: Option<i64>,
}

/// One tensor of a shard's state resource.
#[derive(Clone, Copy)]
pub(super) struct HeldState {
    /// How many numbers it has.
    length: i64,
    eight_bits: Option<EightBits>,
}

impl HeldState {
    pub fn bytes(self) -> u64 {
        match self.eight_bits {
            Some(_) => EightBits::num_blocks(self.length) as u64 * EightBits::BLOCK_BYTES as u64,
            None => self.length as u64 * F32_BYTES,
        }
    }

    pub fn zeros(self, device: Device) -> Tensor {
        match self.eight_bits {
            Some(way) => way.zeros(self.length, device),
            // State is not used until the first update, so the first token need not wait for its pages.
            None => untouched_zeros(self.length, device),
        }
    }
}

/// The segments of `shard`, in order.
pub(super) fn segments(optimizer: &ResolvedOptimizer, model: &Model, shard: Shard) -> Vec<Arc<Segment>> {
    let layout = model.network.trained_layout(shard);
    let portions = portions(model, shard, model.mesh.shards.share(layout.elements));
    let parameters = Vec::from_iter(layout.parameters.iter().cloned().zip(portions));
    let assignment_of = |(parameter, _): &(Parameter, Portion)| optimizer.assignment(&parameter.name);

    // On a CPU the f32 state then stays in a cache. A GPU takes more, to save launches.
    let weights_at_once = if model.network.is_on_gpu { 4 << 20 } else { 256 << 10 };
    let mut segments = Vec::new();
    let mut next_element = 0;
    let mut state_indices = 0..;
    for neighbours in parameters.chunk_by(|a, b| assignment_of(a).merges_with(assignment_of(b))) {
        let assignment = assignment_of(&neighbours[0]).clone();
        let length: i64 = neighbours.iter().map(|(_, portion)| portion.elements() as i64).sum();
        let (first, first_portion) = &neighbours[0];
        let index_of = |tensor| (state_length(tensor, length) > 0).then(|| state_indices.next()).flatten();
        segments.push(Segment {
            parameters: neighbours.to_vec(),
            elements: next_element..next_element + length,
            state_indices: assignment.state.iter().map(index_of).collect(),
            gather: assignment.needs_whole.then(|| Gather::new(model, first, first_portion.clone())),
            weights_at_once: assignment.state.iter().any(|one| one.eight_bits.is_some()).then_some(weights_at_once),
            assignment,
        });
        next_element += length;
    }
    segments.into_iter().map(Arc::new).collect()
}

/// What the elements `slice` of a trained shard are of each parameter, and whether another rank saves the same.
pub(super) fn portions(model: &Model, shard: Shard, slice: Range<i64>) -> Vec<Portion> {
    let layout = model.network.trained_layout(shard);
    let mut portions = Vec::from_iter(layout.portions(&slice));
    for (portion, parameter) in portions.iter_mut().zip(&layout.parameters) {
        let is_split = parameter.shape != parameter.whole_shape();
        portion.is_replica = !is_split && model.network.process_group.index() > 0;
    }
    portions
}

/// How many elements a rank keeps of `tensor`, when it updates `num_weights` of the segment's weights.
fn state_length(tensor: &StateTensor, num_weights: i64) -> i64 {
    tensor.own_shape.as_ref().map_or(num_weights, |shape| shape.iter().product())
}

impl Segment {
    /// How many of its weights this rank updates.
    pub fn num_weights(&self) -> i64 {
        self.elements.end - self.elements.start
    }

    /// The tensors that it has in the shard's state resource.
    pub fn held_state(&self) -> impl Iterator<Item = HeldState> {
        let held = |tensor: &StateTensor| HeldState {
            length: state_length(tensor, self.num_weights()),
            eight_bits: tensor.eight_bits,
        };
        self.assignment.state.iter().map(held).filter(|held| held.length > 0)
    }

    pub fn flops(&self) -> u64 {
        self.assignment.group.rule.flops(&self.shape_for_rule())
    }

    /// The rule's own scratch, and room for what is gathered or decoded: weights, gradient and sharded state.
    pub fn scratch_bytes(&self) -> u64 {
        let num_sharded = self.assignment.state.iter().filter(|tensor| tensor.own_shape.is_none()).count();
        let gathered_bytes = self.gather.as_ref().map_or(0, |gather| gather.scratch_bytes(2 + num_sharded));
        let num_decoded =
            self.weights_at_once.unwrap_or(0).min(EightBits::num_blocks(self.num_weights()) * EightBits::BLOCK);
        let decoded_bytes = num_decoded as u64 * (num_sharded as u64 * F32_BYTES + EightBits::SCRATCH_BYTES);
        self.assignment.group.rule.scratch_bytes(&self.shape_for_rule()).saturating_add(gathered_bytes + decoded_bytes)
    }

    fn shape_for_rule(&self) -> Vec<i64> {
        self.gather.as_ref().map_or(vec![self.num_weights()], |gather| gather.whole_shape().into())
    }
}

/// How the state resource of a shard that has `segments` is stored in `file`.
pub(super) fn saved_state(segments: &[Arc<Segment>], model: &Model, file: &str) -> Saved {
    let mut saved = Saved::new(file, []);
    let mut portions = Vec::new();
    for segment in segments {
        for tensor in &segment.assignment.state {
            for (parameter, portion) in &segment.parameters {
                let shape = tensor.own_shape.clone().unwrap_or_else(|| parameter.whole_shape());
                let mut portion = portion.clone();
                if tensor.own_shape.is_some() {
                    portion = Portion::whole(shape.iter().product::<i64>() as u64);
                    portion.is_replica = model.mesh.writers.index() > 0;
                }
                saved.tensors.push((format!("{}.{}", parameter.name, tensor.name), shape));
                portions.push(portion);
            }
        }
    }
    if segments.iter().any(|segment| segment.weights_at_once.is_some()) {
        let held = segments.iter().flat_map(|segment| segment.held_state());
        saved.lengths = Some(held.map(|tensor| tensor.length as u64).collect());
    }
    saved.portions = (!model.mesh.writers.is_alone()).then_some(portions);
    saved
}

//! Where each parameter lies in its shard's flat buffer. Gradients and optimizer state have the same layout.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;

use anyhow::Result;
use tch::Tensor;
use tidepool_checkpoint::Portion;
use tidepool_collective::ProcessGroup;

use crate::parameter::Parameter;

/// A part of a model that is placed as a whole. The text model's shards are ordered as a forward pass meets them,
/// and any encoder's follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Shard {
    /// The token embeddings, which are also the output weights when the two are tied.
    Embedding,
    /// One decoder layer, without any experts that it routes tokens to.
    Layer(usize),
    /// One projection of all the experts of a layer. It holds one expert after another.
    Experts(usize, ExpertProjection),
    /// The final norm, and the output weights unless they are tied.
    Head,
    /// One part of the image encoder.
    Encoder(usize),
}

/// One of the two projections of an expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ExpertProjection {
    /// Into the expert, with any gate.
    Up,
    /// Back to the residual stream.
    Down,
}

impl ExpertProjection {
    /// Both, in order.
    pub const ALL: [Self; 2] = [Self::Up, Self::Down];
}

impl Shard {
    /// Whether it holds experts.
    pub fn is_of_experts(self) -> bool {
        matches!(self, Self::Experts(..))
    }

    /// Whether it holds a part of the image encoder.
    pub fn is_of_encoder(self) -> bool {
        matches!(self, Self::Encoder(_))
    }

    fn place_in_pass(self) -> (usize, usize) {
        match self {
            Self::Embedding => (0, 0),
            Self::Layer(index) => (index, 1),
            Self::Experts(index, projection) => (index, 2 + projection as usize),
            Self::Head => (usize::MAX, 0),
            Self::Encoder(index) => (usize::MAX, 1 + index),
        }
    }
}

impl Ord for Shard {
    fn cmp(&self, other: &Self) -> Ordering {
        self.place_in_pass().cmp(&other.place_in_pass())
    }
}

impl PartialOrd for Shard {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedding => formatter.write_str("embedding"),
            Self::Layer(index) => write!(formatter, "layer {index}"),
            Self::Experts(index, ExpertProjection::Up) => write!(formatter, "layer {index}, experts up"),
            Self::Experts(index, ExpertProjection::Down) => write!(formatter, "layer {index}, experts down"),
            Self::Head => formatter.write_str("head"),
            Self::Encoder(index) => write!(formatter, "image encoder, part {index}"),
        }
    }
}

/// The flat buffers of some shards, which hold either parameters or their gradients.
#[derive(Debug, Default)]
pub struct Buffers {
    /// Those of the base model. A frozen one has no gradients.
    pub base: Vec<(Shard, Tensor)>,
    /// Those of its adapters, with any value head that is trained beside them.
    pub adapters: Vec<(Shard, Tensor)>,
}

impl Buffers {
    pub(crate) fn base_of(&self, shard: Shard) -> Option<&Tensor> {
        self.base.iter().find(|(own, _)| *own == shard).map(|(_, buffer)| buffer)
    }

    pub(crate) fn adapters_of(&self, shard: Shard) -> Option<&Tensor> {
        self.adapters.iter().find(|(own, _)| *own == shard).map(|(_, buffer)| buffer)
    }
}

/// A shard's parameters, in order. Projections that are computed as one are neighbours.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Layout {
    /// The parameters, with no gaps between them.
    pub parameters: Vec<Parameter>,
    /// The length of the buffer.
    pub elements: i64,
}

impl FromIterator<Parameter> for Layout {
    fn from_iter<I: IntoIterator<Item = Parameter>>(parameters: I) -> Self {
        let mut layout = Self::default();
        for parameter in parameters {
            layout.push(parameter);
        }
        layout
    }
}

impl Layout {
    /// Appends `parameter`, and gives its index.
    pub(crate) fn push(&mut self, mut parameter: Parameter) -> usize {
        parameter.offset = self.elements;
        self.elements += parameter.elements();
        self.parameters.push(parameter);
        self.parameters.len() - 1
    }

    /// Each parameter's name, and its shape in a checkpoint.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<i64>)> {
        self.parameters.iter().map(|parameter| (parameter.name.clone(), parameter.whole_shape()))
    }

    /// What the elements `slice` of the buffer are of each parameter.
    pub fn portions(&self, slice: &Range<i64>) -> impl Iterator<Item = Portion> {
        self.parameters.iter().map(|parameter| {
            let within = |at: i64| (at - parameter.offset).clamp(0, parameter.elements()) as u64;
            let mut portion = parameter.portion();
            portion.held = within(slice.start)..within(slice.end);
            portion
        })
    }

    /// The shape of the neighbouring parameters `indices`, as one tensor joined along the first axis.
    pub(crate) fn joined_shape(&self, indices: Range<usize>) -> Vec<i64> {
        let parts = &self.parameters[indices];
        let mut shape = parts[0].shape.clone();
        shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        shape
    }

    /// The view of that tensor in `buffer`.
    pub(crate) fn joined_view(&self, indices: Range<usize>, buffer: &Tensor) -> Tensor {
        let offset = self.parameters[indices.start].offset;
        let shape = self.joined_shape(indices);
        buffer.narrow(0, offset, shape.iter().product()).view(&shape[..])
    }
}

/// Tensor parallelism.
impl Layout {
    /// The part of the whole that `rank` holds, among `ranks`. `self` may be the whole or any rank's part.
    pub(crate) fn of_rank(&self, rank: usize, ranks: usize) -> Self {
        self.parameters.iter().map(|parameter| parameter.of_rank(rank, ranks)).collect()
    }

    /// The length of the buffer before any split.
    pub fn whole_elements(&self) -> i64 {
        self.parameters.iter().map(|parameter| parameter.whole_shape().iter().product::<i64>()).sum()
    }

    /// Where in the elements `slice` of the buffer, counted from its start, the parameters lie that are not split.
    pub fn unsplit(&self, slice: &Range<i64>) -> impl Iterator<Item = Range<i64>> {
        let within = |at: i64| at.clamp(slice.start, slice.end) - slice.start;
        let whole = self.parameters.iter().filter(|parameter| parameter.split.is_none());
        whole.map(move |one| within(one.offset)..within(one.offset + one.elements())).filter(|range| !range.is_empty())
    }

    /// The size of all the ranks' buffers together, when each is padded to the first one's, which is the longest.
    pub fn gathered_elements(&self, process_group: &ProcessGroup) -> i64 {
        self.of_rank(0, process_group.size()).elements * process_group.size() as i64
    }

    /// The buffer before any split, from each rank's `own`. It allocates before it gathers.
    pub fn join(&self, own: &Tensor, process_group: &ProcessGroup) -> Result<Tensor> {
        let options = (own.kind(), own.device());
        let whole_layout = self.of_rank(0, 1);
        let whole = Tensor::empty(whole_layout.elements, options);
        let gathered = Tensor::empty(self.gathered_elements(process_group), options);
        process_group.part(&gathered).narrow(0, 0, self.elements).copy_(own);
        process_group.all_gather("join weights", &gathered)?.wait()?;
        for (rank, buffer) in process_group.parts(&gathered).iter().enumerate() {
            let layout = self.of_rank(rank, process_group.size());
            for (part, parameter) in layout.parameters.iter().zip(&whole_layout.parameters) {
                if part.split.is_none() && rank != process_group.index() {
                    continue;
                }
                for (mut target, source) in part.matching_views(&parameter.view(&whole), &part.view(buffer)) {
                    target.copy_(&source);
                }
            }
        }
        Ok(whole)
    }

    /// Fills this rank's buffer `own` from the one before any split.
    pub fn copy_own_part(&self, whole: &Tensor, own: &Tensor) {
        for (part, parameter) in self.parameters.iter().zip(&self.of_rank(0, 1).parameters) {
            for (source, mut target) in part.matching_views(&parameter.view(whole), &part.view(own)) {
                target.copy_(&source);
            }
        }
    }
}

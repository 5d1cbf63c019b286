//! One tensor of a model, and the part of it that a rank holds under tensor parallelism.
//!
//! A rank holds a share of each parameter that is split, and all of every other. Of those others it computes a share of
//! the gradient, and the optimizer sums the ranks' shares.

use std::ops::Range;

use tch::Tensor;
use tidepool_checkpoint::{Portion, Runs};
use tidepool_collective::even_share;

use crate::stack::{PlaceInStack, StackMember, StackPart};

/// How the name of a [`ParameterRole::ChoiceBias`] ends.
pub const CHOICE_BIAS_NAME: &str = "e_score_correction_bias";

/// What a parameter is to the model. Optimizers group parameters by it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParameterRole {
    /// The weight of a projection within a layer, or a factor of its adapter.
    Matrix,
    /// A weight of one expert or of all those of a layer, or a factor of their adapter.
    Expert,
    /// The projection that chooses among experts.
    Router,
    /// The token embeddings, whether or not the output weights are tied to them, or an encoder's position embeddings.
    Embedding,
    /// The projection to logits or to a value.
    Output,
    /// The weight of a norm.
    Norm,
    /// A bias, or another number for each head.
    Bias,
    /// The taps of a recurrent layer's convolution, or of the one that embeds an image's patches.
    Convolution,
    /// The bias of a router's choice, which no gradient reaches and no update changes.
    ///
    /// Only its differences matter, and bf16 would lose them beside its mean. So it is loaded with a mean of 0.
    ChoiceBias,
}

/// The values that a parameter starts with if no file holds it.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Initial {
    /// The same number everywhere.
    Constant(f64),
    /// Uniform draws within one over the square root of its last size, as PyTorch starts a linear layer.
    Uniform,
}

/// One tensor of a Hugging Face checkpoint.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the checkpoint.
    pub name: String,
    /// The shape of what this rank holds of it.
    pub shape: Vec<i64>,
    /// Its first element's place in its shard's buffer.
    pub offset: i64,
    /// What it is to the model.
    pub role: ParameterRole,
    /// Its values if no file holds it.
    pub initial: Initial,
    /// If it can have a LoRA adapter, the name under which PEFT knows its module.
    pub adaptable_module: Option<String>,
    pub(crate) is_of_value_head: bool,
    /// Whether the operation that takes it can take it quantised.
    pub(crate) is_quantisable: bool,
    pub(crate) split: Option<Split>,
    pub(crate) stack_member: Option<StackMember>,
}

/// How ranks divide a parameter, and which of them this is.
#[derive(Debug, Clone)]
pub(crate) struct Split {
    pub axis: usize,
    /// The lengths of the sections that make up that axis. A rank holds an even share of each.
    pub sections: Vec<i64>,
    rank: usize,
    ranks: usize,
}

impl Split {
    /// This rank's ranges of the whole axis, one for each section.
    fn own_ranges(&self) -> impl Iterator<Item = Range<i64>> {
        self.sections.iter().scan(0, |section_start, &length| {
            let share = even_share(length, self.rank, self.ranks);
            let range = *section_start + share.start..*section_start + share.end;
            *section_start += length;
            Some(range)
        })
    }
}

impl Parameter {
    /// A parameter that every rank holds whole. A norm's weight starts at 1, a bias at 0, and any other at random.
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<i64>>, role: ParameterRole) -> Self {
        let initial = match role {
            ParameterRole::Norm => Initial::Constant(1.0),
            ParameterRole::Bias | ParameterRole::ChoiceBias => Initial::Constant(0.0),
            _ => Initial::Uniform,
        };
        Self {
            name: name.into(),
            shape: shape.into(),
            offset: 0,
            role,
            initial,
            adaptable_module: None,
            is_of_value_head: false,
            is_quantisable: false,
            split: None,
            stack_member: None,
        }
    }

    /// Gives it other values to start with.
    #[must_use]
    pub fn starting_as(self, initial: Initial) -> Self {
        Self { initial, ..self }
    }

    /// Has each rank hold an even share of `axis`.
    #[must_use]
    pub fn split_along(self, axis: usize) -> Self {
        let sections = Vec::from_iter(self.shape.get(axis).copied());
        self.split_in_sections(axis, sections)
    }

    /// Has each rank hold an even share of each of the `sections` of `axis`, such as the queries, keys and values of a
    /// fused projection.
    pub(crate) fn split_in_sections(self, axis: usize, sections: Vec<i64>) -> Self {
        Self { split: Some(Split { axis, sections, rank: 0, ranks: 1 }), ..self }
    }

    /// How many elements this rank holds.
    pub fn elements(&self) -> i64 {
        self.shape.iter().product()
    }

    /// Its rows and columns when it is quantised. Those of a stack of experts are their outputs and inputs.
    pub fn matrix_shape(&self) -> [i64; 2] {
        let columns = self.shape[self.shape.len() - if self.is_transposed() { 2 } else { 1 }];
        [self.elements() / columns, columns]
    }

    /// Whether it is a stack of experts that is stored as [experts, inputs, outputs].
    pub fn is_transposed(&self) -> bool {
        self.stack_member.as_ref().is_some_and(|member| member.stack.is_transposed)
    }

    /// Whether it belongs to a value head, which a base model's files do not hold.
    pub fn is_of_value_head(&self) -> bool {
        self.is_of_value_head
    }

    /// Whether it can have an adapter, and is the first of the parameters that would share it.
    pub(crate) fn leads_adapter(&self) -> bool {
        self.adaptable_module.is_some() && self.stack_member.as_ref().is_none_or(StackMember::is_first)
    }

    /// Where it lies in the one tensor that holds its projection of all a layer's experts, if it is a part of that.
    pub fn place_in_stack(&self) -> Option<PlaceInStack> {
        let StackMember { stack, part } = self.stack_member.as_ref()?;
        let StackPart { expert, section } = (*part)?;
        let first_row = expert * stack.outputs() + stack.sections[..section].iter().sum::<i64>();
        let (experts_module, _) = self.name.rsplit_once(&format!(".{expert}."))?;
        Some(PlaceInStack {
            name: format!("{experts_module}.{}", stack.name),
            shape: vec![stack.num_experts, stack.outputs(), stack.inputs],
            offset: first_row * stack.inputs,
        })
    }

    /// Its part of a shard's buffer.
    pub fn view(&self, buffer: &Tensor) -> Tensor {
        buffer.narrow(0, self.offset, self.elements()).view(&self.shape[..])
    }

    /// Its shape in a checkpoint, before any split.
    pub fn whole_shape(&self) -> Vec<i64> {
        let mut shape = self.shape.clone();
        if let Some(split) = &self.split {
            shape[split.axis] = split.sections.iter().sum();
        }
        shape
    }

    /// The parameter before any split, as if it had a buffer to itself.
    #[must_use]
    pub fn whole(&self) -> Self {
        Self { offset: 0, ..self.of_rank(0, 1) }
    }

    /// The part of the whole parameter that `rank` holds, among `ranks`. Its offset is left as it is.
    pub(crate) fn of_rank(&self, rank: usize, ranks: usize) -> Self {
        let mut part = self.clone();
        if let Some(split) = &mut part.split {
            split.rank = rank;
            split.ranks = ranks;
            part.shape[split.axis] = split.own_ranges().map(|range| range.end - range.start).sum();
        }
        part
    }

    /// Views that hold the same elements, in pairs: one of `whole`, and one of this rank's tensor `own`.
    pub fn matching_views(&self, whole: &Tensor, own: &Tensor) -> Vec<(Tensor, Tensor)> {
        let Some(split) = &self.split else { return vec![(whole.shallow_clone(), own.shallow_clone())] };
        let axis = split.axis as i64;
        let lengths = Vec::from_iter(split.own_ranges().map(|range| range.end - range.start));
        let of_whole = split.own_ranges().map(|range| whole.narrow(axis, range.start, range.end - range.start));
        of_whole.zip(own.split_with_sizes(lengths, axis)).collect()
    }

    /// Which elements of the whole this rank holds.
    pub(crate) fn portion(&self) -> Portion {
        let Some(split) = self.split.as_ref().filter(|split| split.ranks > 1) else {
            return Portion::whole(self.elements() as u64);
        };
        let outer: i64 = self.shape[..split.axis].iter().product();
        let inner: i64 = self.shape[split.axis + 1..].iter().product();
        let stride = (split.sections.iter().sum::<i64>() * inner) as u64;
        // The rank's buffer has all its sections of one outer index before any of the next, so these must alternate.
        let (blocks, count) = if split.sections.len() > 1 { (outer as u64, 1) } else { (1, outer as u64) };
        let runs = (0..blocks).flat_map(|block| {
            split.own_ranges().map(move |range| Runs {
                start: block * stride + (range.start * inner) as u64,
                length: ((range.end - range.start) * inner) as u64,
                stride,
                count,
            })
        });
        Portion::of_runs(runs.collect())
    }
}

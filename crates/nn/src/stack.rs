//! One projection of all of a layer's experts, which is computed as one tensor [experts, outputs, inputs].
//!
//! A checkpoint stores it either as that tensor, or as a matrix for each section of each expert.

use std::sync::Arc;

/// What a stack's parameters have in common. Its sizes are those before any split among ranks.
#[derive(Debug)]
pub(crate) struct Stack {
    /// What transformers calls it, within the experts' module.
    pub name: &'static str,
    pub num_experts: i64,
    /// The widths of the things that an expert gives side by side, such as its gate and its up projection.
    pub sections: Vec<i64>,
    pub inputs: i64,
    /// Whether ranks split its outputs. Otherwise they split its inputs.
    pub splits_outputs: bool,
    /// Whether its tensor is [experts, inputs, outputs]. The factors of its adapter are the same either way.
    pub is_transposed: bool,
    /// Other names by which LoRA's settings may choose it, within the experts' module.
    pub aliases: &'static [&'static str],
    /// The stack of the same module whose adapter PEFT wraps around that of this one, if both have one.
    pub wrapped_by: Option<&'static str>,
}

impl Stack {
    pub fn outputs(&self) -> i64 {
        self.sections.iter().sum()
    }
}

/// Where one expert's matrix lies in a checkpoint that stores its whole stack as one tensor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PlaceInStack {
    /// The name of that tensor.
    pub name: String,
    /// The shape of that tensor.
    pub shape: Vec<i64>,
    /// The matrix's first element in it.
    pub offset: i64,
}

/// A parameter's place in a stack.
#[derive(Debug, Clone)]
pub(crate) struct StackMember {
    pub stack: Arc<Stack>,
    /// None if the parameter is the whole stack.
    pub part: Option<StackPart>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct StackPart {
    pub expert: i64,
    pub section: usize,
}

impl StackMember {
    /// Whether it comes first in its stack. A stack has one adapter, which is laid out with that parameter.
    pub fn is_first(&self) -> bool {
        self.part.is_none_or(|part| part.expert == 0 && part.section == 0)
    }
}

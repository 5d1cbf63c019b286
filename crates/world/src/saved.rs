//! How a resource gets into checkpoints.

use std::ops::Range;

use bevy_ecs::prelude::*;

/// Has a resource written to every checkpoint, and filled from one on resume, right after the stage that creates it.
///
/// Its tensors are f32, and it is created in the [first](crate::Step::is_first) step.
#[derive(Component, Debug, Clone)]
#[non_exhaustive]
pub struct Saved {
    /// Its safetensors file, such as `policy/model.safetensors`. Resources may share one.
    pub file: String,
    /// The names and shapes under which its elements are stored, in their order.
    pub tensors: Vec<(String, Vec<i64>)>,
    /// A name for each of its scalars.
    pub scalars: Vec<String>,
    /// Whether it is another saved resource in a lower precision, so that it is filled but not written.
    pub is_copy: bool,
    /// What this rank holds of each tensor. With none, every rank holds them whole, and rank 0 writes them.
    pub portions: Option<Vec<Portion>>,
}

/// The part of one tensor that a rank holds: `held` of a sequence of evenly spaced runs of its elements.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Portion {
    /// Where the first run starts.
    pub start: u64,
    /// The length of a run.
    pub run: u64,
    /// The distance from the start of one to that of the next.
    pub stride: u64,
    /// Which of the runs' elements.
    pub held: Range<u64>,
    /// Whether a lower rank holds the same, and writes it.
    pub is_replica: bool,
}

impl Portion {
    /// All of a tensor of `elements`.
    pub fn whole(elements: u64) -> Self {
        Self { start: 0, run: elements.max(1), stride: elements, held: 0..elements, is_replica: false }
    }

    /// How many elements it has.
    pub fn elements(&self) -> u64 {
        self.held.end - self.held.start
    }

    /// Where they are in the flattened tensor, in order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let Self { start, run, stride, held: Range { start: first, end }, .. } = *self;
        let of_run = move |index: u64| {
            let (origin, skipped) = (start + index * stride, index * run);
            origin + first.saturating_sub(skipped)..origin + (end - skipped).min(run)
        };
        (first / run..end.div_ceil(run)).map(of_run).filter(|range| !range.is_empty())
    }
}

impl Saved {
    /// Stores the resource in `file`, as `tensors`.
    pub fn new(file: impl Into<String>, tensors: impl IntoIterator<Item = (String, Vec<i64>)>) -> Self {
        Self {
            file: file.into(),
            tensors: tensors.into_iter().collect(),
            scalars: Vec::new(),
            is_copy: false,
            portions: None,
        }
    }

    /// Stores its scalars too, under `names`.
    #[must_use]
    pub fn with_scalars(self, names: &[&str]) -> Self {
        Self { scalars: names.iter().map(|&name| name.into()).collect(), ..self }
    }

    /// For a rounded copy of the resource that this describes.
    #[must_use]
    pub fn as_copy(self) -> Self {
        Self { is_copy: true, ..self }
    }

    /// For a resource with the same shape that goes into another `file`.
    #[must_use]
    pub fn in_file(&self, file: impl Into<String>) -> Self {
        Self { file: file.into(), is_copy: false, ..self.clone() }
    }

    /// What this rank holds of each tensor.
    pub fn held(&self) -> Vec<Portion> {
        let whole = |(_, shape): &(_, Vec<i64>)| Portion::whole(shape.iter().product::<i64>() as u64);
        self.portions.clone().unwrap_or_else(|| self.tensors.iter().map(whole).collect())
    }

    /// How many elements that is.
    pub fn elements(&self) -> u64 {
        self.held().iter().map(Portion::elements).sum()
    }
}

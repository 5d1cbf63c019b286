//! How a resource gets into checkpoints.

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
}

impl Saved {
    /// Stores the resource in `file`, as `tensors`.
    pub fn new(file: impl Into<String>, tensors: impl IntoIterator<Item = (String, Vec<i64>)>) -> Self {
        Self { file: file.into(), tensors: tensors.into_iter().collect(), scalars: Vec::new(), is_copy: false }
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

    /// How many elements its tensors have.
    pub fn elements(&self) -> u64 {
        self.tensors.iter().map(|(_, shape)| shape.iter().product::<i64>() as u64).sum()
    }
}

//! How a resource gets into checkpoints.

use bevy_ecs::prelude::*;
pub use tidepool_checkpoint::Portion;

/// Has a resource written to every checkpoint, and filled from one on resume, right after the stage that creates it.
///
/// Its tensors are f32 unless it has [`lengths`](Self::lengths), and it is created in the [first](crate::Step::is_first) step.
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
    /// How many numbers each of the resource's own tensors has, if some are state in 8 bits. Those are saved as f32.
    pub lengths: Option<Vec<u64>>,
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
            lengths: None,
        }
    }

    /// Stores its scalars too, under `names`.
    #[must_use]
    pub fn with_scalars(self, names: &[&str]) -> Self {
        Self { scalars: names.iter().map(|&name| name.into()).collect(), ..self }
    }

    /// Describes a rounded copy of this resource, which is filled on resume but never written.
    #[must_use]
    pub fn as_copy(self) -> Self {
        Self { is_copy: true, ..self }
    }

    /// Describes a resource that has the same tensors as this one, and goes into another `file`.
    #[must_use]
    pub fn in_file(&self, file: impl Into<String>) -> Self {
        Self { file: file.into(), is_copy: false, ..self.clone() }
    }

    /// What this rank holds of each tensor.
    pub fn held(&self) -> Vec<Portion> {
        let whole = |(_, shape): &(_, Vec<i64>)| Portion::whole(shape.iter().product::<i64>() as u64);
        self.portions.clone().unwrap_or_else(|| self.tensors.iter().map(whole).collect())
    }

    /// How many elements this rank holds, over all the tensors.
    pub fn elements(&self) -> u64 {
        self.held().iter().map(Portion::elements).sum()
    }
}

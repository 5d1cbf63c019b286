//! How numbers travel between Rust and Python: as base64 of their bytes, which is exact, and far quicker than decimals.

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

/// A list of f64.
#[derive(Serialize, Deserialize)]
pub(super) struct Numbers(String);

impl Numbers {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        Self(BASE64_STANDARD.encode(Vec::from_iter(values.into_iter().flat_map(f64::to_ne_bytes))))
    }

    /// The elements of `tensor`, row by row.
    pub fn of_tensor(tensor: &Tensor) -> Result<Self> {
        Ok(Self::of(Vec::<f64>::try_from(tensor.detach().to_kind(Kind::Double).flatten(0, -1))?))
    }

    /// The numbers, of which there must be `count`.
    pub fn read(&self, count: usize) -> Result<Vec<f64>> {
        let bytes = BASE64_STANDARD.decode(&self.0)?;
        ensure!(bytes.len() == count * size_of::<f64>(), "Python sent {} bytes for {count} numbers", bytes.len());
        Ok(bytes.as_chunks().0.iter().copied().map(f64::from_ne_bytes).collect())
    }

    /// The numbers as a tensor in the shape of `other`.
    pub fn shaped_as(&self, other: &Tensor) -> Result<Tensor> {
        Ok(Tensor::from_slice(&self.read(other.numel())?).view_as(other))
    }
}
